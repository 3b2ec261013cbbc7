"""Shares this machine's accelerators among the stages that run side by side."""

from __future__ import annotations

import os
import subprocess
from functools import cached_property

VISIBLE = "CUDA_VISIBLE_DEVICES"
ALL = "all"
"""A stage that asks for this has every accelerator to itself, and its environment stays as it is."""


class Devices:
    def __init__(self) -> None:
        self._held: dict[str, list[str] | None] = {}
        """This maps each stage that has accelerators to its GPUs, or to None if it has all that there are."""

    @cached_property
    def _gpus(self) -> list[str]:
        """Lists the GPUs that the run may use, by the names that CUDA knows."""
        if VISIBLE in os.environ:
            return [name.strip() for name in os.environ[VISIBLE].split(",") if name.strip()]
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        try:
            return subprocess.run(
                query, capture_output=True, text=True, timeout=30, check=True
            ).stdout.split()
        except (OSError, subprocess.SubprocessError):
            return []

    def take(self, stage: str, wanted: str) -> dict[str, str] | None:
        """Returns the variables that give the stage its devices, or None while other stages hold them.

        `wanted` is a number of GPUs, or `ALL`.
        """
        if wanted == "0":
            return {}
        if None in self._held.values():
            return None
        # GPUs that cannot be listed cannot be shared out either.
        if wanted == ALL or int(wanted) > len(self._gpus):
            if self._held:
                return None
            self._held[stage] = None
            return {}
        free = [gpu for gpu in self._gpus if not any(gpu in (own or ()) for own in self._held.values())]
        if len(free) < int(wanted):
            return None
        self._held[stage] = given = free[: int(wanted)]
        return {VISIBLE: ",".join(given)}

    def give_back(self, stage: str) -> None:
        self._held.pop(stage, None)
