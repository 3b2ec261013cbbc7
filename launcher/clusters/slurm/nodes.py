"""Finds the nodes of a partition that `on-nodes` can reach."""

from collections.abc import Mapping

from launcher.clusters.slurm.queue import slurm
from launcher.clusters.slurm.settings import SlurmSettings

_TAKING_JOBS = ("idle", "mixed", "allocated", "completing", "planned")


def every_node(settings: SlurmSettings, gpus_only: bool) -> tuple[int, Mapping[str, object]]:
    """Uses the default partition without `cluster.partition`. Nodes that are down, drained or off are left out."""
    partitions = slurm("sinfo", "--noheader", "--format=%P").split()
    partition = settings.partition or next((name[:-1] for name in partitions if name.endswith("*")), "")
    only = [f"--nodes={','.join(settings.nodelist)}"] if settings.nodelist else []
    rows = slurm("sinfo", "--noheader", "--Node", f"--partition={partition}", *only, "--format=%N|%T|%G")
    excluded = slurm("scontrol", "show", "hostnames", ",".join(settings.exclude)) if settings.exclude else ""
    names = {
        name: None
        for name, state, gres in (row.split("|") for row in rows.split())
        if state.rstrip("+-") in _TAKING_JOBS
        and name not in excluded.split()
        and ("gpu" in gres or not gpus_only)
    }
    return len(names), {"nodelist": list(names), "cpu_partition": None}
