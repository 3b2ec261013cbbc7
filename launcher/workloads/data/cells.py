"""Reads the cells of one record, and refuses a column of text that its reader has left over."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from launcher.workloads.data.records import Record, text_in
from launcher.workloads.stage_run import WorkloadError

_DESCRIBES_THE_RECORD = re.compile(
    r"(.*[_ .-])?(id|ids|uid|uuid|idx|index|key|hash|source|sources|origin|src|url|link|file|filename|path|dataset"
    r"|subset|split|date|time|timestamp|created|updated|at|by|author|name|model|generator|licen[sc]e|lang|language"
    r"|category|categories|domain|topic|type|tags?|version|meta|metadata)"
)
_HOLDS_CONTENT = frozenset(
    {"input", "context", "instruction", "question", "prompt", "system", "history", "reasoning"}
    | {"solution", "passage"}
    | {"choices", "options", "a", "b", "c", "d"}
)
_HOLDS_AN_ANSWER = ("completion", "output", "response", "answer")
"""A bare number in one of these is a key to mark answers by, and no text."""
_LEAST_WORDS = 3
_LEAST_UNSPACED_LETTERS = 8


class Cells:
    """Holds the cells of a record that have not been taken yet."""

    def __init__(self, record: Record) -> None:
        self.left = dict(record)

    def first_of(self, *names: str) -> str | None:
        """Returns the first of these columns that has a value."""
        return next((name for name in names if self.left.get(name) is not None), None)

    def take(self, name: str | None) -> Any:
        return self.left.pop(name or "", None)

    def text(self, name: str) -> str:
        text = text_in(self.left, name)
        del self.left[name]
        return text

    def optional_texts(self, *names: str) -> dict[str, str]:
        """Takes those of these columns that are not blank."""
        found = {name: self.text(name) for name in names if self.first_of(name)}
        return {name: text for name, text in found.items() if text.strip()}

    def require_used(self, shaped: Record, passing: frozenset[str] = frozenset()) -> None:
        """Raises for left-over text, unless it repeats what `shaped` holds. No such record may be skipped."""
        for name, value in self.left.items():
            if name in passing or _DESCRIBES_THE_RECORD.fullmatch(name):
                continue
            for text in map(str.strip, texts_in(value)):
                is_text = _is_prose(text) or (name in _HOLDS_CONTENT and text)
                is_text = is_text or (name in _HOLDS_AN_ANSWER and any(map(str.isalpha, text)))
                if is_text and not any(text in used for used in texts_in(shaped)):
                    raise UnusedColumnError(name, text, shaped, is_one_text=isinstance(value, str))


class UnusedColumnError(WorkloadError):
    def __init__(self, column: str, text: str, shaped: Record, *, is_one_text: bool) -> None:
        if not is_one_text or "input" in shaped:
            use = "Write what the model must see into the prompt"
        elif "label" in shaped:
            use = f"data.columns.text_pair={column} gives it to the classifier as a second text"
        elif "text" in shaped:
            use = "data.columns.prompt and data.columns.completion name a question and its answer"
        elif "messages" in shaped:
            use = f"data.columns.system={column} makes it the system turn"
        else:
            use = f"data.columns.input={column} adds it to the prompt"
        super().__init__(
            f"the column {column!r} holds text that would go unused ({text[:40]!r}). "
            f"{use}; data.ignore_columns=[{column}] leaves it out."
        )


def _is_prose(text: str) -> bool:
    start = text[:200]
    words = sum(any(map(str.isalpha, word)) for word in start.split())
    return words >= _LEAST_WORDS or sum(letter > "\u0dff" for letter in start) >= _LEAST_UNSPACED_LETTERS


def texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)


def unpacked(value: object) -> Any:
    """Returns the list or object that a table's cell holds as JSON, and any other value as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def listed(value: object) -> Any:
    """Unpacks a cell that must hold a list if it looks like one. pandas writes such a cell in Python's spelling."""
    value = unpacked(value)
    if not (isinstance(value, str) and re.match(r"\s*\[\s*(\{?'|\d+\.? +\d)", value)):
        return value
    # Python would join the strings of NumPy's `['a' 'b']` into one.
    if not re.search(r"(?<![\\:,] )(?<!\\)' +'(?![,}\]])", value):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(value.strip())
    raise ValueError(f"{value[:40]!r} looks like a list, but cannot be read as one. Save lists as JSON")
