"""Defines the settings that choose the program that starts a stage's ranks."""

from typing import Literal

from pydantic import Field

from validations.types import Passthrough, Settings


class LauncherSettings(Settings):
    """Mix this into a stage's settings."""

    launcher: Literal["torchrun", "accelerate", "deepspeed", "python", "ray"] = "torchrun"
    """What starts the processes on each node. `python` starts one. `ray` is for scripts: it brings Ray up
    on all nodes, and runs the script once, on the first."""
    accelerate_launch_args: Passthrough = Field(default_factory=dict)
    """Flags of `accelerate launch`, without dashes. `true` is a switch. A list repeats a flag that can be
    repeated, and is joined with commas for any other."""
