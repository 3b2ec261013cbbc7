"""Defines the settings that every stage has, and the keys under which they lie."""

from collections.abc import Mapping
from typing import ClassVar, TypeVar

from launcher.settings.kinds import Device
from validations.types import Duration, Items, Line, Settings

S = TypeVar("S", bound=Settings)


class RunSettings(Settings):
    name: Line | None = None
    """Names the run. The training stage's name wins, then the first stage's that has one."""
    time_limit: Duration | None = None
    """Such as `90m`, `4h` or `2-00:00:00`. Without one, the cluster's default holds."""
    instance_type: Line | None = None
    """This stage's hardware, in place of the run's `instance_type`."""
    default_instance_type: Line | None = None
    """The run's hardware when the user names none and the cluster cannot tell."""
    runs_on: tuple[Device, ...] = tuple(Device)
    """The devices that this config is fit for. Others are refused."""
    reusable: bool | None = None
    """Whether a later run may reuse this stage's result. By default it may, unless the stage is a script or a
    plug-in, or reads files that the launching machine cannot see."""


class StageSettings(Settings):
    run: RunSettings = RunSettings()
    needs: Items[Line] = ()
    """Earlier stages to wait for under `schedule=graph`, beside those whose output this one takes."""

    fixed_by_checkpoints: ClassVar[tuple[str, ...]] = ()
    """`resume` cannot change these keys once the stage has a checkpoint."""


SCRIPT_KEY = "training_cfg"
"""Setting any key under this one turns the stage `training` into the user's script."""
EXTERNAL_KEY = "external_trainer"
"""A recipe with this section is written for another trainer, and `external_stage` serves it."""
FEWER_NODES_FILE = "fewer_nodes.json"
"""This file in a stage's folder maps each smaller number of nodes to the keys of config.yaml that change on it."""
INHERITS_KEY = "inherits"
"""If this is false in a named stage's section, the section is whole and takes nothing from that of its class."""


def with_values(settings: S, values: Mapping[str, object]) -> S:
    """Returns a copy of the settings with these values, by dotted key. The values are not validated."""
    for key, value in values.items():
        name, _, rest = key.partition(".")
        new = with_values(getattr(settings, name), {rest: value}) if rest else value
        settings = settings.model_copy(update={name: new})
    return settings


def config_key(stage: str) -> str:
    """Returns the top-level key, and Hydra group, that holds a stage's settings."""
    return "recipes" if stage == "training" else stage
