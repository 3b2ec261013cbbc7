"""Describes forecasts, in words and as JSON."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from launcher.cli.output import table
from launcher.plan import Job
from validations.forecast import Forecast, Range, Total, total_of

UNKNOWN = "unknown"
_FIGURES = ("steps", "hours", "dollars")


def describe_forecast(jobs: Sequence[Job]) -> str:
    """Returns a row for each stage and for their total, and then the basis. Stages share a sentence."""
    rows, sentences = list[tuple[str, ...]](), defaultdict[str, list[str]](list)
    for job in jobs:
        forecast = job.forecast or Forecast()
        steps = _steps_text(forecast.steps_range, forecast.work and forecast.work.data)
        rows.append((job.name, steps, _time_cell(forecast), dollars_text(forecast.dollars)))
        for sentence in forecast.basis:
            sentences[sentence].append(job.name)
    lines = [
        f"{'every stage' if len(names) == len(jobs) > 1 else ', '.join(names)}: {sentence}"
        for sentence, names in sentences.items()
    ]
    if len(jobs) > 1:
        rows.append(("total", *_total_cells(total_of(jobs))))
    return "\n".join([table(("forecast", "steps", "time", "dollars"), rows), "", *lines])


def describe_total(jobs: Sequence[Job]) -> str:
    total = total_of(jobs)
    steps, time, dollars = _total_cells(total)
    lines = [table(("forecast", "steps", "time, added up", "dollars"), [("the sweep", steps, time, dollars)])]
    for what, names in (("time", total.without_hours), ("cost", total.without_dollars)):
        if 0 < len(names) < len(jobs):
            counts = (
                f"{name} ({count:,} runs)" if count > 1 else name for name, count in Counter(names).items()
            )
            lines.append(f"Unknown {what}: {', '.join(counts)}")
    return "\n".join(lines)


def as_json(forecast: Forecast) -> dict[str, Any]:
    ranges = {"steps": forecast.steps_range, "hours": forecast.hours, "dollars": forecast.dollars}
    return {
        "steps": forecast.steps,
        "hours": forecast.hours and forecast.hours.middle,
        "dollars": forecast.dollars and forecast.dollars.middle,
        "seconds_per_step": forecast.seconds_per_step and forecast.seconds_per_step.middle,
        **{f"{name}_range": one and [one.low, one.high] for name, one in ranges.items()},
        "allocations": forecast.allocations,
        "basis": " ".join(forecast.basis),
    }


def total_as_json(jobs: Sequence[Job]) -> dict[str, Any]:
    total = total_of(jobs)
    figures = as_json(Forecast(total.steps, total.hours, total.dollars, total.steps_range))
    return asdict(total) | {name: value for name, value in figures.items() if name.startswith(_FIGURES)}


def _steps_text(steps: Range | None, trains: object) -> str:
    if steps is None:
        return UNKNOWN if trains else "-"
    return f"{steps.middle:,.0f}" + (
        f" ({steps.low:,.0f} to {steps.high:,.0f})" if steps.low < steps.high else ""
    )


def time_text(hours: Range | None) -> str:
    if hours is None:
        return UNKNOWN
    unit, each = (
        ("hours", 1)
        if hours.middle >= 1
        else ("minutes", 60)
        if hours.middle >= 1 / 30
        else ("seconds", 3600)
    )
    low, middle, high = (_rounded(one * each) for one in hours.figures)
    return f"{middle} {unit} ({low} to {high})"


def dollars_text(dollars: Range | None) -> str:
    if dollars is None:
        return UNKNOWN
    low, middle, high = (f"{one:.2f}" if dollars.middle < 10 else _rounded(one) for one in dollars.figures)
    return f"${middle}" if low == high else f"${middle} ({low} to {high})"


def _time_cell(forecast: Forecast) -> str:
    if forecast.hours or not forecast.seconds_per_step:
        return time_text(forecast.hours)
    return f"{UNKNOWN}; a step takes {time_text(forecast.seconds_per_step * (1 / 3600))}"


def _total_cells(total: Total) -> list[str]:
    cells = (
        (_steps_text(total.steps_range, total.without_steps), total.without_steps),
        (time_text(total.hours), total.without_hours),
        (dollars_text(total.dollars), total.without_dollars),
    )
    return [f"{text} + {UNKNOWN}" if lacking and text != UNKNOWN else text for text, lacking in cells]


def _rounded(number: float) -> str:
    """Keeps two digits, or three from 100 up."""
    decimals = (2 if number >= 100 else 1) - math.floor(math.log10(number or 1))
    return f"{round(number, decimals):,.{max(0, decimals)}f}"
