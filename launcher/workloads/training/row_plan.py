"""Decides which examples share a row and a step. It needs their lengths only, and knows nothing of the ranks."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from launcher.workloads.training.data_order import NO_SKIPS, Cursor, Skips
from validations.rows import Rows

Row = list[int]
"""Holds the positions in the stream of a row's examples."""

_POOL = 128
"""A row chooses among this many examples, so none waits for more rows than that."""


@dataclass(frozen=True)
class Step:
    rows: list[Row]
    """The rows with the most attention to compute come first, and any empty ones last."""
    after: Cursor

    def passes(self, shape: Rows, rank: int) -> list[list[Row]]:
        """Returns one rank's rows for each pass. Ranks wait for each other in a pass, so it holds similar rows."""
        own = []
        for turn in range(shape.each_rank):
            index = turn * shape.ranks + (shape.ranks - 1 - rank if turn % 2 else rank)
            own.append(self.rows[index] if index < len(self.rows) else [])
        return [own[first : first + shape.each_pass] for first in range(0, len(own), shape.each_pass)]


@dataclass(frozen=True)
class RowPlan:
    """Opens each row with the oldest example that waits, and fills it up with the longest ones that fit."""

    length_at: Callable[[int], int]
    width: int
    count: int
    most_in_a_row: int
    end: int | None = None
    """No example is taken from this position on."""
    skips: Skips = NO_SKIPS

    def steps(self, cursor: Cursor) -> Iterator[Step]:
        while cursor.waiting or self.end is None or self.skips.nth(cursor.done, 0) < self.end:
            step = self._step(cursor)
            yield step
            cursor = step.after

    def _step(self, cursor: Cursor) -> Step:
        pool = _Pool(self, cursor)
        rows = sorted((self._row(pool) for _ in range(self.count)), key=_attention, reverse=True)
        after = Cursor(pool.unread - len(pool.lengths), tuple(pool.lengths))
        return Step([[position for position, _ in row] for row in rows], after)

    def _row(self, pool: "_Pool") -> list[tuple[int, int]]:
        row, room = [], self.width
        position = next(iter(pool.lengths), None)
        while position is not None:
            row.append((position, pool.take(position)))
            room -= row[-1][1]
            position = pool.longest_within(room) if len(row) < self.most_in_a_row else None
        return row


class _Pool:
    """Holds the next examples of the stream that no row has taken yet."""

    def __init__(self, plan: RowPlan, cursor: Cursor) -> None:
        self.lengths: dict[int, int] = {}
        """Maps positions to lengths, the oldest first."""
        self._by_length: list[tuple[int, int]] = []
        self._length_at, self.unread = plan.length_at, cursor.unread
        fresh: Iterable[int] = (
            itertools.count(self.unread) if plan.end is None else range(self.unread, plan.end)
        )
        if plan.skips.spans:
            fresh = itertools.filterfalse(plan.skips.__contains__, fresh)
        self._positions = itertools.chain(cursor.waiting, fresh)
        self._draw(max(_POOL, len(cursor.waiting)))

    def longest_within(self, room: int) -> int | None:
        place = bisect.bisect_left(self._by_length, (room + 1, -math.inf))
        return -self._by_length[place - 1][1] if place else None

    def take(self, position: int) -> int:
        """Replaces this example with the stream's next, and returns its length."""
        length = self.lengths.pop(position)
        self._by_length.remove((length, -position))
        self._draw(1)
        return length

    def _draw(self, count: int) -> None:
        for position in itertools.islice(self._positions, count):
            self.unread = max(self.unread, position + 1)
            self.lengths[position] = self._length_at(position)
            bisect.insort(self._by_length, (self.lengths[position], -position))


def _attention(row: list[tuple[int, int]]) -> int:
    return sum(length * length for _, length in row)


def most_in_a_row(width: int, shortest: int, mean: float) -> int:
    """Returns a limit that hardly any row reaches. With it, the list of a row's examples has a fixed size."""
    return min(width // shortest, 4 * math.ceil(width / mean) + 8)
