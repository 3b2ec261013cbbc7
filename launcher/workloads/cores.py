"""Counts the cores that this job may use, which a scheduler may limit below the machine's."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))
"""Each version of control groups gives a container's quota and its period in these files."""


def usable_cores(root: Path = Path("/")) -> int:
    """Ignores OMP_NUM_THREADS, which torchrun sets to 1 for the time when all ranks compute."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *_quotas(root / "sys/fs/cgroup")])


def _quotas(folder: Path) -> Iterator[int]:
    for names in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # `max` is no limit, and neither is -1
            quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
            if quota > 0:
                yield math.ceil(quota / period)
