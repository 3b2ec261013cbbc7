"""Groups curves into charts, as the data that templates/report/page.js hands to Plotly."""

from collections.abc import Sequence
from typing import Any

from launcher.report.curves import Curve
from launcher.report.stage_view import StageView
from launcher.runs.headline import HEADLINE, rank

Chart = dict[str, Any]

_MOST_SWEEP_CHARTS = 12


def _line(curve: Curve) -> dict[str, Any]:
    return {
        "x": [int(step) if step % 1 == 0 else step for step, _ in curve.points],
        "y": [value and float(f"{value:.6g}") for _, value in curve.points],
    }


def stage_charts(stage: StageView) -> list[Chart]:
    """Returns a chart for each figure, which it shares with its held-out form: `loss` with `eval_loss`."""
    drawn = stage.drawn
    groups: dict[str, list[str]] = {}
    for name in drawn:
        base = name.removeprefix("eval_")
        groups.setdefault(base if base in drawn else name, []).append(name)
    ranks = {title: min(rank(name, drawn) for name in names) for title, names in groups.items()}
    restarts = [attempt.get("checkpoint") or 0 for attempt in stage.status.history[:-1]]
    events = [
        {
            "step": event["step"],
            "kind": str(event["kind"]).replace("_", " "),
            "message": str(event["message"]),
        }
        for event in stage.status.events
        if isinstance(event["step"], int)
    ]
    return [
        {
            "title": title,
            "large": ranks[title] < len(HEADLINE),
            "restarts": restarts,
            "events": events if ranks[title] < len(HEADLINE) else [],
            "lines": [
                {"name": name, **_line(stage.curves.by_name[name])} for name in sorted(groups[title], key=len)
            ],
        }
        for title in sorted(groups, key=ranks.__getitem__)
    ]


def sweep_charts(points: Sequence[Sequence[StageView]]) -> list[Chart]:
    """Returns a chart for each figure of each stage, with a line for each point that has it."""
    lines: dict[tuple[str, str], list[tuple[int, Curve]]] = {}
    ranks: dict[tuple[str, str], int] = {}
    for index, stages in enumerate(points):
        for stage in stages:
            for name in stage.drawn:
                lines.setdefault((stage.name, name), []).append((index, stage.curves.by_name[name]))
                ranks[stage.name, name] = rank(name, stage.curves.by_name)
    ranked = sorted(lines, key=ranks.__getitem__)
    return [
        {
            "title": f"{stage}: {name}",
            "large": place < 2 or ranks[stage, name] < len(HEADLINE),
            "lines": [{"point": index, **_line(curve)} for index, curve in lines[stage, name]],
        }
        for place, (stage, name) in enumerate(ranked[:_MOST_SWEEP_CHARTS])
    ]
