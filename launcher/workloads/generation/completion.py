"""Defines what every way of generating returns."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class Completion:
    ids: list[int]
    """They include the stop token, if there was one."""
    stopped: bool
    """The model ended the answer itself."""
    log_probs: list[float]
    """If asked for, there is one for each token, at the temperature but before top-k and top-p."""

    @classmethod
    def up_to_end(cls, ids: list[int], log_probs: list[float], end_ids: Collection[int]) -> "Completion":
        end = next((place + 1 for place, token in enumerate(ids) if token in end_ids), None)
        return cls(ids[:end], end is not None, log_probs[:end])
