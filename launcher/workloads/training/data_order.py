"""Decides which example comes when. The order depends on the seed only, not on how many ranks share a step."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from launcher.workloads.tokens.examples import Example

Numbers: TypeAlias = NDArray[np.int64]

_TURNS = 4


class Examples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Example: ...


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

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, position: int) -> tuple[Example, int]:
        epoch, index = divmod(position, len(self.examples))
        example = self.examples[shuffled(index, len(self.examples), f"{self.seed}/{epoch}")]
        return example, _hash(f"{self.seed}/{position}")


class StreamLengths:
    """Gives the length of the example at a position of a `Stream`, without reading the example."""

    def __init__(self, lengths: Numbers, seed: int) -> None:
        self._count = len(lengths)
        self._epoch = lru_cache(2)(lambda epoch: lengths[permutation(self._count, f"{seed}/{epoch}")])

    def __call__(self, position: int) -> int:
        epoch, index = divmod(position, self._count)
        return int(self._epoch(epoch)[index])


@dataclass(frozen=True)
class Cursor:
    """Says how far training has come in the stream."""

    done: int = 0
    """This many examples have been trained on."""
    waiting: tuple[int, ...] = ()
    """These positions were read ahead to fill rows, and not yet taken. The stream goes on after them."""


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

    def __len__(self) -> int:
        return self.batches

    def __iter__(self) -> Iterator[list[int]]:
        for number in range(self.batches):
            first = (number * self.ranks + self.rank) * self.batch_size
            yield [
                self.waiting[ahead] if ahead < len(self.waiting) else self.start + ahead
                for ahead in range(first, first + self.batch_size)
            ]
