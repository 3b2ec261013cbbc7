"""Reads a stage's warnings and its account of the data, for `status`, the console and the report."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from launcher.agent import records

_PASS_DATA_ON = ("QualityFiltering", "DataPreparation")
"""The names of the classes that pass data on, and do not train on it, end in these."""
_MOST_OF_A_SWEEP = 20


@dataclass(frozen=True)
class DataCounts:
    records: int
    trained: int
    held_out: int
    dropped: int
    cut: int
    """These are among the trained and the held-out ones."""

    def describe(self, stage_class: str) -> str:
        use = "kept for training" if stage_class.endswith(_PASS_DATA_ON) else "trained on"
        return (
            f"{self.records:,} records read: {self.trained:,} {use}, {self.held_out:,} held out, "
            f"{self.dropped:,} dropped; {self.cut:,} cut"
        )


@dataclass(frozen=True)
class DataReason:
    fate: str
    reason: str
    count: int
    file: str
    line: int | None

    @property
    def first(self) -> str:
        return self.file if self.line is None else f"{self.file}, line {self.line}"


def read_remarks(
    stage_dir: Path, record: Mapping[str, Any]
) -> tuple[list[str], DataCounts | None, list[DataReason]]:
    """Merges what a remote job noted in its record with the folder's files, which hold the launch's warnings."""
    here = records.remarks(stage_dir)
    warnings = list(dict.fromkeys(filter(None, [*here["warnings"], *record.get("warnings", ())])))
    data: Any = record.get("data") or here.get("data")
    try:
        counts = DataCounts(*(int(data[field.name]) for field in fields(DataCounts)))
        reasons = [
            DataReason(each["fate"], each["reason"], int(each["count"]), each["file"], each.get("line"))
            for each in data.get("reasons", ())
        ]
    except (LookupError, TypeError, ValueError):
        # There is none yet, or a script has written a file of its own by that name.
        return warnings, None, []
    return warnings, counts, sorted(reasons, key=lambda reason: -reason.count)


def summarised(lines_of_runs: Iterable[Sequence[str]]) -> list[str]:
    """Returns each line of a sweep's runs once, with the number of runs that have it."""
    counts = Counter(line for lines in lines_of_runs for line in lines)
    shown = [
        line if count == 1 else f"{line} ({count:,} runs)"
        for line, count in counts.most_common(_MOST_OF_A_SWEEP)
    ]
    if more := len(counts) - len(shown):
        shown.append(f"and {more:,} more, which the status of each run shows")
    return shown
