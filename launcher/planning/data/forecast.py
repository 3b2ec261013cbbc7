"""Reads local data as its job will, to predict before submission whether the job would refuse it.

Time and memory are bounded. transformers is imported only where a rough count finds too many long records.
"""

import io
import itertools
import math
import os
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from launcher.agent import checkpoints
from launcher.planning.data.lengths import Lengths
from launcher.settings import dotted
from launcher.settings.data_source import DataSource
from launcher.settings.example_data import ExampleSource
from launcher.settings.files import formats
from launcher.settings.training import ModelSettings
from launcher.workloads.data.account import (
    Account,
    Entry,
    LossLimit,
    changed_data_message,
    checkpoint_account,
    other_tokens_message,
)
from launcher.workloads.data.cells import texts_in
from launcher.workloads.data.prepared import is_prepared
from launcher.workloads.data.records import Record, Records
from launcher.workloads.data.shapes import flaw_of, shape_named
from launcher.workloads.data.shards import Shard, find_shards
from launcher.workloads.stage_run import WorkloadError

_FIRST_RECORDS, _FIRST_FILES = 50, 3
_FIRST_CHARACTERS = 1 << 21
"""If this much shows no cause for concern, the rest is left to the job."""
_MOST_CHARACTERS = 1 << 24
_RECORD_COST = 256
"""Reading a record takes as long as this many characters do."""
_SAMPLED_CHARACTERS = 1 << 20
_LEAST_SAMPLED = 20
_MOST_COMPARED = 2000
_CHANCE = 1e-9
"""This bounds the probability that a random sample refuses data that the job would accept."""


@dataclass(frozen=True)
class Problem:
    text: str
    is_certain: bool = True


class _ReadLimitError(Exception):
    """As much has been read as a launch can wait for."""


@dataclass
class _BoundedAccount(Account):
    room: int = 0
    """This many characters may still be read."""
    entries: list[Entry] = field(default_factory=list)

    def read(self, entry: Entry) -> None:
        size = _size(entry)
        self.room -= size + _RECORD_COST
        if self.room < 0 or size > _SAMPLED_CHARACTERS:
            raise _ReadLimitError
        super().read(entry)


def problem_in(key: str, details: Mapping[str, Any]) -> Problem | None:
    """Returns why the job would refuse the data whose settings are at `key`, if that can be told here."""
    settings = dotted.copy_tree(details["source"])
    for name, path in details["here"].items():
        dotted.put(settings, name, path)
    source = ExampleSource.model_validate(settings)
    if any(is_prepared(place) for place in details["here"].values()):
        return None
    whole = checkpoints.complete(Path(details["checkpoints"])) if "checkpoints" in details else []
    try:
        # The readers' remarks belong in the job's log.
        with redirect_stderr(io.StringIO()):
            if whole:
                return _changed_data(source, details, whole[-1])
            return _predicted_loss(
                key, source.model_copy(update={"val_share": 0}), details, _FIRST_CHARACTERS
            )
    except WorkloadError as error:
        return None if isinstance(error.__context__, ImportError) else Problem(str(error))
    except (ImportError, OSError):
        return None


def _read(source: DataSource, details: Mapping[str, Any], room: int) -> tuple[_BoundedAccount, bool]:
    """Reads up to `room` characters. Returns their account, and whether they are all of the data."""
    shape = shape_named(
        details["shape"],
        as_chat=bool(details.get("apply_chat_template")),
        strict=details.get("strict", False),
    )
    records = replace(Records.open(source, shape=shape), most_compared=_MOST_COMPARED)
    account = _BoundedAccount(room=room)
    try:
        for entry in records.entries(account):
            account.entries.append(entry)
    except _ReadLimitError:
        return account, False
    return account, True


def _changed_data(source: DataSource, details: Mapping[str, Any], checkpoint: Path) -> Problem | None:
    # GRPO also skips the lines that its rewards cannot use, which only its job can tell.
    may_skip_more = details["shape"] == "prompt" and source.skip_broken_lines
    if "tokens" not in (recorded := checkpoint_account(checkpoint)):
        return _other_tokens(source, details, checkpoint)
    if may_skip_more:
        return None
    account, is_all = _read(source, details, _MOST_CHARACTERS)
    is_changed = is_all and account.identity != recorded["identity"]
    return Problem(changed_data_message(checkpoint, recorded, account)) if is_changed else None


def _other_tokens(source: DataSource, details: Mapping[str, Any], checkpoint: Path) -> Problem | None:
    """Looks at a run of a release that kept no digest of its tokens. If it kept the tokens, they are used."""
    if any(checkpoint.parent.parent.glob("tokens/*/train.arrow")):
        return None
    entries = [
        one for one in _read(source, details, _SAMPLED_CHARACTERS)[0].entries if "text" not in one.record
    ]
    lengths = Lengths.of(details) if entries else None
    if entry := lengths and lengths.first_that_would_differ(entries):
        return Problem(other_tokens_message(checkpoint, f"line {entry.line}", details["model_key"]))
    return None


