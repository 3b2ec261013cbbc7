"""Runs the user's script or module, as `training_cfg` or the stage `custom`. Without one it checks the cluster."""

import ast
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from launcher.agent import contract
from launcher.plan import Artifact, GitCode, Job, LocalCode, Variable, Word
from launcher.settings.kinds import Device
from launcher.settings.script import ScriptSettings
from launcher.stages import commands
from launcher.stages.base import ByDevice, Need, Stage
from launcher.stages.launchers.choice import check_launcher, with_launcher
from validations.errors import Fault


class ScriptStage(Stage[ScriptSettings]):
    settings_model = ScriptSettings
    writes_anywhere = True

    def takes(self) -> Sequence[Need]:
        return [Need(kind.name.lower(), (kind,), "takes") for kind in self.settings.takes]

    def makes(self) -> Sequence[Artifact]:
        return self.settings.makes

    def run_name(self) -> str | None:
        settings = self.settings
        if settings.run.name or self.context.name != "training":
            return settings.run.name
        if settings.entry_script:
            return Path(settings.entry_script).stem
        return settings.entry_module or "cluster-check"

    @property
    def _is_cluster_check(self) -> bool:
        return not (self.settings.entry_script or self.settings.entry_module)

    @property
    def _script(self) -> Path:
        return Path(os.path.abspath(os.path.expanduser(self.settings.entry_script or "")))

    @property
    def _text(self) -> bytes:
        """Returns the script's bytes, or none if it cannot be read here."""
        with suppress(OSError):
            return self._script.read_bytes()
        return b""

    def _syntax_warnings(self) -> Iterator[str]:
        """Warns of a syntax error. It is not refused, since the job's Python may be newer."""
        try:
            with warnings.catch_warnings(action="ignore"):
                ast.parse(self._text)
        except (SyntaxError, ValueError) as error:
            yield f"{self._script} is not valid Python here: {error}.".replace("<unknown>, ", "")

    def check(self) -> Iterable[Fault]:
        settings = self.settings
        yield from self.check_processes("run.ntasks_per_node", settings.run.ntasks_per_node)
        yield from check_launcher(settings, self.context.key, settings.run.ntasks_per_node)
        if settings.entry_script and settings.entry_module:
            problem = "conflicts with entry_script"
            yield self.fault("entry_module", problem, "Set one of them", settings.entry_module)
        if settings.launcher == "ray" and (self._is_cluster_check or self._script.suffix == ".sh"):
            cure = "Name a Python script or module that uses Ray"
            yield self.fault("launcher", "needs a Python program to drive Ray", cure, "ray")
        if self._is_cluster_check and settings.script_args:
            cure = "Set entry_script or entry_module"
            yield Fault(f"{self.context.key}.script_args", "there is no script to take them", cure)
        if settings.code_dir and not os.path.isdir(settings.code_dir):
            yield self.fault("code_dir", "there is no such folder", "Check the path", settings.code_dir)
        elif settings.entry_script and not self.context.git:
            yield from self._check_local_script(settings.entry_script)

    def _check_local_script(self, given: str) -> Iterable[Fault]:
        code_dir = self.settings.code_dir
        if self._script.is_file():
            if code_dir and not self._script.is_relative_to(code_dir):
                problem = f"lies outside code_dir ({code_dir})"
                yield self.fault("entry_script", problem, "Widen code_dir", given)
            if self._script.suffix == ".ipynb":
                yield self.fault("entry_script", "is a notebook", "Export it as a Python script", given)
            if self._script.suffix == ".sh" and self._text.partition(b"\n")[0].endswith(b"\r"):
                problem = "has Windows line ends, which bash takes for a part of each line's last word"
                yield self.fault("entry_script", problem, "Save it with LF line ends, or run dos2unix", given)
        elif self.context.sees_these_files or not os.path.isabs(given):
            cure = "Check the path. A script inside the container takes an absolute one; one in a repository, git.*"
            yield self.fault("entry_script", f"there is no file {self._script}", cure, given)

    def job(self, base: Job) -> Job:
        settings = self.settings
        check_nodes = 2 if self._is_cluster_check and not self.context.single_machine else 1
        one_process = settings.launcher == "python"
        job = replace(
            base,
            nodes=settings.run.nodes or check_nodes,
            processes_per_node=settings.run.ntasks_per_node or self.context.instance.processes,
            optional_secrets=() if self._is_cluster_check else ("HF_TOKEN",),
            packages=("torch",) if self._is_cluster_check or not one_process else (),
            show_log=True,
        )
        if self._is_cluster_check:
            program = (*commands.workload("cluster_check"), self.context.instance.device.value)
            return with_launcher(job, settings, program)
        code, entry = self._code_and_entry()
        job = replace(job, code=code)
        if code is None and settings.entry_script:
            job = replace(job, notes=(f"{entry[0]} is not on this machine, so it must be there in the job.",))
        if isinstance(code, LocalCode) and self._script.suffix == ".py":
            job = replace(job, warnings=(*job.warnings, *self._syntax_warnings()))
        if (settings.entry_script or "").endswith(".sh"):
            return replace(job, command=("bash", *entry, *self._arguments()))
        return with_launcher(job, settings, (*entry, *self._arguments()))

    def _code_and_entry(self) -> tuple[LocalCode | GitCode | None, tuple[Word, ...]]:
        settings = self.settings
        if module := settings.entry_module:
            folder = Path(settings.code_dir or Path.cwd())
            top = folder / module.partition(".")[0]
            entry = next((path for path in (top, top.with_suffix(".py")) if path.exists()), None)
            local = LocalCode(folder, entry) if entry or settings.code_dir else None
            return self.context.git or local, ("-m", module)
        if self.context.git or not self._script.is_file():
            return self.context.git, (os.path.join(".", settings.entry_script or ""),)
        folder = Path(settings.code_dir or self._script.parent)
        return LocalCode(folder, self._script), (f"./{self._script.relative_to(folder)}",)

    def _arguments(self) -> Iterator[Word]:
        inputs = (contract.INPUT_PREFIX + kind.name for kind in self.settings.takes)
        names = "|".join((contract.OUTPUT_DIR, contract.CHECKPOINT_DIR, contract.METRICS_FILE, *inputs))

        def with_folders(text: str) -> Word:
            found = re.search(rf"\$({names})\b", text)
            return (
                Variable(found[1], with_folders(text[found.end() :]), text[: found.start()])
                if found
                else text
            )

        return map(with_folders, self._texts())

    def _texts(self) -> Iterator[str]:
        for argument in self.settings.script_args:
            if isinstance(argument, str):
                yield argument
                continue
            for flag, value in argument.items():
                yield flag
                yield from (value,) if isinstance(value, str) else value or ()


class ScriptGpu(ScriptStage):
    pass


class ScriptCpu(ScriptStage):
    pass


class ScriptTrainium(ScriptStage):
    def job(self, base: Job) -> Job:
        return replace(super().job(base), default_env=commands.NEURON_CACHE)


CUSTOM = ByDevice({Device.GPU: ScriptGpu, Device.TRAINIUM: ScriptTrainium, Device.CPU: ScriptCpu})
