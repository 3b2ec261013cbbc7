"""Estimates the examples in an epoch, from a sample of local data and the sizes of its files."""

import bisect
import io
import itertools
import math
import os
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass, replace

from launcher.planning.data.counting import count_records
from launcher.planning.data.token_counts import TokenRates
from launcher.settings.builtin_data import PREFIX
from launcher.settings.data_source import DataSource
from launcher.workloads.data import folders
from launcher.workloads.data.cells import texts_in
from launcher.workloads.data.prepared import PreparedDataset, is_prepared
from launcher.workloads.data.records import Record, Records
from launcher.workloads.data.shapes import flaw_of, shape_named
from launcher.workloads.data.shards import Shard
from launcher.workloads.stage_run import WorkloadError
from validations.forecast import Range

_RECORD_COST = 256
"""Reading a record takes as long as this many characters do."""
_MOST_FILES = 20_000
_FEWEST_FILES = 4
_PACKED_EXAMPLES = 1024
_POOL = 128
_FROM_A_SAMPLE = 1.1
_WITH_A_TOKENIZER = 1.05
_WITHOUT_A_TOKENIZER = Range(0.75, 1, 1.5)


class UnreadableDataError(Exception):
    """The message says why the data's size cannot be told here."""


@dataclass(frozen=True)
class Reader:
    """Holds what turns a stage's records into examples."""

    source: DataSource
    shape: str
    as_chat: bool | None
    width: int
    concatenates: bool


@dataclass(frozen=True)
class Epoch:
    examples: float
    held_out: float
    lengths: tuple[float, ...]
    """These are the tokens of a sample of the examples. Of a pair, it is the longer side's."""
    doubt_of_examples: Range
    doubt_of_tokens: Range
    """These two are factors around 1."""
    basis: str
    has_labels: bool = False
    counts_tokens: bool = False
    """If true, the number of examples depends on the tokenizer, as that of windows of text does."""

    @property
    def mean(self) -> float:
        return statistics.fmean(self.lengths)

    def filled_share(self, width: int) -> float:
        """Returns how full rows get, if each opens with the next example and takes the longest ones that fit."""
        order = random.Random(0).choices(self.lengths, k=_PACKED_EXAMPLES + _POOL)
        waiting, pool = dict(enumerate(order[:_POOL])), sorted(zip(order, range(_POOL), strict=False))
        coming, rows, tokens = iter(range(_POOL, len(order))), 0, 0.0
        while len(waiting) == _POOL:
            rows, room, number = rows + 1, float(width), next(iter(waiting))
            while True:
                pool.remove((length := waiting.pop(number), number))
                room, tokens = room - length, tokens + length
                for new in itertools.islice(coming, 1):
                    waiting[new] = order[new]
                    bisect.insort(pool, (order[new], new))
                if not (place := bisect.bisect(pool, (room, math.inf))):
                    break
                number = pool[place - 1][1]
            if room > 0 and not pool:
                return 1.0
        return min(1.0, tokens / (rows * width))


@dataclass(frozen=True)
class _Part:
    """Holds a sample of one data set."""

    records: list[Record]
    count: float
    held_out: float
    is_whole: bool
    is_counted: bool
    stretch: float = 1.0


