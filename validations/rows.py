"""Works out the rows of a step that is counted in tokens, and how ranks and passes share them."""

import math
from dataclasses import dataclass

from validations.parallelism import counted, divisors


@dataclass(frozen=True)
class Rows:
    width: int
    count: int
    """A step has this many rows, whatever the number of ranks."""
    ranks: int
    """Counts the ranks that see different data."""
    most_in_a_pass: int
    """A pass has at most this many tokens, unless a single row is wider."""

    @classmethod
    def of(cls, tokens: int, width: int, ranks: int, most_in_a_pass: int) -> "Rows":
        return cls(width, max(1, tokens // width), ranks, most_in_a_pass)

    def __str__(self) -> str:
        share = f"each rank computes {self.each_rank} in {counted(self.passes, 'pass')}"
        return f"{counted(self.count, 'row')} of {self.width:,} tokens, of which {share}"

    @property
    def tokens(self) -> int:
        return self.count * self.width

    @property
    def each_rank(self) -> int:
        """Returns the rows that a rank computes. Where the ranks do not divide the count, some are empty."""
        return math.ceil(self.count / self.ranks)

    @property
    def most_rows_in_a_pass(self) -> int:
        return max(1, self.most_in_a_pass // self.width)

    @property
    def each_pass(self) -> int:
        return max(size for size in divisors(self.each_rank) if size <= self.most_rows_in_a_pass)

    @property
    def passes(self) -> int:
        return self.each_rank // self.each_pass

    @property
    def even_tokens(self) -> int:
        """Returns the fewest tokens, from the present number up, that leave no rank an empty row."""
        return self.each_rank * self.ranks * self.width
