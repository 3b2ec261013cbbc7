"""Decides which of a run's inputs travel to a cluster behind SSH, and gives the plan the paths that hold there."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from launcher.agent.files import read_json
from launcher.agent.travelled import INPUTS
from launcher.clusters.slurm.settings import SlurmSettings
from launcher.clusters.ssh.connection import HOME
from launcher.plan import Job, Plan
from launcher.runs.stamps import stamp, stats_of
from launcher.settings.dotted import map_leaves

MANIFEST = "ssh.json"
"""This file in the run's folder has the `files` to send, and the stamp of each of the `inputs` that travel."""
MOST_BYTES = 256 << 20
_DEFAULT_RESULTS = "~/recipe-launcher/results"


def results_dir(settings: SlurmSettings) -> str:
    given = (settings.results_dir or _DEFAULT_RESULTS).rstrip("/")
    return HOME + given[1:] if given.startswith("~") else given


@dataclass(frozen=True)
class Placement:
    settings: SlurmSettings
    plan: Plan

    @cached_property
    def inputs(self) -> dict[str, str]:
        """Returns the stamp of each path that travels. The copy there is named by it, and so is sent only once."""
        earlier = read_json(self.plan.run_dir / MANIFEST).get("inputs", {})
        found = {}
        for path in self._candidates() if self.settings.send_inputs is not False else ():
            stats = stats_of(path)
            fits = self.settings.send_inputs or sum(size for _, size, _ in stats) <= MOST_BYTES
            # A resume can do without the original.
            if own := (fits and stamp(stats)) or (not stats and earlier.get(path)):
                found[path] = own
        return found

    def _candidates(self) -> list[str]:
        jobs = self.plan.jobs
        reads = ((job, path) for job in jobs for paths in job.reads.values() for path in paths)
        return list(
            dict.fromkeys(path for job, path in reads if not (job.container and job.is_mounted(path)))
        )

    @cached_property
    def there(self) -> Plan:
        """Returns the plan as the cluster has it."""
        run_dir = Path(results_dir(self.settings), self.plan.run_id)
        return replace(self.plan, run_dir=run_dir, jobs=tuple(map(self._moved, self.plan.jobs)))

    def _moved(self, job: Job) -> Job:
        def moved(value: Any) -> Any:
            if isinstance(value, str) and value in self.inputs:
                return os.path.join(results_dir(self.settings), INPUTS, self.inputs[value]) + value
            return value

        return replace(
            job,
            config=map_leaves(dict(job.config), moved),
            command=tuple(map(moved, job.command)),
            reads={key: tuple(map(moved, paths)) for key, paths in job.reads.items()},
        )
