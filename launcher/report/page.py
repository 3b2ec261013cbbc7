"""Renders the page. Every value is escaped by Jinja2, and Plotly's script is written into it."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

import jinja2
from markupsafe import Markup

from launcher.bundle import TEMPLATES
from launcher.report.charts import stage_charts
from launcher.report.stage_view import stage_views
from launcher.runs.run import Run
from launcher.runs.status import RunStatus
from validations.types import format_duration

_POINTS_OF_A_CURVE = 3000


def run_page(run: Run, status: RunStatus, notes: Sequence[str]) -> str:
    stages = stage_views(run, status, _POINTS_OF_A_CURVE)
    spans = [span for stage in stages if (span := stage.span)]
    return _render(
        "report/run.html.j2",
        run,
        notes,
        name=run.record.name,
        folder=run.folder,
        state=status.state,
        stages=stages,
        span=spans and (min(start for start, _ in spans), max(end for _, end in spans)),
        charts={stage.name: stage_charts(stage) for stage in stages},
    )


def _render(template: str, run: Run, notes: Sequence[str], **values: object) -> str:
    """`run` gives the command line and the config, which were saved without secrets."""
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
        notes=notes,
        command=_text(run.folder / "launcher_cmd.log"),
        config=_text(run.folder / "config.yaml"),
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
