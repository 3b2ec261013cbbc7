"""Reads users' YAML within limits, with file and line in every error."""

import codecs
import os
import re
from pathlib import Path
from typing import Any, NoReturn

import yaml

from launcher.config.scalars import read_scalar
from launcher.settings.dotted import map_leaves
from validations.errors import ConfigError, Fault

MOST_BYTES = 1_000_000
MOST_DEPTH = 40
MOST_VALUES = 20_000
"""Values are counted with aliases expanded."""

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_PLAIN_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool", "null", "map", "seq")}
_TEXT_TAG = "tag:yaml.org,2002:str"
_HERE = re.compile(r"(?<!\\)\$\{here:([^${}]*)\}")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        _refuse(path, 1, f"cannot be read: {error.strerror}")
    if len(data) > MOST_BYTES:
        line = data.count(b"\n") + 1
        _refuse(path, line, f"is larger than {MOST_BYTES:,} bytes", "Keep data out of config files")
    is_utf16 = data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    try:
        return data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        _refuse(path, data.count(b"\n", 0, error.start) + 1, "is not UTF-8 text", "Save the file as UTF-8")


def parse_yaml(text: str, path: Path, empty: object = None) -> dict[str, Any]:
    """Returns the file's keys and values. A key with nothing after it gets the value `empty`."""
    try:
        tree = _Builder(text, path, empty).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        begun = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        _refuse(path, line, f"is not valid YAML: {error.problem}{begun}", "Check indentation and quotes")
    except yaml.reader.ReaderError as error:
        _refuse(path, text.count("\n", 0, error.position) + 1, "holds a control character", "Remove it")
    if not isinstance(tree, dict | None):
        _refuse(path, 1, "must hold keys and values at the top")
    return tree or {}


def with_own_folder(tree: dict[str, Any], path: Path) -> dict[str, Any]:
    """Turns `${here:data.jsonl}` into a path beside the file. Once files are merged, none is known any more."""

    def beside(found: re.Match[str]) -> str:
        return os.path.abspath(path.parent / found[1].strip()).replace("${", "\\${")

    changed: dict[str, Any] = map_leaves(tree, lambda v: _HERE.sub(beside, v) if type(v) is str else v)
    return changed


def _refuse(path: Path, line: int, problem: str, cure: str = "") -> NoReturn:
    raise ConfigError([Fault(f"{path}, line {line}", problem, cure)])


class _Builder:
    """Builds data from the parser's events, so that each limit stops the work as soon as it is passed."""

    def __init__(self, text: str, path: Path, empty: object) -> None:
        self._empty = empty
        self._events = yaml.parse(text, Loader=_Loader)
        self._path = path
        self._anchors: dict[str, tuple[Any, int, int]] = {}
        self._values = 0
        self._deepest = 0

    def document(self) -> Any:
        documents: list[Any] = []
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                first = next(self._events)
                documents.append(self._value(first, 0))
                if documents[-1] is not None and len(documents) > 1:
                    self._refuse(first, "starts a second document", "Remove the `---` before it")
        return documents[0] if documents else None

    def _refuse(self, event: Any, problem: str, cure: str = "") -> NoReturn:
        _refuse(self._path, event.start_mark.line + 1, problem, cure)

    def _count(self, event: Any, values: int, depth: int) -> None:
        self._values += values
        self._deepest = max(self._deepest, depth)
        if depth > MOST_DEPTH:
            self._refuse(event, f"nests deeper than {MOST_DEPTH} levels")
        if self._values > MOST_VALUES:
            self._refuse(event, f"passes {MOST_VALUES:,} values, with aliases expanded")

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                self._refuse(event, f"the alias *{event.anchor} has no finished anchor before it")
            value, size, height = self._anchors[event.anchor]
            self._count(event, size, depth + height)
            return value
        values_before, deepest_before, self._deepest = self._values, self._deepest, 0
        self._count(event, 1, depth)
        if event.tag not in {None, _TEXT_TAG, *_PLAIN_TAGS}:
            self._refuse(event, f"the tag {event.tag} is not supported", "Quote the value if it is text")
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style or event.tag == _TEXT_TAG else read_scalar(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = []
            while not isinstance(item := next(self._events), yaml.SequenceEndEvent):
                value.append(self._value(item, depth + 1))
        else:
            value = self._mapping(depth)
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - values_before, self._deepest - depth
        self._deepest = max(self._deepest, deepest_before)
        return value

    def _mapping(self, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        while not isinstance(key := next(self._events), yaml.MappingEndEvent):
            if not isinstance(key, yaml.ScalarEvent):
                self._refuse(key, "a key must be plain text", "Quote values that hold braces")
            if key.value in own:
                self._refuse(key, f"the key {key.value} stands twice (duplicate key)", "Remove one")
            value = self._value(first := next(self._events), depth + 1)
            if value is None and getattr(first, "value", None) == "":
                value = self._empty
            if key.value == "<<" and not key.style:
                for source in value if isinstance(value, list) else [value]:
                    if not isinstance(source, dict):
                        self._refuse(key, "`<<` takes a mapping, or a list of them")
                    merged = source | merged
            else:
                own[key.value] = value
        return merged | own
