"""Reads a metrics file of any length into curves of a bounded size."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

from launcher.runs.headline import BOOKKEEPING

MOST_FIGURES = 200

Point = tuple[float, float | None]
"""A point is a step and a value. None stands for NaN or infinity, and is drawn as a gap."""


@dataclass
class Curve:
    most_points: int
    points: list[Point] = field(default_factory=list)
    thinned: bool = False

    def add(self, step: float, value: float | None) -> None:
        # A restart goes back to its checkpoint, and what was logged after that is no longer the run's history.
        while self.points and self.points[-1][0] >= step:
            self.points.pop()
        self.points.append((step, value))
        if len(self.points) > 8 * self.most_points:
            self.thin()

    def thin(self) -> None:
        """Keeps both ends, and the lowest value, the highest and a gap of each span, so that no spike is lost."""
        if len(self.points) <= self.most_points:
            return
        first, *inner, last = self.points
        width = (last[0] - first[0]) / ((self.most_points - 2) // 3)
        self.points, self.thinned = [first], True
        for _, members in groupby(inner, lambda point: (point[0] - first[0]) // width):
            span = list(members)
            finite = [(value, step) for step, value in span if value is not None]
            kept: list[Point] = [point for point in span if point[1] is None][:1]
            kept += [(step, value) for value, step in {min(finite), max(finite)}] if finite else []
            self.points += sorted(kept, key=lambda point: point[0])
        self.points.append(last)


@dataclass(frozen=True)
class Curves:
    by_name: Mapping[str, Curve]
    unreadable_lines: int
    has_more_figures: bool


def _number(value: object) -> float | None:
    """Returns the value as a number, if it is one. A script may write its figures as text, such as `"0.250"`."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        return float(value)
    except OverflowError:
        return math.inf
    except ValueError:
        return None


def _drawable(number: float | None) -> float | None:
    return number if number is not None and abs(number) < 1e300 else None


def figures_in(line: Mapping[str, Any]) -> Iterator[tuple[str, float | None]]:
    """Yields the figures of a line of metrics. Words, flags and nested values are not figures."""
    for name, value in line.items():
        if name not in BOOKKEEPING and ((number := _number(value)) is not None or value is None):
            yield name, _drawable(number)


def read_curves(file: Path, most_points: int) -> Curves:
    curves: dict[str, Curve] = {}
    unreadable, has_more = 0, False
    for number, text in _lines(file):
        try:
            line = json.loads(text)
        except (ValueError, RecursionError):
            line = None
        if not isinstance(line, dict):
            # A last line without its end is still being written.
            unreadable += text.endswith("\n") and not text.isspace()
            continue
        step = _drawable(_number(line.get("step")))
        for name, value in figures_in(line):
            if name not in curves:
                if len(curves) == MOST_FIGURES:
                    has_more = True
                    continue
                curves[name] = Curve(most_points)
            curves[name].add(number if step is None else step, value)
    for curve in curves.values():
        curve.thin()
    return Curves(curves, unreadable, has_more)


def _lines(file: Path) -> Iterator[tuple[int, str]]:
    if file.is_file():
        with file.open(encoding="utf-8-sig", errors="replace") as lines:
            yield from enumerate(lines, 1)
