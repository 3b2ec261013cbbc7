"""Defines the base of every settings model, and the field types that they share."""

import os
import re
from decimal import Decimal
from typing import Annotated, Any, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, PlainSerializer, model_validator

T = TypeVar("T")


class Settings(BaseModel):
    """Settings are frozen, and refuse unknown keys. A docstring under a field documents that key."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True, protected_namespaces=()
    )

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, data: Any) -> Any:
        """Reads null as the default for a list or a section, since YAML gives null for a bare `srun_args:`."""
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None or not cls._is_collection(key)}

    @classmethod
    def _is_collection(cls, key: str) -> bool:
        field = cls.model_fields.get(key)
        return field is not None and (
            field.default_factory is not None or isinstance(field.default, tuple | dict | Settings)
        )

    def saved(self) -> dict[str, Any]:
        """Returns plain data that validates to these settings again, with references in place of secrets."""
        return self.model_dump(mode="json", by_alias=True)

    def leaves(self, prefix: str = "") -> list[tuple[str, object]]:
        """Returns the values of special types, such as secrets and input paths, each with its dotted key."""
        found: list[tuple[str, object]] = []
        _collect(self, prefix, found)
        return found


_PLAIN = frozenset({str, int, float, bool, type(None)})


def _collect(value: object, key: str, found: list[tuple[str, object]]) -> None:
    if isinstance(value, tuple | list):
        for child in value:
            if type(child) not in _PLAIN:
                _collect(child, key, found)
    elif isinstance(value, dict) or hasattr(value, "__pydantic_extra__"):
        children = value if isinstance(value, dict) else vars(value) | (value.__pydantic_extra__ or {})
        for name, child in children.items():
            if type(child) not in _PLAIN:
                _collect(child, f"{key}.{name}" if key else name, found)
    else:
        found.append((key, value))


class Spelled(str):
    """Keeps the spelling of a number or flag (`1.10`, `007`, `yes`), for the keys that take it as text."""

    value: bool | int | float

    def __new__(cls, text: str, value: bool | int | float) -> Self:
        self = super().__new__(cls, text)
        self.value = value
        return self

    def __getnewargs__(self) -> tuple[str, bool | int | float]:  # type: ignore[override]
        return str(self), self.value


def spell(value: object) -> str:
    """Returns a number or a flag as it is usually written."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def unspell(value: Any) -> Any:
    """Returns the same data with numbers and flags in place of their spellings."""
    if isinstance(value, dict):
        return {key: unspell(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [unspell(child) for child in value]
    return value.value if isinstance(value, Spelled) else value


def _text(value: object) -> object:
    if isinstance(value, str) and "\0" in value:
        raise ValueError("text cannot hold a NUL character")
    return spell(value) if isinstance(value, str | bool | int | float) else value


def _one_line(value: str) -> str:
    if re.search(r"[\x00-\x1f\x7f]", value):
        raise ValueError("must be one line, with no newline, tab or other control character")
    return value


def _items(value: object) -> object:
    if isinstance(value, list | tuple):
        return [item for item in value if item is not None]
    return [] if value is None else [value]


def _env_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError(
            "a variable's name may hold only letters, digits and underscores, and cannot start with a digit"
        )
    return name


class InputPath(str):
    """Marks an absolute path that a job reads. The planner collects these for a back end to check or ship."""


def absolute_path(value: str) -> str:
    if not value:
        raise ValueError("a path cannot be empty")
    return value if "://" in value else os.path.abspath(os.path.expanduser(value))


def _input_path(value: str) -> str:
    return value if "://" in value else InputPath(absolute_path(value))


def _location(value: str) -> str:
    has_extension = re.search(r"(?i)\.(jsonl?|csv|tsv|parquet|txt|md|gz|zst|bz2|xz|jinja2?|j2)$", value)
    is_hub_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", value) and not has_extension
    if value.startswith("builtin:") or (is_hub_name and not os.path.exists(value)):
        return value
    return _input_path(value)


_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def parse_duration(value: object) -> int:
    """Returns the seconds in `4h`, `90m`, `1d12h`, `4:00:00` or `2-00:00:00`."""
    text = spell(value).strip().lower()
    if match := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]?\d):([0-5]?\d)", text):
        seconds = sum(int(part) * unit for part, unit in zip(match.groups("0"), _UNITS.values(), strict=True))
    elif re.fullmatch(r"(\d+(\.\d+)?\s*[dhms]\s*)+", text):
        seconds = round(sum(float(n) * _UNITS[unit] for n, unit in re.findall(r"([\d.]+)\s*([dhms])", text)))
    else:
        problem = "is ambiguous without a unit" if re.fullmatch(r"[\d.:]+", text) else "is not a duration"
        raise ValueError(f"{problem}. Write 90m, 4h, 4:00:00 or 2-00:00:00")
    if seconds < 1:
        raise ValueError("must be at least 1s")
    return seconds


def format_duration(seconds: int) -> str:
    """Returns text such as `1d2h30m`, which `parse_duration` reads back."""
    parts = []
    for unit, size in _UNITS.items():
        count, seconds = divmod(seconds, size)
        if count:
            parts.append(f"{count}{unit}")
    return "".join(parts) or "0s"


def _tokens(value: object) -> object:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d{1,18}(?:\.\d{1,18})?(?:e\+?\d\d?)?) ?(?:([km])(i?))?", value.strip().lower())
    if not match:
        if re.fullmatch(r"[-+]?[\d_]+", value):
            return value
        raise ValueError("is not a number of tokens. Write 131072, 128Ki, 4Mi or 4e6")
    number, unit, is_binary = match.groups("")
    power = ("", "k", "m").index(unit)
    decimal, binary = (Decimal(number) * base**power for base in (1000, 1024))
    if unit and not is_binary:
        raise ValueError(
            f"may mean {decimal:.0f} or {binary:.0f}. Write {number}e{3 * power} or {number}{unit.upper()}i"
        )
    if binary != int(binary):
        raise ValueError("must be a whole number")
    return int(binary)


Text = Annotated[str, BeforeValidator(_text)]
"""Takes any text, and keeps what looks like a number as it was typed. Use this in place of `str`."""

Line = Annotated[Text, AfterValidator(_one_line)]
EnvName = Annotated[Text, AfterValidator(_env_name)]

Items = Annotated[tuple[T, ...], BeforeValidator(_items)]
"""Takes a list. One bare item is a list of one, and nulls are dropped."""

Passthrough = Annotated[dict[str, Any], BeforeValidator(unspell)]
"""Takes free keys that go to another library unchecked."""

Duration = Annotated[int, BeforeValidator(parse_duration), PlainSerializer(format_duration)]
"""Takes a duration such as `90m`, and holds it in seconds."""

TokenCount = Annotated[int, BeforeValidator(_tokens)]
"""Takes a number such as `131072`, `4e6` or `128Ki`. `128k` is refused, since it may be 128,000 or 131,072."""

_AsText = PlainSerializer(str, return_type=str)

ReadPath = Annotated[Line, AfterValidator(_input_path), _AsText]
"""Takes a URL, or a file, folder or pattern that the job reads, which it makes absolute."""

Location = Annotated[Line, AfterValidator(_location), _AsText]
"""Takes a `ReadPath`, a hub name such as `owner/name`, or `builtin:<name>`."""

AbsolutePath = Annotated[Line, AfterValidator(absolute_path)]
"""Takes a path, which need not exist, and makes it absolute."""
