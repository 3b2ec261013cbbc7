"""Builds a sweep's table: a row for each point, with the keys that vary and its newest figures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from launcher.agent.records import State
from launcher.report.stage_view import StageView, whole_span
from launcher.runs.headline import rank
from launcher.runs.ranking import Measure, Ranking
from launcher.runs.status import RunStatus
from launcher.runs.sweep import Point
from launcher.runs.tally import Tally

_MOST_COLUMNS = 16

Column = tuple[str, str]
"""A column is named by a stage and one of its figures."""


@dataclass(frozen=True)
class Row:
    index: int
    """This is the point's place in the sweep, by which the charts name it."""
    point: Point
    state: State
    error: str
    span: tuple[float, float] | None
    tally: Tally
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
    """The best point comes first."""
    ranked_by: Measure | None
    """This is the first column, unless the points cannot be ranked."""

    @cached_property
    def has_costs(self) -> bool:
        return any(row.tally.dollars for row in self.rows)

    @classmethod
    def of(
        cls, points: Sequence[Point], statuses: Sequence[RunStatus], stages: Sequence[Sequence[StageView]]
    ) -> "PointsTable":
        ranking = Ranking.of(statuses)
        rows = [_row(index, points[index], statuses[index], stages[index]) for index in ranking.order]
        columns = dict.fromkeys(column for row in rows for column in row.figures)
        # After the headline figures, later stages come first: they hold the results.
        order = list(dict.fromkeys(stage for stage, _ in columns))
        names = {stage: {name for its, name in columns if its == stage} for stage in order}
        ranked = sorted(
            columns, key=lambda column: (rank(column[1], names[column[0]]), -order.index(column[0]))
        )
        first = next(iter(ranking.measures), None)
        ranked = list(dict.fromkeys([(first.stage, first.name), *ranked])) if first else ranked
        return cls(list(points[0].overrides), ranked[:_MOST_COLUMNS], rows, first)


def _row(index: int, point: Point, status: RunStatus, stages: Sequence[StageView]) -> Row:
    failed = (s for s in status.stages if s.state in (State.FAILED, State.SKIPPED))
    return Row(
        index,
        point,
        status.state,
        next((" ".join([f"{s.name}: {s.reason}", *s.last_lines[-1:]]) for s in failed), ""),
        whole_span(stages),
        status.tally,
        {
            (stage.name, name): value
            for stage in stages
            for name, value in {**stage.latest, **(stage.status.results or {})}.items()
        },
    )
