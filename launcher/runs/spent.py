"""Works out from the records on this machine what a run, or the sweep that it is in, has spent of its budget."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from launcher.agent import records
from launcher.agent.spending import Spend, spend_of, used_up
from launcher.plan import Plan
from launcher.runs.run import Run
from launcher.runs.sweep import Sweep
from validations.errors import Fault, UsageError

Record = Mapping[str, Any]


def runs_on_one_budget(run: Run) -> list[Run]:
    if run.record.sweep:
        with suppress(UsageError):  # the sweep's folder has been removed
            return Sweep.open(run.folder.with_name(run.record.sweep)).runs
    return [run]


@dataclass(frozen=True)
class Spent:
    """The jobs count for themselves, and may know of more: these figures are never too high."""

    total: Spend
    unmetered: Spend
    """This part was spent while there was no budget, so no job has noted it on the board."""

    @classmethod
    def of(cls, runs: Sequence[Run], remote: Mapping[Path, Record], price: float) -> "Spent":
        """`remote` has the records that only the cluster has, by stage folder. `price` stands in for unknown ones."""
        total, unmetered, noted = Spend(), Spend(), []
        for run in runs:
            for stage in (stage for stage in run.record.stages if not stage.reused_from):
                folder = run.folder / stage.name
                record = remote.get(folder) or records.read_record(folder) or {}
                own = price if stage.dollars_per_hour is None else stage.dollars_per_hour
                attempts = record.get("attempts", ())
                total += spend_of(attempts, stage.nodes, own, now=0)
                unmetered += spend_of((a for a in attempts if not a.get("metered")), stage.nodes, own, now=0)
                noted += [Spend(**record[records.BUDGET_SPENT])] if records.BUDGET_SPENT in record else []
        sums = (total, *noted)
        return cls(Spend(max(s.hours for s in sums), max(s.dollars or 0 for s in sums)), unmetered)

    def carried_into(self, plan: Plan) -> Plan:
        return replace(plan, budget=plan.budget and replace(plan.budget, unmetered=self.unmetered))

    def faults(self, plan: Plan) -> Iterator[Fault]:
        """Yields a fault for each limit that would stop the plan's jobs at once."""
        limits = vars(plan.budget) if plan.budget else {}
        for unit, amount in used_up(limits, self.total).items():
            key, who = f"budget.{unit}", "the sweep" if plan.sweep else "the run"
            cure = f"Resume with a {key} above that, or with {key}=null for no limit"
            yield Fault(key, f"is used up: {who} has spent {amount:.6g} {unit}", cure, limits[unit])
