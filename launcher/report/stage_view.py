"""Reads what the page shows of one stage from its folder."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from launcher.report.curves import MOST_FIGURES, Curves, figures_in, read_curves
from launcher.report.graph_layout import Box, lay_out
from launcher.report.samples import SampleTable, sample_tables
from launcher.runs.outcomes import Figures
from launcher.runs.run import Run, StageRecord
from launcher.runs.status import RunStatus, StageStatus


@dataclass(frozen=True)
class Results:
    figures: Figures
    base: Figures
    """These are the same figures for the model before training, if it was measured."""
    about: Mapping[str, str]


@dataclass(frozen=True)
class StageView:
    folder: Path
    record: StageRecord
    status: StageStatus
    curves: Curves
    box: Box

    @property
    def name(self) -> str:
        return self.status.name

    @property
    def latest(self) -> Figures:
        """Returns each figure's newest value. The record's wins, since it can be newer than a fetched metrics file."""
        logged = {name: curve.points[-1][1] for name, curve in self.curves.by_name.items()}
        return dict(list((logged | dict(figures_in(self.status.metrics))).items())[:MOST_FIGURES])

    @property
    def drawn(self) -> list[str]:
        """Returns the names of the figures that have enough points for a line."""
        return [name for name, curve in self.curves.by_name.items() if len(curve.points) > 1]

    @property
    def results(self) -> Results:
        """Returns an evaluation's results, or else the figures that have no curve."""
        try:
            saved = json.loads((self.folder / "output" / "results.json").read_bytes())
            base = saved.get("base", {})
            about = {
                "model": saved["model"],
                "data": ", ".join(saved["data"]),
                "limit": saved["limit"],
                "base": base.get("model"),
            }
            return Results(
                dict(figures_in(saved["metrics"])),
                dict(figures_in(base.get("metrics", {}))),
                {
                    name: str(text).replace(f"{self.folder.parent}/", "")
                    for name, text in about.items()
                    if text
                },
            )
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            # There is none here yet, or it is not an evaluation's.
            if self.status.results:
                return Results(self.status.results, self.status.base_results or {}, {})
            drawn = set(self.drawn)
            return Results({name: value for name, value in self.latest.items() if name not in drawn}, {}, {})

    @property
    def samples(self) -> list[SampleTable]:
        return sample_tables(self.folder)

    @property
    def notes(self) -> list[str]:
        curves, notes = self.curves, []
        if count := curves.unreadable_lines:
            notes.append(f"Lines of metrics.jsonl that are not JSON objects were left out: {count:,}.")
        if curves.has_more_figures:
            notes.append(f"Only the first {MOST_FIGURES} figures are shown.")
        if any(curve.thinned for curve in curves.by_name.values()):
            notes.append("Long curves are thinned to the lowest and highest value of each span of steps.")
        return notes


def stage_views(run: Run, status: RunStatus, most_points: int) -> list[StageView]:
    boxes = lay_out({stage.name: stage.depends_on for stage in run.record.stages})
    return [
        StageView(
            folder, record, each, read_curves(folder / "metrics.jsonl", most_points), boxes[record.name]
        )
        for record, each in zip(run.record.stages, status.stages, strict=True)
        for folder in [run.folder / record.name]
    ]


def whole_span(stages: Sequence[StageView]) -> tuple[float, float] | None:
    spans = [span for stage in stages if (span := stage.status.span)]
    return (min(start for start, _ in spans), max(end for _, end in spans)) if spans else None
