"""Reads records from any location, and divides them into training and validation data.

data = Records.open(settings.data, run.input("corpus"), shape=as_text)
for record in data.train(): ...
"""

import hashlib
import itertools
import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from launcher.settings.builtin_data import Record
from launcher.settings.data_source import MAX_LOST_SHARE, DataSource, Reading
from launcher.settings.files.formats import Broken
from launcher.settings.files.table_header import column_name
from launcher.workloads.data.account import ALSO_TRAINED_ON, BROKEN, Account, Entry
from launcher.workloads.data.media import require_text_columns
from launcher.workloads.data.shards import SPLITS, Shard, Split, find_shards
from launcher.workloads.stage_run import WorkloadError

__all__ = ["Record", "Records", "Shape", "as_text", "text_in"]

Shape = Callable[[Record], Record]
"""A shape checks a record and converts it for its reader. A ValueError marks the line as broken."""

_SKIPS_SHOWN = 3
# With this many held-out records expected, chance will not leave none.
_SAFE_HELD_OUT = 20
_MOST_LOOKED_AHEAD = 20_000


def text_in(record: Record, column: str) -> str:
    """Returns the text in a column, or raises the ValueError of a `Shape`. A number counts as text."""
    if column not in record:
        raise ValueError(
            f"no column {column!r}, only {', '.join(map(repr, record)) or 'an empty record'}. "
            f"Name yours with `columns: {{{column}: <yours>}}`"
        )
    value = record[column]
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str):
        raise ValueError(
            f"{column!r} is {'null' if value is None else 'a ' + type(value).__name__}, not text"
        )
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{column!r} holds half of a surrogate pair, which is no character") from None
    return value


def as_text(record: Record) -> Record:
    """Returns the record as a document, which must have `text`. Other columns are kept."""
    return {**record, "text": text_in(record, "text")}


