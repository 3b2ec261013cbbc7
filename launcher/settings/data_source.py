"""Defines where a stage's records come from. Any stage can embed or subclass these settings."""

import codecs
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from launcher.settings.builtin_data import BUILTINS, PREFIX
from validations.errors import suggest
from validations.types import Items, Line, Location, Settings


def _readable(location: str) -> str:
    if "://" in location and not location.startswith(("http://", "https://")):
        raise ValueError(
            "only http and https addresses are read. Give the folder where the job sees the data "
            "(a mount, or a SageMaker channel), or owner/name for the hub"
        )
    if location.startswith(PREFIX) and location.removeprefix(PREFIX) not in BUILTINS:
        raise ValueError(f"no such built-in data. {suggest(location, (PREFIX + name for name in BUILTINS))}")
    return location


def _known_encoding(name: str) -> str:
    try:
        "".encode(codecs.lookup(name).name)
    except LookupError:
        raise ValueError("is not a text encoding. Write utf-8, cp1252 or shift_jis, for example") from None
    return name


DataLocation = Annotated[Location, AfterValidator(_readable)]

MAX_LOST_SHARE = 0.05
FILE_PACKAGES = ("pyarrow", "xopen")
"""Reading Parquet and zstd files imports these."""


class Reading(Settings):
    """Says how to read one data set."""

    subset: Line | None = None
    """The named configuration of a hub data set."""
    split: Line = "train"
    """The split of a hub data set to read."""
    val_split: Line | None = None
    """The split of a hub data set to validate on, in place of a held-out share."""
    revision: Line | None = None
    """The branch, tag or commit of a hub data set."""
    columns: dict[Line, Line] = Field(default_factory=dict)
    """Your column for each of ours, such as `{prompt: question, completion: answer}`. Any case matches."""
    ignore_columns: Items[Line] = ()
    """Columns to leave out. Training refuses a column of text that would go unused, unless it is named here."""
    format: Literal["csv", "tsv", "jsonl", "txt"] | None = None
    """How to read files whose names say `.txt`, or nothing."""
    encoding: Annotated[Line, AfterValidator(_known_encoding)] = "utf-8"
    """Of text, CSV and JSON files that have no byte-order mark."""
    text_unit: Literal["line", "paragraph", "file"] = "line"
    """What makes one record in a plain text file. Blank lines part paragraphs."""


class Fallback(Reading):
    """Names a config's own data. It has its own reading keys, so that they never apply to the user's data."""

    path: DataLocation
    """As `train_dir`. A bare `fallback: <path>` is short for this."""
    max_lost_share: float | None = Field(None, ge=0, le=1)
    """The share of this data's records that may be cut or dropped. The key beside `fallback` wins over it."""


def _bare_path(value: object) -> object:
    return {"path": value} if isinstance(value, str) else value


class DataSource(Reading):
    train_dir: DataLocation | None = None
    """A file, folder, pattern, URL, hub data set or `builtin:<name>`. Else an earlier stage's output."""
    val_dir: DataLocation | None = None
    """Validation data, in the same forms. Without any, `val_share` of the training data is held out."""
    fallback: Annotated[Fallback | None, BeforeValidator(_bare_path)] = None
    """The config's own data, used only if there is neither `train_dir` nor an earlier stage's output."""
    val_share: float = Field(0.05, ge=0, lt=1)
    """The share of records held out when there is no validation data. A record's content decides its side."""
    skip_broken_lines: bool = False
    """Skip and count the records that cannot be read. Otherwise the first one is an error."""
    max_lost_share: float | None = Field(None, ge=0, le=1)
    """The share of records that may be cut or dropped; more is refused. By default 0.05, or the fallback's own."""

    def training_places(self) -> Iterator[tuple[str, str, Reading]]:
        """Yields the key and location of each training data set that the user has named, and how to read it."""
        if self.train_dir:
            yield "train_dir", self.train_dir, self

    def places(self) -> Iterator[tuple[str, str, Reading]]:
        """Yields those, and then the validation data."""
        yield from self.training_places()
        if self.val_dir:
            yield "val_dir", self.val_dir, self

    @property
    def locations(self) -> list[str]:
        """Returns where the user's training data lies."""
        return [location for _, location, _ in self.training_places()]

    def allowed_loss(self, *, reads_fallback: bool = False) -> float:
        own = self.fallback.max_lost_share if self.fallback and reads_fallback else None
        return next(share for share in (self.max_lost_share, own, MAX_LOST_SHARE) if share is not None)

    def to_check(self, key: str, shape: str) -> dict[str, dict[str, Any]]:
        """Returns the entry of `Job.records` for the user's own files, if any. These settings lie under `key`."""
        if not any(place.startswith("/") for _, place, _ in self.places()):
            return {}
        source = self.model_dump(mode="json", include=set(DataSource.model_fields) - {"fallback"})
        return {key: {"shape": shape, "source": source}}

    def packages(self) -> tuple[str, ...]:
        """Returns the packages that reading this data may import, for `Job.packages`."""
        own = self.locations or [self.fallback.path if self.fallback else ""]
        return tuple(dict.fromkeys(name for place in (*own, self.val_dir) for name in _packages(place)))


def _packages(location: str | None) -> Iterable[str]:
    if location is None or location.startswith(PREFIX):
        return ()
    return ("datasets", "zstandard") if is_hub_name(location) else FILE_PACKAGES


def is_hub_name(location: str) -> bool:
    """Returns whether a validated `Location`, in which every path is absolute, is a name on the hub."""
    return bool(location) and not location.startswith(("/", PREFIX)) and "://" not in location
