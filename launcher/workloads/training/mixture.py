"""Mixes data sets by their weights. One epoch holds every example, so the sets that are short of theirs repeat."""

import bisect
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from launcher.settings.training import ModelSettings
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.training.data_order import Numbers, origin_of, permutation, shuffled


def drawn_in_an_epoch(settings: ModelSettings, sizes: Mapping[str, int]) -> dict[str, int]:
    """Returns how many examples of each data set an epoch holds. `sizes` says how many each has."""
    parts = settings.data.mixture
    if empty := [name for name in parts if not sizes.get(name)]:
        raise WorkloadError(
            f"model.data.mixture.{empty[0]} gives no training example. Check it, or remove it."
        )
    weights = {name: part.weight for name, part in parts.items() if part.weight}
    if not weights:
        return dict(sizes)
    scale = max(sizes[name] / weight for name, weight in weights.items())
    return {name: max(size, round(scale * weights[name])) for name, size in sizes.items()}


class Mixture:
    """Presents examples that lie set after set, in the order of `sizes`, with their repeats."""

    def __init__(self, examples: Any, settings: ModelSettings, sizes: Mapping[str, int]) -> None:
        self._examples, self._seed, self._sizes = examples, settings.seed, list(sizes.values())
        self._starts = list(itertools.accumulate(self._sizes, initial=0))
        self._places = list(itertools.accumulate(drawn_in_an_epoch(settings, sizes).values(), initial=0))

    def __len__(self) -> int:
        return self._places[-1]

    def __getitem__(self, index: int) -> Any:
        return self._examples[self._own_index(index)]

    def origin(self, index: int) -> dict[str, Any]:
        return origin_of(self._examples, self._own_index(index))._asdict()

    def _own_index(self, index: int) -> int:
        if index >= len(self):
            raise IndexError(index)
        part = bisect.bisect_right(self._places, index) - 1
        size = self._sizes[part]
        # The seed, and not the order of the file, picks the examples that come once more than the others.
        own = shuffled((index - self._places[part]) % size, size, self._key(part))
        return self._starts[part] + own

    def lengths(self) -> Numbers:
        own, parts = self._examples.lengths(), []
        for part, size in enumerate(self._sizes):
            order = self._starts[part] + permutation(size, self._key(part))
            parts.append(np.resize(own[order], self._places[part + 1] - self._places[part]))
        return np.concatenate(parts)

    def _key(self, part: int) -> str:
        return f"{self._seed}/mixture/{part}"


def mixed(examples: Any, settings: ModelSettings, sizes: Mapping[str, int]) -> Any:
    return Mixture(examples, settings, sizes) if settings.data.mixture else examples
