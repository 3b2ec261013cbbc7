"""Draws a run's graph in plain characters, from the top down, and marks the stages that are reused."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from launcher.agent.graph import direct_edges
from launcher.cli.output import short_path, table


def reuse_note(folder: str) -> str:
    return f"reused from {short_path(Path(folder))}"


def draw_graph(edges: Mapping[str, Sequence[str]], reused: Collection[str]) -> str:
    """Returns a line for each stage. A stage keeps a lane open beneath it, down to the last that waits for it."""
    direct = direct_edges(edges)
    last_waiter = {earlier: stage for stage, own in direct.items() for earlier in own}
    lanes: list[str | None] = []
    rows = []
    for stage, own in direct.items():
        joined = [lanes.index(earlier) for earlier in own]
        closed = [lanes.index(earlier) for earlier in own if last_waiter[earlier] == stage]
        place = min(closed, default=[*lanes, None].index(None))
        lanes += [None] * (place + 1 - len(lanes))
        marks = {**dict.fromkeys(joined, "+"), **dict.fromkeys(closed, "'"), place: "o"}
        about = "reused" if stage in reused else f"waits for {', '.join(own)}" if own else ""
        rows.append((_line(lanes, marks), stage, about))
        for lane in closed:
            lanes[lane] = None
        lanes[place] = stage if stage in last_waiter else None
        rows.append((_line(lanes, {}), "", ""))
    return table(rows[0], rows[1:-1])


def _line(lanes: Sequence[str | None], marks: Mapping[int, str]) -> str:
    """Draws the lanes, with a stroke across them from the first mark to the last."""
    stroke = range(min(marks), max(marks)) if marks else range(0)
    line = ""
    for lane, holder in enumerate(lanes):
        gap = "-" if lane in stroke else " "
        line += marks.get(lane, "|" if holder else gap) + gap
    return line.rstrip()