@dataclass
class Records:
    shards: list[Shard]
    val_share: float = 0.0
    skip_broken_lines: bool = False
    shape: Shape | None = None
    skipped: Counter[str] = field(default_factory=Counter)
    """Counts the broken lines of each shard that was read to its end."""
    max_lost_share: float = MAX_LOST_SHARE
    most_compared: int | None = None
    """At most this many validation records are looked for in the training data. None means all."""

    @classmethod
    def open(
        cls,
        source: DataSource,
        corpus: Path | None = None,
        *,
        shape: Shape | None = None,
        default: list[Shard] | None = None,
    ) -> "Records":
        """Opens the user's data, else `corpus` (an earlier stage's output), else `default`, else the fallback."""
        reads_fallback = False
        if source.locations:
            shards = [
                replace(
                    shard, data_set="" if reading is source else key.removesuffix(".path").partition(".")[2]
                )
                for key, location, reading in source.training_places()
                for shard in find_shards(location, reading, "train")
            ]
        elif corpus:
            shards = find_shards(str(corpus.absolute()), source, "train")
        elif default:
            shards = default
        elif source.fallback:
            shards = find_shards(source.fallback.path, source.fallback, "train")
            reads_fallback = True
        elif source.val_dir:
            shards = []
        else:
            raise WorkloadError(
                "there is no data. Set train_dir, or put a stage that makes some before this one."
            )
        if source.val_dir:
            shards = [shard for shard in shards if shard.split == "train"]
            shards += find_shards(source.val_dir, source, "validation")
        allowed = source.allowed_loss(reads_fallback=reads_fallback)
        return cls(shards, source.val_share, source.skip_broken_lines, shape, max_lost_share=allowed)

    def train(self) -> Iterator[Record]:
        return self._side("train")

    def validation(self) -> Iterator[Record]:
        """Yields the validation records. There are none only if `val_share` is 0 or all records are equal."""
        return self._side("validation")

    def __iter__(self) -> Iterator[Record]:
        """Yields the records of both splits lazily, which suits a look at the first few."""
        return itertools.chain.from_iterable(map(self.read, self.shards))

    def divide(self, shard: Shard) -> Iterator[tuple[Split, Record]]:
        """Yields the shard's records, each with its split. Equal texts share a split, whatever their shard."""
        return ((self._side_of(record, shard), record) for record in self.read(shard))

    def entries(self, account: Account, only: Split | None = None) -> Iterator[Entry]:
        """Yields both splits in one pass, or `only` one. The caller must keep, cut or drop each entry in `account`.

        A record that validation files repeat from the training data is dropped from them.
        """
        found, repeated = set[Split](), set[float]()
        held_out = set[float]() if only else self._validation_draws()
        for shard in sorted(self.shards, key=lambda shard: shard.split == "validation"):
            if only in (None, shard.split) or self.threshold:
                for entry in self.entries_of(shard, account, only):
                    found.add(entry.side)
                    if entry.side == "train" and held_out and (draw := _draw(entry.record)) in held_out:
                        repeated.add(draw)
                    if entry.side == "validation" and repeated and _draw(entry.record) in repeated:
                        account.drop(entry, ALSO_TRAINED_ON)
                    else:
                        yield entry
        for side in (only,) if only else SPLITS:
            if side not in found:
                self._refuse_empty(side)

    def entries_of(self, shard: Shard, account: Account, only: Split | None = None) -> Iterator[Entry]:
        """Yields one shard's entries. A broken line that may be skipped is dropped in `account` instead."""
        file, is_validation = str(shard), shard.split == "validation"
        for number, (line, record) in enumerate(self._numbered(shard), 1):
            if isinstance(record, Broken):
                if only in (None, shard.split):
                    account.read(entry := Entry({}, shard.split, file, line, is_validation))
                    account.drop(entry, BROKEN)
            elif only in (None, side := self._side_of(record, shard)):
                account.read(entry := Entry(record, side, file, line, is_validation, number, shard.data_set))
                yield entry

    def only(self, shard: Shard) -> "Records":
        """Returns the records of one shard, for a worker. They are split just as they are in the whole."""
        part = Records([shard], self.val_share, self.skip_broken_lines, self.shape)
        part.threshold = self.threshold
        return part

    def identity(self, shard: Shard) -> object:
        """Returns JSON that changes whenever the shard's records or their splits may have changed."""
        unset = {name for name in ("ignore_columns", "format") if not getattr(shard.reading, name)}
        reading = shard.reading.model_dump(mode="json", include=set(Reading.model_fields) - unset)
        stat = os.stat(shard.location) if os.path.isfile(shard.location) else None
        return [str(shard), shard.split, reading, self.threshold, stat and (stat.st_size, stat.st_mtime_ns)]

    def read(self, shard: Shard) -> Iterator[Record]:
        return (record for _, record in self._numbered(shard) if not isinstance(record, Broken))

    def _numbered(self, shard: Shard) -> Iterator[tuple[int, Record | Broken]]:
        good = skipped = 0
        first_problem = ""
        for number, row in shard.rows():
            try:
                record = self._record(row, shard.reading)
            except WorkloadError as error:
                raise WorkloadError(f"{shard}, line {number}: {error}") from None
            if not isinstance(record, Broken):
                good += 1
                yield number, record
                continue
            problem = f"{shard}, line {number}: {record.problem}."
            if not self.skip_broken_lines:
                raise WorkloadError(
                    f"{problem} If only a few lines are so, skip_broken_lines=true skips and counts them."
                )
            skipped += 1
            first_problem = first_problem or problem
            if skipped <= _SKIPS_SHOWN and str(shard) not in self.skipped:
                print(f"skipped {problem}", file=sys.stderr)
            yield number, record
        if skipped and not good:
            raise WorkloadError(f"every line of {shard} is broken. The first: {first_problem}")
        if skipped and str(shard) not in self.skipped:
            self.skipped[str(shard)] = skipped
            print(f"{shard}: skipped {skipped} of {good + skipped} records as broken", file=sys.stderr)

    @cached_property
    def threshold(self) -> float:
        """Returns the draw below which a record is held out. Small data gets its exact share, and at least one."""
        if not self.val_share or any(shard.split == "validation" for shard in self.shards):
            return 0.0
        limit = int(min(_SAFE_HELD_OUT / self.val_share, _MOST_LOOKED_AHEAD))
        first = [_draw(record) for record in itertools.islice(self, limit)]
        draws = sorted(set(first))
        if len(draws) < 2:
            return self.val_share if len(first) == limit else 0.0
        if len(first) == limit:
            return max(self.val_share, draws[1])
        return draws[min(max(1, round(len(draws) * self.val_share)), len(draws) - 1)]

    def _validation_draws(self) -> set[float]:
        files = [shard for shard in self.shards if shard.split == "validation"]
        if len(files) == len(self.shards):
            return set()
        records = itertools.chain.from_iterable(map(self.read, files))
        return set(map(_draw, itertools.islice(records, self.most_compared)))

    def _side_of(self, record: Record, shard: Shard) -> Split:
        return "validation" if self.threshold and _draw(record) < self.threshold else shard.split

    def _side(self, wanted: Split) -> Iterator[Record]:
        found = False
        for shard in self.shards:
            if shard.split == wanted or self.threshold:
                for side, record in self.divide(shard):
                    if side == wanted:
                        found = True
                        yield record
        if not found:
            self._refuse_empty(wanted)

    def _refuse_empty(self, side: Split) -> None:
        if empty := [str(shard) for shard in self.shards if shard.split == side]:
            raise WorkloadError(f"there are no records in {', '.join(empty[:3])}.")

    def _record(self, row: object, reading: Reading) -> Record | Broken:
        if isinstance(row, Broken):
            return row
        if not isinstance(row, dict):
            return Broken('not an object such as {"text": "..."}')
        # Of `Text` and `text`, the second is ours, and the first keeps its name.
        record = {
            name if column_name(name) in row else column_name(name): value for name, value in row.items()
        }
        for name in reading.ignore_columns:
            record.pop(column_name(name), None)
        if self.shape:
            require_text_columns(record, set(map(column_name, reading.columns.values())))
        if columns := reading.columns:
            renames = {column_name(target): column_name(source) for target, source in columns.items()}
            # An earlier stage may have renamed the columns already.
            if missing := [
                source for target, source in renames.items() if source not in record and target not in record
            ]:
                return Broken(
                    f"`columns` names {missing[0]!r}, but there are only {', '.join(map(repr, record))}"
                )
            renamed = {target: record[source] for target, source in renames.items() if source in record}
            record = {name: value for name, value in record.items() if name not in renames.values()} | renamed
        try:
            return self.shape(record) if self.shape else record
        except ValueError as error:
            return Broken(str(error).rstrip("."))


def _draw(record: Record) -> float:
    """Returns a number in [0, 1) that depends only on the record's content."""
    text = record.get("text")
    content = text if isinstance(text, str) else json.dumps(record, sort_keys=True, default=str)
    digest = hashlib.blake2b(content.encode(errors="surrogatepass"), digest_size=6).digest()
    return int.from_bytes(digest) / 2**48
