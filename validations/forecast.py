"""Defines a stage's forecast of steps, hours and dollars, and adds forecasts up."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Range:
    low: float
    middle: float
    high: float

    @classmethod
    def around(cls, middle: float, factor: float = 1.0) -> "Range":
        return cls(middle / factor, middle, middle * factor)

    @property
    def figures(self) -> tuple[float, float, float]:
        return self.low, self.middle, self.high

    def __add__(self, other: "Range") -> "Range":
        return Range(self.low + other.low, self.middle + other.middle, self.high + other.high)

    def __mul__(self, other: "Range | float") -> "Range":
        """Two ranges must be positive. Their errors are taken to be independent, and so add up as squares."""
        if not isinstance(other, Range):
            return Range(self.low * other, self.middle * other, self.high * other)
        down = math.hypot(math.log(self.middle / self.low), math.log(other.middle / other.low))
        up = math.hypot(math.log(self.high / self.middle), math.log(other.high / other.middle))
        middle = self.middle * other.middle
        return Range(middle / math.exp(down), middle, middle * math.exp(up))

    def at_least(self, other: "Range") -> "Range":
        return Range(max(self.low, other.low), max(self.middle, other.middle), max(self.high, other.high))


@dataclass(frozen=True)
class Work:
    """Describes what a stage does, so that later launches can learn from the time that it took."""

    like: str
    """Only stages that have the same digest here are compared."""
    data: str = ""
    """This digest covers the training data, and what turns it into examples."""
    parameters: int = 1
    ranks: int = 1
    cost: float = 1.0
    """This is proportional to the time of a step, among like stages."""
    batch: int = 1
    """A step has this many examples, or tokens."""
    guessed_tokens: float | None = None
    """If the data could not be read, `cost` takes a step to have this many tokens."""
    validation: float = 0.0
    """One validation takes as long as this many steps."""
    interval: int | None = None
    """Validations come this many steps apart, besides the first and the last."""

    @property
    def with_validations(self) -> float:
        """Returns the factor by which the validations along the way lengthen a step."""
        return 1 + self.validation / self.interval if self.interval else 1.0


@dataclass(frozen=True)
class Forecast:
    """Covers a whole stage, from its first step. None stands for what is unknown."""

    steps: int | None = None
    hours: Range | None = None
    """This is the time for which the nodes are held, however many they are."""
    dollars: Range | None = None
    steps_range: Range | None = None
    seconds_per_step: Range | None = None
    allocations: int | None = None
    """The time limit divides the middle estimate into this many jobs."""
    basis: tuple[str, ...] = ()
    """These sentences say where the figures come from, or why they are unknown."""
    work: Work | None = None


class HasForecast(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def forecast(self) -> Forecast | None: ...


@dataclass(frozen=True)
class Total:
    """Sums what is known. A figure is None if no stage has it, and incomplete if its `without_` names a stage."""

    steps: int | None
    hours: Range | None
    dollars: Range | None
    steps_range: Range | None
    without_steps: tuple[str, ...]
    without_hours: tuple[str, ...]
    without_dollars: tuple[str, ...]


def total_of(stages: Iterable[HasForecast]) -> Total:
    """Adds up jobs or the stages of records, of one run or of many. Stages that run side by side all count."""
    named = [(stage.name, stage.forecast or Forecast()) for stage in stages]
    steps = [one.steps for _, one in named if one.steps]
    return Total(
        sum(steps) if steps else None,
        _sum([one.hours for _, one in named if one.hours]),
        _sum([one.dollars for _, one in named if one.dollars]),
        _sum([one.steps_range for _, one in named if one.steps_range]),
        tuple(name for name, one in named if one.work and one.work.data and not one.steps),
        tuple(name for name, one in named if not one.hours),
        tuple(name for name, one in named if not one.dollars),
    )


def _sum(ranges: list[Range]) -> Range | None:
    return sum(ranges[1:], ranges[0]) if ranges else None
