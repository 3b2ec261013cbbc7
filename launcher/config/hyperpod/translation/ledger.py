"""Accounts for every key of a recipe while it is translated: carried over, passed over, or refused."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from launcher.settings.dotted import Tree, get, is_under, put
from launcher.settings.external import TRAINER_CONFIG
from validations.errors import Fault
from validations.types import spell, unspell

_UNSET: tuple[object, ...] = (None, "", "None", [], {})


@dataclass
class Ledger:
    """Their keys are named within `training_config`, and ours within the recipe."""

    config: Tree
    section: str
    typed: Collection[str]
    given: Tree
    """The user has set these keys of ours beside the recipe's. They win over the translation."""
    ours: Tree = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    """Maps each of our keys to the one that it came from, both in full."""
    faults: list[Fault] = field(default_factory=list)
    typed_in_vain: list[str] = field(default_factory=list)
    """These keys were typed, and are passed over. HyperPod's own scripts type some, so they are not refused."""
    _settled: set[str] = field(default_factory=set)
    _unread: set[str] = field(default_factory=set)

    def full(self, key: str) -> str:
        return f"{self.section}.{TRAINER_CONFIG}.{key}"

    def peek(self, key: str, default: Any = None) -> Any:
        value = unspell(get(self.config, key))
        return default if value in _UNSET else value

    def take(self, key: str, default: Any = None) -> Any:
        """Returns the key's value, and counts the key as translated."""
        self._settled.add(key)
        return self.peek(key, default)

    def number(self, key: str, default: Any = None) -> Any:
        """Takes a value that goes into arithmetic."""
        value = self.take(key, default)
        if value is not default and type(value) not in (int, float):
            self.faults.append(Fault(self.full(key), "must be a number", "", value))
            return default
        return value

    def names_in(self, key: str) -> list[str]:
        """Returns the keys of a free section. Any other value in its place is left, and so refused."""
        section = self.peek(key)
        if section is None:
            self.take(key)
        return list(section) if isinstance(section, dict) else []

    def set(self, ours: str, value: object, origin: str) -> None:
        if value is not None:
            put(self.ours, ours, value)
            if get(self.given, ours) is None:
                self.origins[f"{self.section}.{ours}"] = self.full(origin)

    def copy(self, theirs: str, ours: str) -> None:
        self.set(ours, self.take(theirs), theirs)

    def copy_if_positive(self, theirs: str, ours: str, times: int = 1) -> None:
        """Copies a count for which 0, -1 or a word means none."""
        if type(count := self.peek(theirs)) is int and count > 0:
            self.set(ours, self.take(theirs) * times, theirs)

    def refuse(self, key: str, problem: str, cure: str) -> None:
        value = self.take(key)
        shown = () if isinstance(value, dict | list) else (value,)
        self.faults.append(Fault(self.full(key), problem, cure, *shown))

    def require(self, key: str, *allowed: object, cure: str = "") -> None:
        """Refuses a key that is set to anything but these values, which ask for what our trainer does."""
        if (value := self.take(key)) is not None and value not in allowed:
            first, *others = map(spell, allowed or (None,))
            cure = cure or " or ".join((f"To do without it, add {self.full(key)}={first}", *others))
            self.refuse(key, "has no counterpart, and would change what is learned", cure)

    def yield_to(self, key: str, winner: str) -> None:
        """Passes over a key that their trainer does not read where `winner` is set. A typed one is refused."""
        value, won = self.peek(key), self.peek(winner)
        if None in (value, won) or value == won:
            return
        if key in self.typed:
            problem = f"has no effect, since verl goes by {winner} = {spell(won)}"
            self.refuse(key, problem, f"Add {self.full(winner)}={spell(value)}")
        else:
            self._unread.add(key)

    def approximate(self, key: str, ours: str, value: object, how: str) -> None:
        """Refuses a key whose nearest counterpart learns something else, unless the user has typed that one."""
        if get(self.given, ours) is None:
            cure = f"To accept that, add {self.section}.{ours}={spell(value)}"
            self.refuse(key, f"would change what is learned: {how}", cure)
        self.take(key)

    def close(self, harmless: Iterable[str]) -> list[str]:
        """Returns the keys that are passed over, and refuses any other that is left and has a value.

        A harmless name matches at any depth, with all below it. A `*` in it stands for some letters.
        """
        names = "|".join(re.escape(name).replace(r"\*", r"\w*") for name in harmless)
        pattern, passed = re.compile(rf"(^|\.)({names})(\.|$)"), []
        for key in _leaves(self.config):
            if is_under(key, self._settled) and key not in self._unread:
                continue
            if key in self._unread or pattern.search(key) or self.peek(key) is None:
                passed.append(key)
            else:
                cure = f"If it does not, drop it with '~{self.full(key)}'"
                self.refuse(key, "is unknown here, and may change what is learned", cure)
        self.typed_in_vain = [key for key in passed if key in self.typed and self.peek(key) is not None]
        return list(_by_section(self.config, set(passed)))


def _leaves(tree: Tree, prefix: str = "") -> Iterator[str]:
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}"


def _by_section(tree: Tree, keys: set[str], prefix: str = "") -> Iterator[str]:
    """Yields the keys as `section.{one, other}`. A section that has no other keys stands for all of them."""
    whole = [name for name in tree if keys.issuperset(_leaves({name: tree[name]}, prefix))]
    if whole:
        yield f"{prefix}{{{', '.join(whole)}}}" if len(whole) > 1 else prefix + whole[0]
    for name, value in tree.items():
        if isinstance(value, dict) and name not in whole:
            yield from _by_section(value, keys, f"{prefix}{name}.")
