"""Holds what Kubernetes and Ray have in common in taking a sweep whole, and in cleaning up after one."""

from functools import cache
from pathlib import Path

from launcher.agent.files import read_json
from launcher.plan import Plan, SweepPlan
from launcher.rendering import render_template
from launcher.runs.run import RECORD_FILE, Run


def plans_of(sweep: SweepPlan) -> list[Plan]:
    return [*filter(None, [sweep.shared]), *sweep.points]


def is_taken_whole(sweep: SweepPlan) -> bool:
    """Returns whether the cluster is to hold points back. If none has to wait, each is sent as an ordinary run."""
    has_to_wait = sweep.shared or (sweep.max_parallel or len(sweep.points)) < len(sweep.points)
    return bool(has_to_wait) and lies_together(sweep)


def lies_together(sweep: SweepPlan) -> bool:
    """A run finds its sweep's folder beside its own."""
    return all(plan.run_dir.parent == sweep.folder.parent for plan in sweep.points)


def sweep_script(back_end: str, sweep: SweepPlan) -> str:
    plans = plans_of(sweep)
    return render_template(
        f"{back_end}/submit_sweep.sh.j2",
        plans[0].templates_dir,
        sweep=sweep,
        runtime=f"../{plans[0].run_id}/runtime.zip",
        secrets=list(dict.fromkeys(name for plan in plans for name in plan.secrets)),
    )


def runs_led_by(run: Run) -> list[Run]:
    """Returns all runs that are left of a sweep if this one is the first of them, and otherwise none.

    What the runs of a sweep share in the cluster counts as that one's, so that it is named once.
    """
    if not run.record.sweep:
        return []
    folders = _run_folders(run.folder.parent / run.record.sweep)
    left = (folder for folder in folders if (folder / RECORD_FILE).exists())
    first = next(left, None)
    return [run, *map(Run.open, left)] if first and first.name == run.folder.name else []


def runs_beside(run: Run) -> list[Run]:
    """Returns the other runs that are left of this one's sweep."""
    folders = _run_folders(run.folder.parent / run.record.sweep) if run.record.sweep else []
    return [
        Run.open(each) for each in folders if each.name != run.folder.name and (each / RECORD_FILE).exists()
    ]


@cache
def _run_folders(sweep_dir: Path) -> list[Path]:
    record = read_json(sweep_dir / "sweep.json")
    paths = (record.get("shared"), *(point["run"] for point in record.get("points", ())))
    return [sweep_dir / path for path in paths if path]
