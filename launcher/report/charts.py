"""Groups curves into charts, as the data that templates/report/page.js hands to Plotly."""

from collections.abc import Sequence
from typing import Any

from launcher.report.curves import Curve
from launcher.report.stage_view import StageView

Chart = dict[str, Any]

HEADLINE = ("reward", "eval_loss", "loss")
"""These come first."""

_MOST_SWEEP_CHARTS = 12


def headline_first(name: str) -> int:
    return HEADLINE.index(name) if name in HEADLINE else len(HEADLINE)


def _line(curve: Curve) -> dict[str, Any]:
    return {
        "x": [int(step) if step % 1 == 0 else step for step, _ in curve.points],
        "y": [value and float(f"{value:.6g}") for _, value in curve.points],
    }


def stage_charts(stage: StageView) -> list[Chart]:
    """A figure shares its chart with its twin from validation: `loss` with `eval_loss`."""
    drawn = stage.drawn
    groups: dict[str, list[str]] = {}
    for name in drawn:
        twin = name.removeprefix("eval_")
        groups.setdefault(twin if twin in drawn else name, []).append(name)
    restarts = [attempt.get("checkpoint") or 0 for attempt in stage.status.history[:-1]]
    return [
        {
            "title": title,
            "large": title in HEADLINE,
            "restarts": restarts,
            "lines": [
                {"name": name, **_line(stage.curves.by_name[name])} for name in sorted(groups[title], key=len)
            ],
        }
        for title in sorted(groups, key=headline_first)
    ]


def sweep_charts(points: Sequence[Sequence[StageView]]) -> list[Chart]:
    """A chart for each figure of each stage, with a line for each point that has it."""
    lines: dict[tuple[str, str], list[tuple[int, Curve]]] = {}
    for index, stages in enumerate(points):
        for stage in stages:
            for name in stage.drawn:
                lines.setdefault((stage.name, name), []).append((index, stage.curves.by_name[name]))
    ranked = sorted(lines, key=lambda key: headline_first(key[1]))
    return [
        {
            "title": f"{stage}: {name}",
            "large": place < 2 or name in HEADLINE,
            "lines": [{"point": index, **_line(curve)} for index, curve in lines[stage, name]],
        }
        for place, (stage, name) in enumerate(ranked[:_MOST_SWEEP_CHARTS])
    ]
