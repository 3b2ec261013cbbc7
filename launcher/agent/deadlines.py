"""Ends a process whose check at the job's start hangs, and tells from its stacks which check that was."""

from __future__ import annotations

import faulthandler
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

CHECK_SECONDS = 300.0
"""A check takes seconds. This leaves room for a busy shared disk, and for a driver that has to be loaded first."""

_HEADING = re.compile(r"Timeout \([\d:.]+\)!")
_REASONS = {
    "agent/packages.py": "the disk with the job's packages did not answer",
    "training/disk_space.py": "the disk for the checkpoints, the output or the hub's cache did not answer",
    "workloads/gpus.py": "the GPU did not start: its driver did not answer",
    "training/world.py": "the first collective failed: the ranks hung as they joined",
    "workloads/cluster_check.py": "the first collective failed: the ranks hung as they joined",
}
"""Maps the file of each check to the reason. A check that runs within another comes before it."""


@contextmanager
def deadline(seconds: float | None = None) -> Iterator[None]:
    """Prints all stacks and ends the process if the block takes longer, even inside a call that holds the GIL.

    A process has one such timer, so these blocks cannot be nested.
    """
    faulthandler.dump_traceback_later(seconds or CHECK_SECONDS, exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def missed(output: Sequence[str]) -> str | None:
    """Returns the reason if this output ends with the stacks of a missed deadline."""
    start = next((place for place, line in enumerate(output) if _HEADING.fullmatch(line)), len(output))
    stacks = "\n".join(output[start:])
    return next((reason for file, reason in _REASONS.items() if file in stacks), None)
