"""Defines the arithmetic of `${...}`, and resolves a config so that every bad interpolation is reported."""

import math
import operator
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from fractions import Fraction
from functools import cache, reduce
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import (
    GrammarParseError,
    InterpolationKeyError,
    OmegaConfBaseException,
    UnsupportedInterpolationType,
)

from launcher.config.scalars import from_omegaconf, read_scalar, to_omegaconf
from launcher.settings.dotted import copy_tree, map_leaves
from validations.errors import Fault
from validations.secret_forms import is_secret_name
from validations.types import unspell

INTERPOLATION_HELP = (
    r"${NAME} names a config key, not a shell variable. Write ${oc.env:NAME} for a variable's value at launch, "
    r"or \${NAME} to pass the text on as it is"
)

_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.\[\]-]+)\s*[,}]")
_MOST_LOOK_UPS = 5_000

KeyPath = tuple[str | int, ...]


def _exact(value: object) -> Fraction:
    number = unspell(read_scalar(value.strip()) if isinstance(value, str) else value)
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise ValueError(f"{value!r} is not a number")
    return Fraction(repr(number)) if isinstance(number, float) else Fraction(number)


def _folding(operation: Callable[[Fraction, Fraction], Fraction]) -> Callable[..., int | float]:
    def resolver(*values: object) -> int | float:
        if len(values) < 2:
            raise ValueError("takes two or more numbers")
        result = reduce(operation, map(_exact, values))
        return int(result) if result.denominator == 1 else float(result)

    return resolver


def _dividing(rounding: Callable[[Fraction], int]) -> Callable[..., int]:
    def resolver(dividend: object, divisor: object) -> int:
        if _exact(divisor) == 0:
            raise ValueError("cannot divide by zero; the divisor must be greater or less than 0")
        return rounding(_exact(dividend) / _exact(divisor))

    return resolver


@cache
def register_resolvers() -> None:
    resolvers: dict[str, Callable[..., object]] = {
        "add": _folding(operator.add),
        "subtract": _folding(operator.sub),
        "multiply": _folding(operator.mul),
        "divide_ceil": _dividing(math.ceil),
        "divide_floor": _dividing(math.floor),
        "spelled": read_scalar,
    }
    for name, resolver in resolvers.items():
        OmegaConf.register_new_resolver(name, resolver, replace=True)


def interpolations(tree: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, str]]:
    if isinstance(tree, dict | list):
        for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from interpolations(child, (*path, key))
    elif isinstance(tree, str) and ("${" in tree or tree == "???"):
        yield path, tree


def resolve(
    tree: dict[str, Any], scope: dict[str, Any], choices: Mapping[str, str | None]
) -> tuple[dict[str, Any], list[Fault]]:
    """Returns a copy of `tree` with each `${...}` looked up in `scope`, and a fault for each that stays as text."""
    resolved = copy_tree(tree)
    scope = scope | {"hydra": {"runtime": {"choices": dict(choices), "cwd": os.getcwd()}}}
    config = OmegaConf.create(map_leaves(to_omegaconf(scope), _prepared))
    faults, look_ups = [], _LookUps(scope)
    for path, text in interpolations(tree):
        key = ".".join(map(str, path))
        shown = "***" if is_secret_name(str(path[-1])) else text
        if text == "???":
            faults.append(Fault(key, "needs a value", f"Add {key}=..."))
        elif not _parses(text):
            faults.append(Fault(key, "is not a valid interpolation", INTERPOLATION_HELP, shown))
        elif look_ups.of(path) > _MOST_LOOK_UPS:
            problem = f"expands to over {_MOST_LOOK_UPS:,} values"
            return resolved, [Fault(key, problem, "Refer to fewer keys that refer to others", shown)]
        else:
            try:
                reduce(operator.getitem, path[:-1], resolved)[path[-1]] = _look_up(config, path)
            except (OmegaConfBaseException, RecursionError) as error:
                reason = str(error).splitlines()[0].rpartition("while resolving interpolation: ")[2]
                shell_like = isinstance(error, InterpolationKeyError | UnsupportedInterpolationType)
                cure = "Export it, or give the key another value" if "Environment variable" in reason else ""
                faults.append(Fault(key, reason, INTERPOLATION_HELP if shell_like else cure, shown))
    return resolved, faults


class _LookUps:
    """Counts the values that resolving a key reads. OmegaConf reads each anew, however often it is referred to."""

    def __init__(self, scope: dict[str, Any]) -> None:
        self._scope: Any = scope
        self._counts: dict[KeyPath, int] = {}

    def of(self, path: KeyPath) -> int:
        if path not in self._counts:
            self._counts[path] = 1  # a cycle is OmegaConf's to report
            with suppress(LookupError, TypeError, RecursionError):
                self._counts[path] += sum(map(self.of, self._read_by(path)))
        return self._counts[path]

    def _read_by(self, path: KeyPath) -> Iterator[KeyPath]:
        value: Any = reduce(operator.getitem, path, self._scope)
        if isinstance(value, dict | list):
            yield from ((*path, name) for name in (value if isinstance(value, dict) else range(len(value))))
        for dots, key in _REFERENCE.findall(value) if isinstance(value, str) else ():
            names = (int(name) if name.isdecimal() else name for name in re.findall(r"[\w-]+", key))
            yield (*(path[: -len(dots)] if dots else ()), *names)


def _look_up(config: DictConfig, path: KeyPath) -> Any:
    value: Any = reduce(operator.getitem, path, config)
    if OmegaConf.is_config(value):
        return from_omegaconf(OmegaConf.to_container(value, resolve=True))
    return value


def _prepared(leaf: object) -> object:
    """Turns `${hydra:key}` into a plain look-up. That resolver belongs to Hydra, which the calling program may use."""
    if isinstance(leaf, str):
        leaf = re.sub(r"(?<!\\)((?:\\\\)*\$\{\s*hydra):\s*", r"\1.", leaf)
    return leaf if _parses(leaf) else None


def _parses(leaf: object) -> bool:
    if isinstance(leaf, str) and "${" in leaf:
        try:
            OmegaConf.create([leaf])
        except GrammarParseError:
            return False
    return True
