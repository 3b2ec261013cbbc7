"""Lays a run's graph out from left to right, so that stages which can run together stand in one column."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import ClassVar

from launcher.agent.graph import direct_edges

_LETTER, _PADDING, _GAP, _ROW = 8, 28, 44, 60
_SHORTEST_LABEL = len("succeeded")


@dataclass(frozen=True)
class Box:
    """Says where a stage is drawn, in pixels."""

    x: int
    y: int
    width: int
    arrows: Mapping[str, str]
    """This maps each stage that it waits for directly to the SVG path of the arrow from there."""
    height: ClassVar[int] = 46


def lay_out(edges: Mapping[str, Sequence[str]]) -> dict[str, Box]:
    """Returns each stage's box. A stage holds its row up to the last that waits for it, so no arrow crosses a box."""
    direct, column = direct_edges(edges), dict[str, int]()
    for stage, own in direct.items():
        column[stage] = max((column[earlier] + 1 for earlier in own), default=0)
    width = _PADDING + _LETTER * max(_SHORTEST_LABEL, *map(len, direct))
    boxes, taken = dict[str, Box](), set[tuple[int, int]]()
    for stage, own in direct.items():
        end = max((column[later] for later in direct if stage in direct[later]), default=column[stage] + 1)
        held = range(column[stage], end)
        row = next(row for row in count() if all((each, row) not in taken for each in held))
        taken.update((each, row) for each in held)
        x, y = column[stage] * (width + _GAP), row * _ROW
        boxes[stage] = Box(x, y, width, {earlier: _arrow(boxes[earlier], x, y) for earlier in own})
    return boxes


def _arrow(start: Box, x: int, y: int) -> str:
    """Returns a path that keeps to the row of `start`, and bends in the gap before the box at this place."""
    first, last, bend = start.y + Box.height // 2, y + Box.height // 2, x - _GAP // 2
    line = f"M{start.x + start.width},{first} H{x - _GAP} C{bend},{first} {bend},{last} {x - 7},{last} H{x}"
    return f"{line} m-6,-4 l6,4 l-6,4"
