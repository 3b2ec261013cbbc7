"""Decides which example comes when. The order depends on the seed only, not on how many ranks share a step."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from launcher.workloads.tokens.examples import Example


class Examples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Example: ...


def shuffled(index: int, count: int, key: str) -> int:
    """Returns where a random permutation of `range(count)` sends `index`, without storing it: a Feistel network."""
    half = max(1, ((count - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(4):
            left, right = right, left ^ (_hash(f"{key}/{turn}/{right}") & mask)
        index = left << half | right
        if index < count:
            return index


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


@dataclass(frozen=True)
class RankBatches:
    """Yields one rank's batches, as positions in the stream from `start` on."""

    start: int
    batch_size: int
    rank: int
    ranks: int
    batches: int

    def __len__(self) -> int:
        return self.batches

    def __iter__(self) -> Iterator[list[int]]:
        for number in range(self.batches):
            first = self.start + (number * self.ranks + self.rank) * self.batch_size
            yield list(range(first, first + self.batch_size))
