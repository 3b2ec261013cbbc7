"""The user's choice of process launcher: torchrun, accelerate, deepspeed or plain python."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal

from pydantic import Field

from launcher.plan import Job, Word
from launcher.stages import commands
from validations.errors import Fault
from validations.types import Passthrough, Settings


class LauncherSettings(Settings):
    """Mix this into a stage's settings."""

    launcher: Literal["torchrun", "accelerate", "deepspeed", "python"] = "torchrun"
    """What starts the processes on each node. `python` starts one."""
    accelerate_launch_args: Passthrough = Field(default_factory=dict)
    """Flags of `accelerate launch`, without dashes. `true` is a switch; a list repeats the flag."""


def check_launcher(settings: LauncherSettings, key: str, processes: int | None) -> Iterable[Fault]:
    """`processes` is what the user asked for, if anything."""
    return ()


def with_launcher(job: Job, settings: LauncherSettings, program: Sequence[Word]) -> Job:
    """`job`, whose nodes and processes are set, with the command that starts `program`."""
    return replace(job, command=commands.torchrun(program, job.processes_per_node))
