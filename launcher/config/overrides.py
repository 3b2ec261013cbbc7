"""Parses command-line overrides by Hydra's grammar, except that `+` is optional and text stays as it was typed."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString, Sweep
from hydra.errors import HydraException

from launcher.config.hydra_internals import parse_keeping_spellings
from launcher.config.scalars import read_scalar
from launcher.settings.base import SCRIPT_KEY
from launcher.settings.dotted import merge
from validations.errors import UsageError

_OVERRIDE = re.compile(r"(?P<prefix>~|\+{0,2})(?P<key>[^=]+)(=(?P<text>.*))?", re.DOTALL)
_KEY_PART = re.compile(r"\[([^\]]*)\]|([^.\[\]]+)")


class ValueKind(Enum):
    """Says what the schema expects under a key."""

    TEXT = auto()
    OPTIONAL_TEXT = auto()
    TEXT_LIST = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Override:
    prefix: str
    key: str
    text: str

    @classmethod
    def parse(cls, argument: str) -> "Override":
        match = _OVERRIDE.fullmatch(argument)
        is_complete = match and (match["text"] is not None or match["prefix"] == "~")
        if not (match and is_complete and _KEY_PART.search(match["key"])):
            raise UsageError(f"{argument!r} is not an override. Write key=value; --help has examples.")
        return cls(match["prefix"], match["key"].strip(), match["text"] or "")

    def __str__(self) -> str:
        return f"{self.prefix}{self.key}" + ("" if self.deletes and not self.text else f"={self.text}")

    @property
    def deletes(self) -> bool:
        return self.prefix == "~"

    @property
    def path(self) -> tuple[str, ...]:
        """Returns the parts of the key. Brackets protect dots, so `a.b[c.d]` has the parts a, b and `c.d`."""
        return tuple(bracketed or plain for bracketed, plain in _KEY_PART.findall(self.key))

    def with_last_parts_joined(self, count: int) -> "Override":
        *parents, last = *self.path[:-count], ".".join(self.path[-count:])
        return replace(self, key=f"{'.'.join(parents)}[{last}]") if count > 1 else self

    def value(self, kind: ValueKind) -> Any:
        text = self.text
        if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
            try:
                return parse_value(text)
            except ValueError:
                return text
        if kind is ValueKind.TEXT or (kind is ValueKind.OPTIONAL_TEXT and text not in ("null", "")):
            return text
        if kind is ValueKind.TEXT_LIST and text not in ("null", "") and not text.startswith(("[", "{")):
            return text
        if text.startswith(("[", "{")) or re.match(r"(int|float|str|bool)\(", text):
            return parse_value(text)
        return read_scalar(text.strip())

    def apply(
        self, tree: dict[str, Any], kind: ValueKind, is_list: Callable[[tuple[str, ...]], bool]
    ) -> None:
        """Changes `tree` in place, or raises ValueError. `is_list` says whether an unset key holds a list."""
        *parents, last = self.path
        node: Any = tree
        for depth, name in enumerate(parents, 1):
            slot = _slot(node, name, grow=not self.deletes)
            child = node.get(slot) if isinstance(node, dict) else node[slot]
            if not isinstance(child, dict | list | None):
                raise ValueError(f"{name} holds a value, so it has no keys below it")
            if child is None:
                is_index = self.path[depth].isdigit() and is_list(self.path[:depth])
                child = node[slot] = [] if is_index else {}
            node = child
        slot = _slot(node, last, grow=not self.deletes)
        if not self.deletes:
            present = node.get(slot) if isinstance(node, dict) else node[slot]
            node[slot] = merge(present, self.value(kind), empty_clears=True)
        elif isinstance(node, list) or slot in node:
            del node[slot]
        else:
            raise ValueError("cannot be deleted, since the config does not set it")


def script_arguments(words: Sequence[str], overrides: Sequence[str]) -> str:
    """Returns the override that gives these words, as they are, to the script that `overrides` name."""
    paths = [Override.parse(override).path for override in overrides]
    if given := [path for path in paths if "script_args" in path]:
        raise UsageError(
            f"{'.'.join(given[0])} and the words after -- are both the script's arguments. Keep one."
        )
    stages = list(dict.fromkeys(path[0] for path in paths if path[-1] in ("entry_script", "entry_module")))
    if len(stages) > 1:
        raise UsageError(
            f"the words after -- could be for {' or '.join(stages)}. Use each one's script_args."
        )
    quoted = (
        QuotedString(re.sub(r"(\\*)\$\{", r"\1\1\\${", word), Quote.single).with_quotes() for word in words
    )
    return f"{stages[0] if stages else SCRIPT_KEY}.script_args=[{','.join(quoted)}]"


def _slot(node: Any, name: str, *, grow: bool) -> Any:
    """Returns the key or index that `name` stands for. With `grow`, the index just past a list's end adds an item."""
    if isinstance(node, dict):
        return name
    if grow and name == str(len(node)):
        node.append(None)
    if not name.isdigit() or int(name) >= len(node):
        raise ValueError(f"{name} is not an index into a list of {len(node)}")
    return int(name)


def parse_grammar(text: str) -> Any:
    """Parses a value or a sweep. The caller must pass the result through `plain`, which undoes the escapes."""
    # The grammar knows only ASCII outside quotes, so other letters are escaped on their way through it.
    escaped = re.sub(r"[^\0-\x7f]|_(?=_u)", lambda m: f"__u{ord(m[0]):x}u__", text)
    try:
        return parse_keeping_spellings(escaped)
    except (HydraException, RecursionError) as error:
        raise ValueError(
            "cannot be read. Inside [...] or {...}, quote an item that holds a comma, bracket, quote, `=` or `#`"
        ) from error


def plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {plain(key): plain(child) for key, child in value.items()}
    if isinstance(value, list):
        return [plain(child) for child in value]
    text = value.text if isinstance(value, QuotedString) else value
    return re.sub(r"__u([0-9a-f]{2,6})u__", lambda m: chr(int(m[1], 16)), text) if type(text) is str else text


def parse_value(text: str) -> Any:
    value = parse_grammar(text)
    if isinstance(value, Sweep):
        raise ValueError("holds several values. Put a list in [...]")
    return plain(value)