def epoch_of(reader: Reader, room: int, rates_for: Callable[[Sequence[str]], TokenRates]) -> Epoch:
    """Reads about `room` characters, and never the network."""
    try:
        # The readers' remarks belong in the job's log.
        with redirect_stderr(io.StringIO()):
            if (folder := reader.source.train_dir) and is_prepared(folder):
                return _prepared(folder, reader.width)
            parts = _parts(reader, room)
    except ImportError as error:
        raise UnreadableDataError(f"reading the data needs {error.name}") from None
    except (WorkloadError, OSError, ValueError, LookupError):
        raise UnreadableDataError("the data cannot be read") from None
    sample = [record for part in parts.values() for record in part.records]
    rates = rates_for([text for record in sample for text in _sequence(record, reader.shape)[0]])
    lengths = {name: list(_lengths(part, reader, rates)) for name, part in parts.items()}
    if not all(lengths.values()):
        raise UnreadableDataError("the start of the data gives no example")
    sizes = {name: _examples(parts[name], own, reader) for name, own in lengths.items()}
    mixture = getattr(reader.source, "mixture", {})
    scale = max((sizes[name] / part.weight for name, part in mixture.items() if part.weight), default=0)
    drawn = {name: round(scale * mixture[name].weight) if scale else size for name, size in sizes.items()}
    shown = {name: _windows(own, parts[name], reader) for name, own in lengths.items()}
    weights = [drawn[name] / len(own) for name, own in shown.items() for _ in own]
    pooled = [length for own in shown.values() for length in own]
    doubt = Range.around(1, 1 if all(part.is_whole for part in parts.values()) else _FROM_A_SAMPLE)
    of_tokens = doubt * (Range.around(1, _WITH_A_TOKENIZER) if rates.is_measured else _WITHOUT_A_TOKENIZER)
    documents = [record["text"] for record in sample if _is_document(record, reader)]
    counts_tokens = any(reader.concatenates or len(text) > reader.width for text in documents)
    is_counted = all(part.is_counted for part in parts.values())
    records = f"{'' if is_counted else 'about '}{round(sum(p.count + p.held_out for p in parts.values())):,}"
    return Epoch(
        sum(drawn.values()),
        sum(sizes[name] * part.held_out / part.count for name, part in parts.items()),
        tuple(random.Random(0).choices(pooled, weights, k=len(pooled)) if mixture else pooled),
        of_tokens if counts_tokens else Range.around(1, min(doubt.high, 1.02)) if is_counted else doubt,
        of_tokens,
        f"{records} records",
        has_labels=reader.shape == "example" and "label" in sample[0],
        counts_tokens=counts_tokens,
    )


def _prepared(folder: str, width: int) -> Epoch:
    dataset, exact = PreparedDataset.load(folder), Range.around(1)
    train, held_out = (len(dataset.split(side, width)) for side in ("train", "validation"))
    if not train:
        raise UnreadableDataError("the data does not fill one sequence")
    return Epoch(train, held_out, (width,), exact, exact, f"{train:,} prepared sequences")


