"""Keeps in the run folder how a run has ended, before the cluster is made to forget that."""

from collections.abc import Mapping

from launcher.agent import records
from launcher.agent.records import State
from launcher.runs.run import Run
from launcher.runs.status import Observation, run_status
from validations.errors import UsageError


def keep_outcomes(run: Run, observed: Mapping[str, Observation]) -> None:
    """Gives each stage a final record here, also one whose agent never ran. Refuses a run that is still going."""
    status = run_status(run, observed)
    if not status.state.is_over:
        raise UsageError(f"{run.folder.name} is still {status.state}. Use `wait` or `cancel` first.")
    for stage in status.stages:
        folder, seen = run.folder / stage.name, observed.get(stage.name)
        here = records.read_record(folder)
        if not records.is_final(here):
            record = {"attempts": [], **((seen and seen.record) or here or {})}
            record |= {"state": stage.state.value, "reason": stage.reason, "interrupted": False}
            if stage.state is State.SKIPPED:
                record.setdefault("at_fault", stage.name)
            records.write_record(folder, record | {"round": records.round_of(folder)})
