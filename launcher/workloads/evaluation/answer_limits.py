"""Decides where a generated answer ends. The limits follow the references, so that a right answer is never cut."""

import re
from collections.abc import Iterable, Sequence

from launcher.agent.records import warn

_LEAST_TOKENS = 64


def token_limit(lengths: Sequence[int], asked: int | None, key: str) -> int:
    """Returns the most tokens that an answer may have, given the `lengths` of the references.

    An answer gets room to go on, since one that is cut could seem to match.
    """
    longest = max(lengths, default=0)
    if asked is None:
        return max(_LEAST_TOKENS, longest + longest // 2)
    if beyond := sum(length > asked for length in lengths):
        warn(
            f"{key}={asked} is too few for {beyond} of {len(lengths)} references, which therefore cannot match. "
            f"The longest has {longest} tokens. Without the key, the limit follows the references."
        )
    return asked


def stop_sequence(references: Iterable[str]) -> str:
    """Returns the shortest run of line ends that is within no reference."""
    runs = (len(run) for reference in references for run in re.findall("\n+", reference.rstrip()))
    return "\n" * (max(runs, default=0) + 1)
