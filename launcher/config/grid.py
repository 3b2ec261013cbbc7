"""Expands Hydra's sweep grammar into points, each a list of plain overrides."""

import math
import random
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product
from typing import Any

from hydra.core.override_parser.types import ChoiceSweep, Glob, IntervalSweep, QuotedString, RangeSweep

from launcher.config.compose import Collection
from launcher.config.overrides import Override, parse_grammar, plain
from validations.errors import ConfigError, Fault, UsageError
from validations.types import spell

MOST_POINTS = 10_000


@dataclass(frozen=True)
class Grid:
    axes: Sequence[Sequence[Override]]
    """Holds, for each argument in order, the overrides that it stands for."""

    @classmethod
    def of(cls, arguments: Sequence[str], collection: Collection) -> "Grid":
        axes = [_axis(Override.parse(argument), collection) for argument in arguments]
        if math.prod(map(len, axes)) > MOST_POINTS:
            sizes = " x ".join(
                f"{len(axis) if len(axis) <= MOST_POINTS else f'over {MOST_POINTS:,}'} for {axis[0].key}"
                for axis in axes
                if len(axis) > 1
            )
            raise UsageError(f"a sweep may have {MOST_POINTS:,} points, and this one has {sizes}. Split it.")
        return cls(axes)

    def points(self) -> Iterable[tuple[Override, ...]]:
        """Returns every combination. The last argument varies fastest, as in Hydra."""
        return product(*self.axes)

    def varying(self, point: Sequence[Override]) -> list[Override]:
        return [override for override, axis in zip(point, self.axes, strict=True) if len(axis) > 1]


def _axis(override: Override, collection: Collection) -> list[Override]:
    try:
        parsed = parse_grammar(override.text) if override.text and not override.deletes else None
    except ValueError as error:
        if override.text.startswith(("range(", "choice(", "glob(", "sort(", "shuffle(")):
            raise ConfigError([Fault(override.key, f"is not a sweep: {error.__cause__}")]) from error
        return [override]  # text that Hydra's grammar cannot hold is one value
    values: Iterable[Any]
    if isinstance(parsed, ChoiceSweep):
        values = parsed.list
    elif isinstance(parsed, RangeSweep):
        if not parsed.step:
            raise ConfigError([Fault(override.key, "a range's step cannot be 0", value=override.text)])
        values = parsed.range()
    elif isinstance(parsed, Glob):
        values = parsed.filter(collection.choices(override.key))
    elif isinstance(parsed, IntervalSweep):
        cure = "List the values, or use range(start,stop,step)"
        raise ConfigError([Fault(override.key, "an interval has no points to launch", cure, override.text)])
    else:
        return [override]
    axis = [replace(override, text=_as_typed(value)) for value in islice(values, MOST_POINTS + 1)]
    if not axis:
        raise ConfigError([Fault(override.key, "this sweep has no value", "Widen it", override.text)])
    if getattr(parsed, "shuffle", False):
        random.shuffle(axis)
    return axis


def _as_typed(value: Any, nested: bool = False) -> str:
    if isinstance(value, list):
        return f"[{','.join(_as_typed(item, True) for item in value)}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{plain(key)}:{_as_typed(item, True)}' for key, item in value.items())}}}"
    if isinstance(value, QuotedString):
        return str(plain(value.with_quotes()))
    if type(value) is str:
        text: str = plain(value)
        # The parser has taken the backslashes off these.
        special = r"\$\{.*\}|([\\,:=\[\]{}()])"
        return re.sub(special, lambda m: "\\" + m[1] if m[1] else m[0], text) if nested else text
    return "null" if value is None else spell(value)
