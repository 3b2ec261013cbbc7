"""Tells a figure that leaps and stays up from one that is noisy. It needs no torch."""

import math
from dataclasses import dataclass, field
from statistics import median

PATIENCE = 6
"""A leap that has lasted for this many steps has stayed up."""

_LEVEL_STEPS, _NOISE_STEPS, _FEWEST_STEPS = 10, 200, 10
_ONE_IN = 40
_LEAST_SHARE, _LEAST = 0.2, 0.1
"""However quiet the figure has been, a leap is this share of it, and this much."""
_OPENING_STEPS, _RUIN_FACTOR, _RUIN_MARGIN = 3, 2, 2


@dataclass
class Leaps:
    """Follows a figure of which less is better, one value a step.

    The noise is measured by a quantile of the rises, and not by a deviation. So a figure with two modes or a long
    tail, as small batches of mixed data give, counts as noisy, and one that falls steeply does not.
    """

    recent: list[float] = field(default_factory=list)
    rises: list[float] = field(default_factory=list)
    """Each is a value less the level before it."""
    high: list[float | None] = field(default_factory=list)
    """Holds the values of the leap that is going on, with None for one that is not finite."""
    opening: list[float] = field(default_factory=list)
    """Holds the first values of all."""

    @property
    def level(self) -> float:
        return median(self.recent) if self.recent else math.nan

    @property
    def is_ruined(self) -> bool:
        """Says whether a loss has come to lie far above its first values, however slowly."""
        start = max(self.opening, default=math.inf)
        return (
            self.level > _RUIN_FACTOR * abs(start) + _RUIN_MARGIN and min(self.recent) > start + _RUIN_MARGIN
        )

    def add(self, value: float, threshold: float | None, *, follows_a_skip: bool = False) -> None:
        """A leap begins `threshold` times the noise above the level, and lasts while values stay above half of that."""
        if not math.isfinite(value):
            self.high.append(None)
        elif threshold and value > self._bar(threshold, follows_a_skip):
            self.high.append(value)
        else:
            for passed in (*self.high, value):
                if passed is not None:
                    self._accept(passed)
            self.high.clear()

    def _bar(self, threshold: float, follows_a_skip: bool) -> float:
        # A skip begins a step before its leap, so what follows it comes a step sooner.
        if len(self.rises) < _FEWEST_STEPS - (follows_a_skip or bool(self.high)):
            return math.inf
        noise = sorted(self.rises)[-1 - len(self.rises) // _ONE_IN]
        margin = max(threshold * noise, _LEAST_SHARE * abs(self.level), _LEAST)
        return self.level + (margin / 2 if self.high else margin)

    def _accept(self, value: float) -> None:
        if self.recent:
            self.rises = [*self.rises, value - self.level][-_NOISE_STEPS:]
        self.recent = [*self.recent, value][-_LEVEL_STEPS:]
        self.opening = [*self.opening, value][:_OPENING_STEPS]