def _predicted_loss(key: str, source: DataSource, details: Mapping[str, Any], room: int) -> Problem | None:
    share = source.allowed_loss()
    read, is_all = _read(source, details, room)
    sample = _sample(read.entries)
    is_all_text = (
        is_all and details["shape"] == "example" and all("text" in one.record for one in read.entries)
    )
    if is_all_text and (unused := ModelSettings.model_validate(details["model"]).data.without_prompts()):
        return Problem(unused)
    is_exact = is_all and len(sample) == len(read.entries)
    # A sample leaves the broken lines out, so it can only understate the loss.
    account = read if is_exact else Account(len(sample))
    lengths = Lengths.of(details) if "model" in details else None
    shape = "example" if details["shape"] == "text" else details["shape"]
    sure = {id(entry): reason for entry in sample if (reason := flaw_of(_shaped(entry, details), shape))}
    long = lengths.possibly_lost([entry for entry in sample if id(entry) not in sure]) if lengths else []
    for entry in sample:
        if id(entry) in sure:
            account.drop(entry, sure[id(entry)])
    training_records = sum(not entry.is_from_validation_file for entry in sample)
    if account.lost + len(long) <= share * training_records:
        return None
    if not is_all and room < _MOST_CHARACTERS:
        return _predicted_loss(key, source, details, _MOST_CHARACTERS)
    widest = lengths.measure(long, account) if lengths and long else None
    limit = LossLimit(
        share, f"{key}.max_lost_share", f"{key.removesuffix('.data')}.max_context_width", widest
    )
    refusal = account.refusal(limit)
    if refusal is None or is_exact:
        return Problem(refusal) if refusal else None
    if not _is_beyond_chance(account.lost, len(sample), share):
        return None
    if is_all:
        return Problem(f"in a random sample of its {read.records} records, {refusal}")
    start = f"only the job can count all records, and it will refuse them if they are like the first {read.records}"
    return Problem(f"{start}. In a sample of those, {refusal}", is_certain=False)


def _sample(entries: Sequence[Entry]) -> list[Entry]:
    """Returns a random sample, in the original order, that is small enough to tokenize in a moment."""

    def drawn() -> Iterator[int]:
        size = 0
        for count, index in enumerate(random.Random(0).sample(range(len(entries)), len(entries))):
            if size > _SAMPLED_CHARACTERS and count >= _LEAST_SAMPLED:
                return
            size += _size(entries[index])
            yield index

    return [entries[index] for index in sorted(drawn())]


def _shaped(entry: Entry, details: Mapping[str, Any]) -> Record:
    """Returns the record without the further columns that a document keeps."""
    return {"text": entry.record["text"]} if details["shape"] == "text" else entry.record


def _size(entry: Entry) -> int:
    return sum(map(len, texts_in(entry.record)))


def _is_beyond_chance(lost: int, count: int, share: float) -> bool:
    """Says whether, by Chernoff's bound, `lost` of `count` is too many for data that loses only `share`."""
    if lost <= share * count:
        return False
    if share == 0:
        return True
    pairs = ((lost, share), (count - lost, 1 - share))
    surprise = sum(seen * math.log(seen / (count * expected)) for seen, expected in pairs if seen)
    return surprise > -math.log(_CHANCE)


class _FirstRows(Shard):
    def rows(self) -> formats.Rows:
        return itertools.islice(super().rows(), _FIRST_RECORDS)


def problem_in_first_records(details: Mapping[str, Any]) -> str | None:
    """Returns the first error in the data at `here`, which the key `side` of the settings `source` names."""
    source, path, side = ExampleSource.model_validate(details["source"]), details["here"], details["side"]
    reading = next(reading for key, _, reading in source.places() if key == side)
    shape = shape_named(details["shape"], strict=details.get("strict", False))
    try:
        if is_prepared(path):
            return None
        # The readers' remarks belong in the job's log.
        with redirect_stderr(io.StringIO()):
            shards = find_shards(path, reading, "validation" if side == "val_dir" else "train")
            files = [
                _FirstRows(shard.location, reading) for shard in shards if os.path.isfile(shard.location)
            ]
            found = list(Records(list(files[:_FIRST_FILES]), 0, source.skip_broken_lines, shape))
    except WorkloadError as error:
        return None if isinstance(error.__context__, ImportError) else str(error)
    except ImportError:
        return None  # The job may have the format's library.
    except OSError as error:
        return f"cannot be read: {error.strerror}"
    return "holds no record" if 0 < len(files) <= _FIRST_FILES and not found else None
