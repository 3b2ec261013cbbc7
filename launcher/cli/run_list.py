"""Lists the runs of a results folder, each with its state, its spend, its size and its headline figure."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from launcher.cli.output import print_result, short_path, table, warn
from launcher.runs.disk_use import Size, size_text, sizes_of
from launcher.runs.headline import figure_text
from launcher.runs.ranking import scores_of
from launcher.runs.run import Run, list_runs
from launcher.runs.status import RunStatus
from launcher.runs.tally import TALLY_COLUMNS, Tally
from launcher.verbs import control
from validations.errors import LauncherError


def print_runs(results_dir: Path, as_json: bool) -> None:
    found = list_runs(results_dir, warn)
    statuses, sizes = _known_statuses(found), sizes_of(found)
    rows = [_row(run, statuses.get(run.folder), sizes[run.folder]) for run in found]
    header = ("run", "cluster", "state", "created (UTC)", *TALLY_COLUMNS, "size", "figure")
    text = table(
        header, [_cells(row, statuses.get(run.folder)) for run, row in zip(found, rows, strict=True)]
    )
    print_result(rows, text if rows else f"There are no runs in {short_path(results_dir)}.", as_json)


def _row(run: Run, status: RunStatus | None, size: Size) -> dict[str, Any]:
    scores = scores_of(status) if status else {}
    first = next(iter(scores), None)
    return {
        "name": run.record.name,
        "cluster": run.record.cluster,
        "state": status.state.value if status else "unknown",
        "created": run.record.created,
        "run_dir": str(run.folder),
        "headline": first and {"stage": first.stage, "name": first.name, "value": scores[first]},
        "bytes": size.bytes,
        "bytes_complete": size.is_whole,
        **(asdict(status.tally) if status else dict.fromkeys(asdict(Tally()))),
    }


def _cells(row: dict[str, Any], status: RunStatus | None) -> tuple[str, ...]:
    size, figure = size_text(row["bytes"]), row["headline"]
    return (
        Path(row["run_dir"]).name,
        row["cluster"],
        row["state"],
        row["created"][:16].replace("T", " "),
        *(status.tally if status else Tally()).cells,
        size if row["bytes_complete"] else f"over {size}",
        f"{figure['stage']}: {figure['name']} {figure_text(figure['value'])}" if figure else "-",
    )


def _known_statuses(found: Sequence[Run]) -> dict[Path, RunStatus]:
    """Asks once for each sweep or single run, so that an unreachable cluster hides no run on another."""
    groups: dict[str, list[Run]] = defaultdict(list)
    for run in found:
        groups[run.record.sweep or run.folder.name].append(run)
    known: dict[Path, RunStatus] = {}
    for group in groups.values():
        with suppress(LauncherError):
            statuses = control.statuses(group, in_full=len(group) == 1)
            known.update(zip((run.folder for run in group), statuses, strict=True))
    return known
