"""Builds a sweep's table: a row for each point, with the keys that vary and its newest figures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from launcher.agent.records import State
from launcher.report.stage_view import StageView, whole_span
from launcher.runs.headline import HEADLINE, HIGHER_IS_BETTER, rank
from launcher.runs.status import RunStatus
from launcher.runs.sweep import Point

_MOST_COLUMNS = 16

Column = tuple[str, str]
"""A column is named by a stage and one of its figures."""


@dataclass(frozen=True)
class Row:
    point: Point
    state: State
    error: str
    span: tuple[float, float] | None
    figures: Mapping[Column, float | None]

    @property
    def label(self) -> str:
        return (
            " ".join(f"{key}={value}" for key, value in self.point.overrides.items())
            or self.point.run.folder.name
        )


@dataclass(frozen=True)
class PointsTable:
    keys: Sequence[str]
    columns: Sequence[Column]
    rows: Sequence[Row]

    @classmethod
    def of(
        cls, points: Sequence[Point], statuses: Sequence[RunStatus], stages: Sequence[Sequence[StageView]]
    ) -> "PointsTable":
        rows = [_row(*parts) for parts in zip(points, statuses, stages, strict=True)]
        columns = dict.fromkeys(column for row in rows for column in row.figures)
        # After the headline figures, later stages come first: they hold the results.
        order = list(dict.fromkeys(stage for stage, _ in columns))
        names = {stage: {name for its, name in columns if its == stage} for stage in order}
        ranked = sorted(
            columns, key=lambda column: (rank(column[1], names[column[0]]), -order.index(column[0]))
        )
        return cls(list(points[0].overrides), ranked[:_MOST_COLUMNS], rows)

    @property
    def first_order(self) -> str | None:
        """Returns the direction that puts the best points first by the first column, where that is known."""
        name = self.columns[0][1] if self.columns else None
        return None if name not in HEADLINE else "descending" if name in HIGHER_IS_BETTER else "ascending"


def _row(point: Point, status: RunStatus, stages: Sequence[StageView]) -> Row:
    failed = (s for s in status.stages if s.state in (State.FAILED, State.SKIPPED))
    return Row(
        point,
        status.state,
        next((" ".join([f"{s.name}: {s.reason}", *s.last_lines[-1:]]) for s in failed), ""),
        whole_span(stages),
        {(stage.name, name): value for stage in stages for name, value in stage.latest.items()},
    )
