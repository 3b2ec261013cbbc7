"""Reads the start of a stage's data, and estimates how much there is in all."""

import itertools
import os
from dataclasses import dataclass, field, replace

from launcher.settings.files import formats
from launcher.workloads.data.account import Account, Entry
from launcher.workloads.data.cells import texts_in
from launcher.workloads.data.records import Records
from launcher.workloads.data.shards import Shard

_TOKENIZED_CHARACTERS = 1 << 21
_COUNTED_CHARACTERS = 1 << 24
_RECORD_COST = 256
"""Reading a record takes as long as this many characters do."""


@dataclass
class Sample:
    entries: list[Entry] = field(default_factory=list)
    account: Account = field(default_factory=Account)
    """It has counted the sample's records, and dropped those that reading drops."""
    records: int | None = None
    """This many records are there in all, if that is known or can be estimated."""
    is_estimate: bool = False

    @property
    def is_whole(self) -> bool:
        return self.records == self.account.records and not self.is_estimate

    @property
    def scale(self) -> float:
        return self.records / self.account.records if self.records else 1.0


def samples_of(records: Records) -> list[Sample]:
    """Returns a sample of each data set of a mixture, or a single one."""
    groups = [list(shards) for _, shards in itertools.groupby(records.shards, lambda shard: shard.data_set)]
    return [_sample(records, shards, len(groups)) for shards in groups]


def _sample(whole: Records, shards: list[Shard], parts: int) -> Sample:
    records = replace(whole, shards=shards, most_compared=_RECORD_COST**2)
    records.threshold = whole.threshold
    sample, read, size = Sample(), Account(), 0
    for entry in records.entries(read):
        if size * parts < _TOKENIZED_CHARACTERS:
            sample.entries.append(entry)
        elif not sample.account.records:
            sample.account = Account(read.records - 1)
            for reason in read.reasons.values():
                sample.account.add_reason(reason)
        elif size * parts > _COUNTED_CHARACTERS:
            share = _share_before(entry, shards)
            return replace(sample, records=round(read.records / share) if share else None, is_estimate=True)
        size += _RECORD_COST + sum(map(len, texts_in(entry.record)))
    return replace(sample, account=sample.account if sample.account.records else read, records=read.records)


def _share_before(entry: Entry, shards: list[Shard]) -> float | None:
    """Returns the share of the data's bytes that lie before the entry. It is unknown for streams and archives."""
    files = [shard.location for shard in sorted(shards, key=lambda shard: shard.split == "validation")]
    kind = formats.format_of(entry.file)
    if not all(map(os.path.isfile, files)) or not kind or not entry.file.lower().endswith(kind):
        return None
    if kind == "parquet":
        import pyarrow.parquet

        within = os.path.getsize(entry.file) * entry.line / pyarrow.parquet.read_metadata(entry.file).num_rows
    else:
        with open(entry.file, "rb") as file:
            within = sum(map(len, itertools.islice(file, entry.line - 1)))
    before = sum(map(os.path.getsize, files[: files.index(entry.file)]))
    return (before + within) / sum(map(os.path.getsize, files)) if within else None
