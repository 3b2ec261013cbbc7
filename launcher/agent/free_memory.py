"""Says how much more memory this node's processes may take, which a scheduler may limit below the machine's."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_VERSIONS = (
    ("", "memory.max", ("anon", "shmem")),
    ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
)
"""Each version of control groups has its controller, the file of its limit, and the counts that cannot be freed."""


def free_bytes(used: int, root: Path = Path("/")) -> int:
    """Returns the least that any limit leaves, or 0 if that is unknown. The job's processes have `used` bytes."""
    try:
        available = re.search(r"MemAvailable: *(\d+) kB", (root / "proc/meminfo").read_text())
    except OSError:
        return 0
    left = [int(available[1]) << 10 if available else 0, *_left_in_control_groups(root)]
    # A Slurm without control groups may still end a job that takes more than it asked for.
    counts = (os.environ.get(f"SLURM_{name}", "") for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE"))
    per_node, per_cpu, cpus = (int(count) if count.isdecimal() else 0 for count in counts)
    if asked := per_node or per_cpu * cpus:
        left.append((asked << 20) - used)
    return max(0, min(left))


def _left_in_control_groups(root: Path) -> Iterator[int]:
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            for controller, limit, counts in _VERSIONS:
                # A container sees its own group at the top, whatever the path says.
                for group in (
                    (Path(path), *Path(path).parents) if controller in controllers.split(",") else ()
                ):
                    folder = root / "sys/fs/cgroup" / controller / str(group).lstrip("/")
                    with suppress(OSError, ValueError):  # `max` is no limit
                        stat = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                        yield int((folder / limit).read_text()) - sum(
                            int(stat.get(name, 0)) for name in counts
                        )
