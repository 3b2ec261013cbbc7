"""The back end `workstation`: runs take turns on this Linux machine, in the background, by a lock file."""

import os
import signal
import subprocess
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from launcher.agent.records import State, read_record
from launcher.clusters.base import Cluster
from launcher.plan import Plan
from launcher.rendering import shell_word
from launcher.runs.run import Run
from launcher.runs.status import Observation
from validations.errors import Fault, UsageError
from validations.types import AbsolutePath, Settings


class WorkstationSettings(Settings):
    lock_file: AbsolutePath = str(Path.home() / ".workstation.lock")
    """Runs that name the same file run one at a time."""


class Workstation(Cluster[WorkstationSettings]):
    name = "workstation"
    settings_model = WorkstationSettings
    poll_seconds = 0.5

    def check(self, plan: Plan) -> Iterable[Fault]:
        if any(job.nodes > 1 or job.container for job in plan.jobs):
            yield Fault("cluster", "a workstation is one node, with no containers", "Ask for just that")
        if plan.after and not plan.after.run_dir:
            yield Fault("after", "a workstation has no job ids to wait for", "Name a run")

    def render(self, plan: Plan) -> Mapping[str, str]:
        lines = [
            "#!/usr/bin/env bash",
            f"cd {shell_word(plan.run_dir)} || exit",
            f"exec 9>{shell_word(self.settings.lock_file)} && flock 9 || exit",
            "export NNODES=1 NODE_RANK=0 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500 LAUNCHER_ENFORCE_TIME_LIMIT=1",
        ]
        # The agent does the rest: inputs, logs, restarts, and the record of the outcome.
        on_failure = " || exit" if plan.dependency == "afterok" else ""
        lines += [f'{shell_word(plan.python)} runtime.zip "$PWD"/{job.name}{on_failure}' for job in plan.jobs]
        return {"submit.sh": "\n".join([*lines, "exit", ""])}

    def submit(self, run: Run, secrets: Mapping[str, str]) -> None:
        if run.job_ids():
            raise UsageError(f"{run.folder.name} has been submitted already.")
        with (run.folder / "submit.log").open("ab") as log:
            process = subprocess.Popen(
                ["bash", run.folder / "submit.sh"],
                env={**os.environ, **secrets, "LAUNCHER_ECHO_LOG": "0"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        for stage in run.stage_names:
            run.set_job_id(stage, str(process.pid))

    def observe(self, run: Run) -> Mapping[str, Observation]:
        """Once the script has gone, the agents' records tell the story."""
        running, waiting = Observation(State.RUNNING), Observation(State.PENDING, "waiting for its turn")
        stages = run.stage_names if _living_script(run) else []
        return {stage: running if read_record(run.folder / stage) else waiting for stage in stages}

    def cancel(self, run: Run) -> None:
        if pid := _living_script(run):
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGTERM)


def _living_script(run: Run) -> int | None:
    """Process ids are reused, so the command is checked too."""
    if pid := run.job_id(run.stage_names[0]):
        with suppress(OSError):
            if os.fsencode(run.folder.name) in Path("/proc", pid, "cmdline").read_bytes():
                return int(pid)
    return None
