"""Defines the settings of a stage that runs the user's own script."""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, PositiveInt

from launcher.settings.base import RunSettings, StageSettings
from launcher.settings.kinds import Artifact
from launcher.settings.launchers import LauncherSettings
from validations.types import AbsolutePath, Items, Line, Text


def _module_name(name: str) -> str:
    if not all(part.isidentifier() for part in name.split(".")):
        raise ValueError("is not a module's name, such as my_package.train. For a file, use entry_script")
    return name


def _as_meant(arguments: object) -> object:
    if isinstance(arguments, list) and None in arguments and arguments.count(None) < len(arguments):
        raise ValueError("holds a null, which is no argument. For the word, put it in quotes")
    if isinstance(arguments, str) and re.match(r"--?[\w.-]+(\s+\S|=.*\s--?[a-zA-Z])", arguments):
        raise ValueError(
            "is one text, so the script would get one argument. Write a list, as in [--lr,3e-4,--steps,10], "
            "or end the command with -- and the arguments"
        )
    return arguments


class ScriptRunSettings(RunSettings):
    nodes: PositiveInt | None = None
    """By default 1; the cluster check takes 2."""
    ntasks_per_node: PositiveInt | None = None
    """Processes a node. By default one for each GPU or Neuron core."""


class ScriptSettings(StageSettings, LauncherSettings):
    run: ScriptRunSettings = ScriptRunSettings()
    entry_script: Line | None = None
    """A Python script; or a `.sh` one, which runs once a node. With `git.*`, a path within the repository."""
    entry_module: Annotated[Line, AfterValidator(_module_name)] | None = None
    """A module to run, as `python -m` would."""
    script_args: Annotated[
        Items[Text | dict[Text, Text | Items[Text] | None]], BeforeValidator(_as_meant)
    ] = ()
    """Strings, or `{--flag: value}` pairs. A null value gives the flag alone; a list gives several values.
    `$LAUNCHER_OUTPUT_DIR` and `$LAUNCHER_CHECKPOINT_DIR` stand for those folders."""
    code_dir: AbsolutePath | None = None
    """The folder to snapshot and run in. By default the script's folder, or the working folder for a module."""
    takes: Items[Artifact] = ()
    """Outputs of earlier stages that the script reads, each in `$LAUNCHER_INPUT_<KIND>`."""
    makes: Items[Artifact] = ()
    """What the script leaves in `$LAUNCHER_OUTPUT_DIR`, for later stages."""
