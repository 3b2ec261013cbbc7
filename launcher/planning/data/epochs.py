"""Estimates the examples in an epoch, from a sample of local data and the sizes of its files."""

import bisect
import io
import math
import os
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from launcher.planning.data.counting import can_be_sampled, count_records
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
_PACKED_EXAMPLES = 2048
_POOL = 128
_FROM_A_SAMPLE = 1.1
_BY_THE_HELD_OUT = 1.02
"""Chance decides which records are held out."""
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
    """An example has at most this many tokens, before any that are sampled."""
    concatenates: bool
    fills_rows: bool
    """If true, the steps are counted in tokens."""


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
    width: int
    has_labels: bool = False

    @cached_property
    def mean(self) -> float:
        return sum(self.lengths) / len(self.lengths)

    @cached_property
    def attended(self) -> float:
        """Returns the mean length of the example that a token lies in."""
        return sum(length * length for length in self.lengths) / sum(self.lengths)

    def filled_share(self, width: int) -> float:
        return _filled_share(self.lengths, width)


@lru_cache(64)
def _filled_share(lengths: tuple[float, ...], width: int) -> float:
    """Packs as the trainer's RowPlan, which needs NumPy: the oldest example, then the longest ones that fit."""
    draws, waiting, by_length = random.Random(0), dict[int, float](), list[tuple[float, int]]()
    drawn, rows, tokens, room = 0, 0, 0.0, 0.0
    while True:
        while len(waiting) < _POOL:
            waiting[drawn := drawn + 1] = draws.choice(lengths)
            bisect.insort(by_length, (waiting[drawn], drawn))
        if place := bisect.bisect(by_length, (room, math.inf)):
            number = by_length[place - 1][1]
        elif drawn > _PACKED_EXAMPLES:
            return min(1.0, tokens / (rows * width))
        else:
            number, rows, room = next(iter(waiting)), rows + 1, width
        by_length.remove((length := waiting.pop(number), number))
        room, tokens = room - length, tokens + length


@dataclass(frozen=True)
class _Part:
    """Holds a sample of one data set."""

    records: list[Record]
    count: float
    held_out: float
    is_whole: bool
    is_counted: bool
    stretch: float = 1.0


RatesFor = Callable[[Sequence[str], bool], TokenRates]
"""Finds the rates for these texts, given whether the steps depend on them."""


def epoch_of(reader: Reader, room: int, rates_for: RatesFor) -> Epoch:
    """Reads about `room` characters, and never the network."""
    try:
        # The readers' remarks belong in the job's log.
        with redirect_stderr(io.StringIO()):
            if (folder := reader.source.train_dir) and is_prepared(folder):
                return _prepared(folder, reader.width)
            return _of_parts(_parts(reader, room), reader, rates_for)
    except UnreadableDataError:
        raise
    except ImportError as error:
        raise UnreadableDataError(f"reading the data needs {error.name}") from None
    # Each decompressor has its own type of error. The check of the data, or the job, names the fault.
    except Exception:
        raise UnreadableDataError("the data cannot be read") from None


def _of_parts(parts: dict[str, _Part], reader: Reader, rates_for: RatesFor) -> Epoch:
    sample = [record for part in parts.values() for record in part.records]
    has_labels = reader.shape == "example" and any("label" in record for record in sample)
    documents = [record["text"].encode(errors="replace") for record in sample if _is_document(record, reader)]
    has_windows = any(reader.concatenates or len(text) >= reader.width for text in documents)
    tokens_matter = has_windows or (reader.fills_rows and not has_labels)
    rates = rates_for(
        [text for record in sample for text in _sequence(record, reader.shape)[0]], tokens_matter
    )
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
    is_counted = all(part.is_counted for part in parts.values())
    if is_counted:
        doubt = Range.around(1, min(doubt.high, _BY_THE_HELD_OUT))
    # A record that is near the width by this count may be beyond it by the job's, and dropped.
    near_the_width = sum(length > reader.width / 2 for length in pooled) / len(pooled)
    doubt *= Range(1 - min(near_the_width, reader.source.allowed_loss(), 0.9), 1, 1)
    records = round(sum(part.count + part.held_out for part in parts.values()))
    amount = f"{records:,}" if is_counted else f"about {round(records, 3 - len(str(records))):,}"
    guessed = ", whose tokens are guessed from their bytes" if tokens_matter and not rates.is_measured else ""
    return Epoch(
        sum(drawn.values()),
        sum(sizes[name] * part.held_out / part.count for name, part in parts.items()),
        tuple(random.Random(0).choices(pooled, weights, k=len(pooled)) if mixture else pooled),
        of_tokens if has_windows else doubt,
        of_tokens,
        f"{amount} records{guessed}",
        reader.width,
        has_labels,
    )


def _prepared(folder: str, width: int) -> Epoch:
    dataset, exact = PreparedDataset.load(folder), Range.around(1)
    train, held_out = (len(dataset.split(side, width)) for side in ("train", "validation"))
    if not train:
        raise UnreadableDataError("the data does not fill one sequence")
    return Epoch(train, held_out, (width,), exact, exact, f"{train:,} prepared sequences", width)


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
        if not (shard.location.startswith(PREFIX) or can_be_sampled(shard.location, room)):
            raise UnreadableDataError(f"{os.path.basename(shard.location)} can only be read whole")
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
