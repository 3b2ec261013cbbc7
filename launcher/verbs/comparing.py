"""The verb `compare`: sets the configs and the results of several runs side by side."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from launcher.runs.headline import BOOKKEEPING, EFFICIENCY
from launcher.runs.outcomes import is_of_the_base
from launcher.runs.ranking import number_of
from launcher.runs.run import Run
from launcher.runs.status import RunStatus, StageStatus
from launcher.runs.sweep import Sweep
from launcher.verbs import control
from launcher.verbs.config_differences import differences

_NO_RESULTS = BOOKKEEPING | EFFICIENCY | {"learning_rate", "grad_norm"}


@dataclass(frozen=True)
class Compared:
    run: Run
    status: RunStatus
    differences: dict[str, Any]
    """This has the run's value of each key that differs. It is None where the run has no such key."""
    results: dict[str, float]
    """Each finite figure is named `<stage>.<figure>`."""


def runs_of(targets: Sequence[Run | Sweep]) -> list[Run]:
    """Returns each run once. A sweep stands for its points."""
    runs = (run for t in targets for run in ([p.run for p in t.points] if isinstance(t, Sweep) else [t]))
    return list({os.path.realpath(run.folder): run for run in runs}.values())


def compare(*runs: Run | Sweep) -> list[Compared]:
    """Returns, for each run and each point of a sweep, the keys that differ and its results."""
    found = runs_of(runs)
    statuses = control.statuses(found, in_full=True)
    return [
        Compared(run, status, keys, dict(pair for stage in status.stages for pair in _results(stage)))
        for run, status, keys in zip(found, statuses, differences(found), strict=True)
    ]


def as_text(value: object) -> str:
    """Returns a key's value on one line."""
    is_plain = isinstance(value, str) and value.isprintable() and value.strip()
    return str(value) if is_plain else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _results(stage: StageStatus) -> Iterator[tuple[str, float]]:
    """Yields what the stage last logged, with its results. Their standard errors and the base's are left out."""
    logged = {name: value for name, value in stage.metrics.items() if name not in _NO_RESULTS}
    if stage.metrics.get("step") and logged:
        logged = {"step": stage.metrics["step"], **logged}
    for name, value in {**logged, **(stage.results or {})}.items():
        if (
            (number := number_of(value)) is not None
            and "_stderr" not in name
            and not is_of_the_base(name, logged)
        ):
            yield f"{stage.name}.{name}", value if isinstance(value, int) else number
