"""Renders the page. Every value is escaped by Jinja2, and Plotly's script is written into it."""

from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

import jinja2
from markupsafe import Markup

from launcher.bundle import TEMPLATES
from launcher.config.saving import shown_commands, shown_yaml
from launcher.report.charts import stage_charts, sweep_charts
from launcher.report.points_table import PointsTable
from launcher.report.stage_view import stage_views, whole_span
from launcher.runs.remarks import summarised
from launcher.runs.run import Run
from launcher.runs.status import RunStatus, state_of
from launcher.runs.sweep import REMOVED, Point, Sweep, SweepStatus
from launcher.runs.tally import Tally
from launcher.verbs.comparing import Compared, as_text
from validations.types import format_duration

_POINTS_OF_A_CURVE = 3000
_POINTS_OF_A_CHART = 40_000
"""A sweep's curves share these."""


def run_page(run: Run, status: RunStatus, notes: Sequence[str]) -> str:
    stages = stage_views(run, status, _POINTS_OF_A_CURVE)
    return _render(
        "report/run.html.j2",
        run.folder,
        run,
        notes=notes,
        name=run.record.name,
        state=status.state,
        tally=status.tally,
        warnings=status.warning_lines(),
        stages=stages,
        span=whole_span(stages),
        charts={stage.name: stage_charts(stage) for stage in stages},
    )


def sweep_page(sweep: Sweep, statuses: Sequence[RunStatus], notes: Sequence[str]) -> str:
    status = SweepStatus.of(sweep, statuses)
    most_points = _share_of(len(sweep.points))
    points = [
        stage_views(point.run, each, most_points)
        for point, each in zip(sweep.points, status.points, strict=True)
    ]
    shared = stage_views(sweep.shared, status.shared, most_points) if sweep.shared and status.shared else []
    removed = [run for run in sweep.removed if run.place is not None]
    return _render(
        "report/sweep.html.j2",
        sweep.folder,
        sweep.points[0].run,
        notes=notes,
        name=sweep.name,
        state=status.state,
        tally=status.tally,
        warnings=summarised(each.warning_lines() for each in status.runs),
        data=summarised(each.data_lines(run) for run, each in zip(sweep.runs, status.runs, strict=True)),
        counts=Counter([*(each.state for each in status.points), *(REMOVED for _ in removed)]),
        removed=removed,
        stages=shared,
        span=whole_span(shared),
        table=PointsTable.of(sweep.points, status.points, points),
        charts=sweep_charts(points),
    )


def comparison_page(compared: Sequence[Compared], notes: Sequence[str]) -> str:
    """Shows the runs as the points of a sweep over the keys in which they differ."""
    runs, statuses = [each.run for each in compared], [each.status for each in compared]
    points = [Point(c.run, {key: as_text(value) for key, value in c.differences.items()}) for c in compared]
    views = [stage_views(each.run, each.status, _share_of(len(compared))) for each in compared]
    return _render(
        "report/comparison.html.j2",
        runs[0].folder,
        runs[0],
        notes=notes,
        name=", ".join(dict.fromkeys(run.record.name for run in runs)),
        state=state_of(statuses),
        tally=Tally.sum(each.tally for each in statuses),
        warnings=summarised(each.warning_lines() for each in statuses),
        data=summarised(each.status.data_lines(each.run) for each in compared),
        counts=Counter(each.state for each in statuses),
        removed=(),
        stages=(),
        table=PointsTable.of(points, statuses, views),
        charts=sweep_charts(views),
    )


def _share_of(count: int) -> int:
    return min(_POINTS_OF_A_CURVE, max(32, _POINTS_OF_A_CHART // count))


def _render(template: str, folder: Path, run: Run, **values: object) -> str:
    """Renders a page. The command and the config are masked again, since a stored run may hold a secret in clear."""
    from plotly.offline import get_plotlyjs

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(figure=_figure, duration=_duration, moment=_moment)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template(template).render(
        values,
        run=run,
        folder=folder,
        command=shown_commands(_text(folder / "launcher_cmd.log")),
        config=shown_yaml(_text(run.folder / "config.yaml")),
        now=datetime.now(UTC).timestamp(),
        plotly=Markup(get_plotlyjs()),
    )


def _text(file: Path) -> str:
    return file.read_text(encoding="utf-8", errors="replace").strip() if file.exists() else ""


def _figure(value: float | None) -> str:
    if value is None:
        return "not finite"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def _duration(span: tuple[float, float] | None) -> str:
    return format_duration(max(0, round(span[1] - span[0]))) if span else "–"


def _moment(seconds: float | None) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC" if seconds else "–"
