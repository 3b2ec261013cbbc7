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
from launcher.config.draws import LOG, Space, draw_points
from launcher.config.overrides import Override, parse_grammar, plain
from validations.errors import ConfigError, Fault, UsageError
from validations.types import spell

MOST_POINTS = 10_000

_FUNCTION = re.compile(r"(range|choice|glob|sort|shuffle|tag)\(|((int|float)\()?interval\(")


@dataclass(frozen=True)
class Grid:
    chosen: Sequence[tuple[Override, ...]]
    """Each point has one override for each argument, in their order."""
    varies: Sequence[bool]
    """Says for each argument whether it stands for several values."""

    @classmethod
    def of(cls, arguments: Sequence[str], collection: Collection) -> "Grid":
        """Takes every combination. The last argument varies fastest, as in Hydra."""
        axes = [_axis(override, _parsed(override), collection) for override in map(Override.parse, arguments)]
        if math.prod(map(len, axes)) > MOST_POINTS:
            sizes = " x ".join(
                f"{len(axis) if len(axis) <= MOST_POINTS else f'over {MOST_POINTS:,}'} for {axis[0].key}"
                for axis in axes
                if len(axis) > 1
            )
            raise UsageError(
                f"a sweep may have {MOST_POINTS:,} points, and this one has {sizes}. "
                "Split it, or draw some with sweep.samples=N."
            )
        return cls(list(product(*axes)), [len(axis) > 1 for axis in axes])

    @classmethod
    def drawn(cls, spaces: Sequence[Space], count: int, seed: int) -> "Grid":
        if count > MOST_POINTS:
            raise ConfigError([Fault("sweep.samples", f"may be {MOST_POINTS:,} at most", "Lower it", count)])
        return cls(draw_points(spaces, count, seed), [space.size > 1 for space in spaces])

    def points(self) -> Iterable[tuple[Override, ...]]:
        return self.chosen

    def varying(self, point: Sequence[Override]) -> list[Override]:
        return [override for override, varies in zip(point, self.varies, strict=True) if varies]


def space_of(argument: str, collection: Collection) -> Space:
    """Returns the values that can be drawn for an argument."""
    override = Override.parse(argument)
    parsed = _parsed(override)
    if isinstance(parsed, IntervalSweep):
        return Space.of_interval(override, parsed)
    if LOG in getattr(parsed, "tags", ()):
        cure = "Use tag(log,interval(start,end)), or leave out the tag"
        raise ConfigError([Fault(override.key, "only an interval can be log-scaled", cure, override.text)])
    if isinstance(parsed, RangeSweep):
        return Space.of_range(override, parsed)
    if isinstance(parsed, ChoiceSweep):
        parsed.shuffle = False  # the seed alone decides
    return Space.of_choices(_axis(override, parsed, collection))


def _parsed(override: Override) -> Any:
    try:
        parsed = parse_grammar(override.text) if override.text and not override.deletes else None
    except ValueError as error:
        if _FUNCTION.match(override.text):
            raise ConfigError([Fault(override.key, f"is not a sweep: {error.__cause__}")]) from error
        # Hydra's grammar cannot hold this text. Its commas separate values, unless brackets or quotes may hide them.
        if re.search(r"(?<!\\),", override.text) and not re.search(r"['\"\[{(]", override.text):
            parts = re.split(r"(?<!\\),", override.text)
            return ChoiceSweep(list=[part.strip().replace("\\,", ",") for part in parts])
        return None
    if isinstance(parsed, RangeSweep) and not parsed.step:
        raise ConfigError([Fault(override.key, "a range's step cannot be 0", value=override.text)])
    return parsed


def _axis(override: Override, parsed: Any, collection: Collection) -> list[Override]:
    values: Iterable[Any]
    if isinstance(parsed, ChoiceSweep):
        values = parsed.list
    elif isinstance(parsed, RangeSweep):
        values = parsed.range()
    elif isinstance(parsed, Glob):
        values = parsed.filter(collection.choices(override.key))
    elif isinstance(parsed, IntervalSweep):
        cure = "Draw some with sweep.samples=N, list the values, or use range(start,stop,step)"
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
