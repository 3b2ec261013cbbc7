"""Decides which example comes when. The order depends on the seed only, not on how many ranks share a step."""

import bisect
import hashlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:  # The driver of detached PPO imports no torch.
    from launcher.workloads.tokens.examples import Example

Numbers: TypeAlias = NDArray[np.int64]

_TURNS = 4


class Examples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> "Example": ...


class Origin(NamedTuple):
    """Locates an example's record. An example that has none has no file, and its own number."""

    file: str
    number: int
    line: int = 0


def origin_of(examples: Any, index: int) -> Origin:
    """Asks examples that have an `origin` method, and else looks for that column in the example."""
    found = examples.origin(index) if hasattr(examples, "origin") else examples[index].get("origin")
    return Origin(**found) if found else Origin("", index + 1)


def shuffled(index: int, count: int, key: str) -> int:
    """Returns where a random permutation of `range(count)` sends `index`, without storing it: a Feistel network."""
    half = _half_the_bits(count)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(_TURNS):
            left, right = right, left ^ (_hash(f"{key}/{turn}/{right}") & mask)
        index = left << half | right
        if index < count:
            return index


def permutation(count: int, key: str) -> Numbers:
    """Returns `shuffled` of every index, in a small part of the time that asking for each would take."""
    half = _half_the_bits(count)
    mask = (1 << half) - 1
    tables = [
        np.array([_hash(f"{key}/{turn}/{right}") & mask for right in range(mask + 1)])
        for turn in range(_TURNS)
    ]
    found = np.arange(count, dtype=np.int64)
    outside = found.copy()
    while len(outside):
        left, right = found[outside] >> half, found[outside] & mask
        for table in tables:
            left, right = right, left ^ table[right]
        found[outside] = left << half | right
        outside = outside[found[outside] >= count]
    return found


def _half_the_bits(count: int) -> int:
    return max(1, ((count - 1).bit_length() + 1) // 2)


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


@dataclass(frozen=True)
class Stream:
    """Repeats the examples, each epoch in a new order. A position gives an example, and a seed for its masks."""

    examples: Examples
    seed: int
    shuffles: bool = True
    """Without it, every epoch has the examples in their own order."""

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, position: int) -> tuple["Example", int]:
        return self.examples[self._index(position)], _hash(f"{self.seed}/{position}")

    def origins(self, positions: Iterable[int]) -> list[Origin]:
        return [origin_of(self.examples, self._index(position)) for position in positions]

    def _index(self, position: int) -> int:
        epoch, index = divmod(position, len(self.examples))
        return shuffled(index, len(self.examples), f"{self.seed}/{epoch}") if self.shuffles else index


class StreamLengths:
    """Gives the length of the example at a position of a `Stream`, without reading the example."""

    def __init__(self, lengths: Numbers, seed: int) -> None:
        self._count = len(lengths)
        self._epoch = lru_cache(2)(lambda epoch: lengths[permutation(self._count, f"{seed}/{epoch}")])

    def __call__(self, position: int) -> int:
        epoch, index = divmod(position, self._count)
        return int(self._epoch(epoch)[index])


def spans_of(numbers: Iterable[int]) -> list[tuple[int, int]]:
    """Returns the start and the end of each range that these numbers fill."""
    spans: list[tuple[int, int]] = []
    for number in sorted(set(numbers)):
        start = spans.pop()[0] if spans and spans[-1][1] == number else number
        spans.append((start, number + 1))
    return spans


@dataclass(frozen=True)
class Skips:
    """Holds the positions in the stream that training leaves out, as ranges in order that do not overlap."""

    spans: tuple[tuple[int, int], ...] = ()

    def __contains__(self, position: int) -> bool:
        place = bisect.bisect(self.spans, (position, math.inf))
        return place > 0 and position < self.spans[place - 1][1]

    def between(self, start: int, end: float) -> float:
        """Returns how many positions from `start` up to `end` are left out."""
        return sum(max(0, min(b, end) - max(a, start)) for a, b in self.spans)

    def nth(self, start: int, ahead: int) -> int:
        """Returns the position that comes `ahead` places after the first one that is taken from `start` on."""
        position = start + ahead
        for a, b in self.spans:
            if a <= position and b > start:
                position += b - max(a, start)
        return position


NO_SKIPS = Skips()


@dataclass(frozen=True)
class Cursor:
    """Says how far training has come in the stream."""

    done: int = 0
    """This many examples have been trained on or skipped."""
    waiting: tuple[int, ...] = ()
    """These positions were read ahead to fill rows, and not yet taken. The stream goes on after them."""

    @property
    def unread(self) -> int:
        return self.done + len(self.waiting)

    def without(self, skips: Skips) -> "Cursor":
        waiting = tuple(position for position in self.waiting if position not in skips)
        return Cursor(self.unread - len(waiting), waiting)

    def after(self, count: int, skips: Skips) -> "Cursor":
        """Returns where training stands once it has taken this many more examples in turn."""
        if count <= len(self.waiting):
            return Cursor(self.done + count, self.waiting[count:])
        return Cursor(skips.nth(self.unread, count - len(self.waiting) - 1) + 1)

    def until(self, later: "Cursor", skips: Skips) -> list[int]:
        """Returns the positions that were taken between the two."""
        read = {*self.waiting, *range(self.unread, later.unread)}
        return [position for position in sorted(read - set(later.waiting)) if position not in skips]


@dataclass(frozen=True)
class RankBatches:
    """Yields one rank's batches, as positions in the stream from `start` on."""

    start: int
    batch_size: int
    rank: int
    ranks: int
    batches: int
    waiting: tuple[int, ...] = ()
    """These positions come first, as in a `Cursor`."""
    skips: Skips = NO_SKIPS

    def __len__(self) -> int:
        return self.batches

    def __iter__(self) -> Iterator[list[int]]:
        waiting, unread = len(self.waiting), self.start + len(self.waiting)
        for number in range(self.batches):
            first = (number * self.ranks + self.rank) * self.batch_size
            yield [
                self.waiting[ahead] if ahead < waiting else self.skips.nth(unread, ahead - waiting)
                for ahead in range(first, first + self.batch_size)
            ]
