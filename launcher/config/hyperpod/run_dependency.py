"""Applies `run.dependency` of a recipe for another trainer, whose launches of one name share their results."""

import re
from collections.abc import Iterator
from pathlib import Path

from launcher.agent import records
from launcher.runs.run import Run, list_runs
from launcher.settings.dotted import Tree, get, put
from validations.errors import Fault
from validations.types import absolute_path, spell


def apply_dependency(tree: Tree, section: str, *, resumes: bool) -> Iterator[Fault]:
    """Applies the key to `tree` in place. Its value is written as for sbatch's `--dependency`."""
    key = f"{section}.run.dependency"
    wanted, cluster = get(tree, key), get(tree, "cluster.cluster_type")
    if wanted in (None, ""):
        return
    if wanted == "singleton":
        put(tree, "sweep.max_parallel", get(tree, "sweep.max_parallel") or 1)
        if cluster == "slurm":
            put(tree, "cluster.singleton", True)
        elif not resumes and (namesake := _unfinished_namesake(tree, section, str(cluster))):
            # A saved config has the namesake that its own run waited for.
            if (
                Path(str(tree.get("after"))).name.rpartition("-")[0]
                == namesake.folder.name.rpartition("-")[0]
            ):
                tree["after"] = None
            yield from _wait_for(tree, key, str(namesake.folder))
    elif resumes:
        return
    elif job := re.fullmatch(r"(afterany|afterok):(\d+)", str(wanted)):
        tree["dependency"] = job[1]
        yield from _wait_for(tree, key, job[2])
    else:
        cure = "Write singleton, afterany:JOB or afterok:JOB, or set it to null and use after=RUN"
        yield Fault(key, "cannot be applied", cure, wanted)


def _wait_for(tree: Tree, key: str, reference: str) -> Iterator[Fault]:
    if (present := spell(tree.get("after") or reference)) != reference:
        problem = f"asks to wait for {reference}, but a run waits for one thing, and `after` is {present}"
        yield Fault(key, problem, "Set one of the two to null")
    tree["after"] = reference


def _unfinished_namesake(tree: Tree, section: str, cluster: str) -> Run | None:
    """Returns the newest submitted run of this name that may still be going. That run waits for the older ones."""
    results = Path(absolute_path(str(tree.get("base_results_dir") or "results")))
    name = spell(get(tree, f"{section}.run.name") or "training")
    namesakes = (
        run for run in list_runs(results) if (run.record.name, run.record.cluster) == (name, cluster)
    )
    return next((run for run in reversed(list(namesakes)) if run.job_ids() and not _has_ended(run)), None)


def _has_ended(run: Run) -> bool:
    outcomes = (records.read_record(run.folder / stage) for stage in run.stage_names)
    return run.cancelled or all(map(records.is_final, outcomes))