def _parts(reader: Reader, room: int) -> dict[str, _Part]:
    source = reader.source
    for place in source.locations or [source.fallback.path if source.fallback else ""]:
        _require_local(place)
    has_validation = bool(source.val_dir)
    try:
        _require_local(source.val_dir or PREFIX)
    except UnreadableDataError:
        source = source.model_copy(update={"val_dir": None, "val_share": 0})
    records = Records.open(source, shape=shape_named(reader.shape, as_chat=bool(reader.as_chat)))
    held_out = [shard for shard in records.shards if shard.split == "validation"]
    share = 0 if has_validation or held_out else source.val_share
    groups: dict[str, list[Shard]] = {}
    for shard in records.shards:
        if shard.split == "train":
            groups.setdefault(shard.data_set, []).append(shard)
    parts = {name: _sample(records, shards, room // len(groups), share) for name, shards in groups.items()}
    if share and all(part.is_whole for part in parts.values()):
        for name, shards in groups.items():
            own = [record for shard in shards for side, record in records.divide(shard) if side == "train"]
            parts[name] = _Part(own, len(own), len(parts[name].records) - len(own), True, True)
    if held_out:
        name, first = next(iter(parts)), count_records(held_out[0], room // 4).records
        parts[name] = replace(parts[name], held_out=first * _size(held_out) / _size(held_out[:1]))
    return parts


def _require_local(place: str) -> None:
    if place.startswith(PREFIX) or os.path.isfile(place):
        return
    try:
        if place.startswith("/") and not is_prepared(place) and folders.divide(place, "train", _MOST_FILES):
            return
    except folders.TooManyFilesError:
        raise UnreadableDataError(f"the data has over {_MOST_FILES:,} files") from None
    except WorkloadError:
        if os.path.exists(place):
            raise UnreadableDataError("the data cannot be read") from None
    raise UnreadableDataError("the data is not on this machine")


def _size(shards: Sequence[Shard]) -> int:
    return max(1, sum(os.path.getsize(one.location) for one in shards if one.location.startswith("/")))


def _sample(records: Records, shards: list[Shard], room: int, held_out_share: float) -> _Part:
    """Reads the starts of files that are drawn at random. The others count by their size."""
    sample, read, left = list[Record](), list[Shard](), room
    count, stretched, is_whole, is_counted = 0.0, 0.0, True, True
    each = room // min(len(shards), _FEWEST_FILES)
    for shard in random.Random(0).sample(shards, len(shards)):
        if left <= 0:
            break
        if not (shard.location.startswith(PREFIX) or os.path.isfile(shard.location)):
            raise UnreadableDataError("the data is not in plain files")
        own, before, stop = 0.0, len(sample), left - each
        for record in records.read(shard):
            sample.append(record)
            if (left := left - _RECORD_COST - sum(map(len, texts_in(record)))) <= stop:
                found = count_records(shard, each)
                own, stretched = found.records, stretched + found.records * (found.stretch - 1)
                is_whole, is_counted = False, is_counted and found.is_exact
                break
        count, left = count + (own or len(sample) - before), left - _RECORD_COST
        read.append(shard)
    is_all = len(read) == len(shards)
    total = count * _size(shards) / _size(read)
    return _Part(
        sample,
        total * (1 - held_out_share),
        total * held_out_share,
        is_whole and is_all,
        is_counted and is_all,
        1 + stretched / max(1, count),
    )


def _is_document(record: Record, reader: Reader) -> bool:
    return reader.shape in ("example", "text") and "text" in record and "label" not in record


def _sequence(record: Record, shape: str) -> tuple[list[str], int]:
    """Returns the texts of the record's longest sequence, and its turns, which are 0 unless it is a chat."""
    if shape == "pair":
        dialogue = max(record["chosen"], record["rejected"], key=lambda side: len(str(side)))
    elif shape == "prompt":
        dialogue = record["prompt"]
    elif "text" in record:
        return [record["text"] + record.get("text_pair", "")], 0
    else:
        dialogue = record.get("messages") or record["prompt"] + record["completion"]
    context = list(texts_in([record.get(name) for name in ("system", "input", "tools")]))
    if isinstance(dialogue, str):
        return [*context, dialogue], 0
    turns = [{name: value for name, value in turn.items() if name != "role"} for turn in dialogue]
    return [*context, *texts_in(turns)], len(turns)


def _lengths(part: _Part, reader: Reader, rates: TokenRates) -> Iterator[float]:
    """Yields the tokens of each record that is not dropped. Documents keep their whole length."""
    writes_chats = rates.writes_chats if reader.as_chat is None else reader.as_chat
    for record in part.records:
        shaped = {"text": record["text"]} if reader.shape == "text" else record
        if not flaw_of(shaped, "example" if reader.shape == "text" else reader.shape):
            texts, turns = _sequence(shaped, reader.shape)
            turns = turns or (2 if writes_chats and "text" not in shaped else 0)
            tokens = sum(len(text.encode(errors="replace")) for text in texts) * rates.a_byte * part.stretch
            tokens = max(2, tokens + (rates.a_chat + rates.a_turn * turns if turns else 1))
            yield tokens if _is_document(shaped, reader) else min(tokens, reader.width)


def _joins(part: _Part, reader: Reader) -> bool:
    return reader.shape == "text" or (reader.concatenates and _is_document(part.records[0], reader))


def _examples(part: _Part, lengths: list[float], reader: Reader) -> float:
    windows = (length / reader.width for length in lengths)
    in_sample = sum(windows if _joins(part, reader) else map(math.ceil, windows))
    return max(1, in_sample * part.count / len(part.records))


def _windows(lengths: list[float], part: _Part, reader: Reader) -> list[float]:
    """Returns the lengths of examples, once documents are joined or cut."""
    if _joins(part, reader):
        return [reader.width]
    pieces = (divmod(length, reader.width) for length in lengths)
    return [one for full, rest in pieces for one in (*[reader.width] * int(full), rest) if one]
