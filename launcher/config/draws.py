"""Draws a sweep's points at random, from intervals, ranges and choices."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from random import Random
from typing import cast

from hydra.core.override_parser.types import IntervalSweep, RangeSweep

from launcher.config.overrides import Override
from validations.errors import ConfigError, Fault

LOG = "log"

_DIGITS = 6
"""A drawn number has this many digits within its interval's width, so that it can be read and typed."""
_TRIES_A_POINT = 200


@dataclass(frozen=True)
class Space:
    """Holds the values that one argument can take."""

    override: Override
    size: float
    """It is infinite for an interval of real numbers."""
    text_at: Callable[[float], str]
    """Returns the value at a share of the way, from 0 up to but not including 1, as a user would type it."""

    def at(self, share: float) -> Override:
        return replace(self.override, text=self.text_at(share))

    @classmethod
    def of_choices(cls, choices: Sequence[Override]) -> "Space":
        texts = [choice.text for choice in choices]
        return cls(choices[0], len(set(texts)), lambda share: texts[int(share * len(texts))])

    @classmethod
    def of_range(cls, override: Override, sweep: RangeSweep) -> "Space":
        """The values are not listed, since seeds may come from a range of billions."""
        start, stop, step = (Decimal(str(number)) for number in (sweep.start, sweep.stop, sweep.step))
        is_sound = step and all(number.is_finite() for number in (start, stop, step))
        if (count := math.ceil((stop - start) / step) if is_sound else 0) < 1:
            raise ConfigError([Fault(override.key, "this sweep has no value", "Widen it", override.text)])
        kind = int if all(type(n) is int for n in (sweep.start, sweep.stop, sweep.step)) else float
        return cls(override, count, lambda share: repr(kind(start + int(share * count) * step)))

    @classmethod
    def of_interval(cls, override: Override, sweep: IntervalSweep) -> "Space":
        """As in Hydra, the start belongs to the interval and the end does not."""
        start, end, is_log = cast(float, sweep.start), cast(float, sweep.end), LOG in sweep.tags
        problem = None
        if unknown := sweep.tags - {LOG}:
            problem = f"has the unknown tag {min(unknown)}", "Use tag(log,interval(start,end)), or no tag"
        elif not (start < end and math.isfinite(end - start)):
            problem = "is an interval with no value, or with no end", "Give two numbers, the lower first"
        elif is_log and start <= 0:
            problem = "is log-scaled, so it must start above 0", "Raise its start, or leave out the tag"
        if problem:
            raise ConfigError([Fault(override.key, *problem, override.text)])
        is_whole = type(start) is int
        digits = _DIGITS + max(0, int(math.log10(max(abs(start), abs(end)) / (end - start))))

        def text_at(share: float) -> str:
            if is_log:
                value = math.exp(math.log(start) + share * (math.log(end) - math.log(start)))
            else:
                value = start + share * (end - start)
            value = math.floor(value) if is_whole else float(f"{value:.{digits}g}")
            # Rounding can carry a value past either end.
            return repr(min(max(value, start), end - 1 if is_whole else math.nextafter(end, start)))

        return cls(override, end - start if is_whole else math.inf, text_at)


def draw_points(spaces: Sequence[Space], count: int, seed: int) -> list[tuple[Override, ...]]:
    """Returns `count` different points. With a higher count, the same seed gives these and more."""
    most = math.prod(space.size for space in spaces)
    # Each key has its own stream, so that a further argument leaves the others' draws as they were.
    streams = [Random(f"{seed} {space.override.key}") for space in spaces]
    points: dict[tuple[Override, ...], None] = {}
    for _ in range(count * _TRIES_A_POINT if count <= most else 0):
        points[tuple(space.at(each.random()) for space, each in zip(spaces, streams, strict=True))] = None
        if len(points) == count:
            return list(points)
    problem = f"is more than the {len(points) or most:,} different points that can be drawn"
    cure = "Lower it, sweep a key over an interval, or set sweep.samples=null for every combination"
    raise ConfigError([Fault("sweep.samples", problem, cure, count)])
