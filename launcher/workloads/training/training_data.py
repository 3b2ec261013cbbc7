"""Loads the stage's examples and their tokenizer. Records are tokenized once, into files that all ranks map."""

import hashlib
import itertools
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from launcher.agent.files import atomic_file, write_json
from launcher.agent.records import warn
from launcher.settings.builtin_data import PREFIX
from launcher.settings.data_source import is_hub_name
from launcher.workloads import models
from launcher.workloads.data.account import Account
from launcher.workloads.data.prepared import PreparedDataset, is_prepared
from launcher.workloads.data.records import Record, Records
from launcher.workloads.data.shapes import as_example
from launcher.workloads.data.shards import SPLITS, Shard, Split
from launcher.workloads.data.tokenizer import train_tokenizer
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.training.data_order import Examples
from launcher.workloads.training.data_record import DataRecord
from launcher.workloads.training.examples import Encoder, Example
from launcher.workloads.training.starting_model import StartingModel
from launcher.workloads.training.width import width_of

_TOKENIZER_TEXTS = 200_000
_SENTINELS = 100
_ROWS_AT_ONCE = 4096
_SCHEMA = pa.schema([("input_ids", pa.list_(pa.int32())), ("labels", pa.list_(pa.int32()))])


@dataclass(frozen=True)
class TokenizedData:
    tokenizer: Any
    train: Examples
    validation: Examples | None


class ExampleFile:
    """Keeps examples in an Arrow file, and reads each only when it is asked for."""

    def __init__(self, path: Path) -> None:
        self._table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()

    def __len__(self) -> int:
        return int(self._table.num_rows)

    def __getitem__(self, index: int) -> Example:
        cells = {name: self._table[name][index] for name in _SCHEMA.names}
        return {name: cell.values.to_numpy().tolist() for name, cell in cells.items() if cell.is_valid}

    @staticmethod
    @contextmanager
    def writing(path: Path) -> Iterator[Callable[[Example], None]]:
        """Gives the function that adds an example. The file appears once the block has ended."""
        rows: list[Example] = []
        with atomic_file(path, parents=True) as file, pa.ipc.new_file(file, _SCHEMA) as writer:

            def add(example: Example) -> None:
                rows.append(example)
                if len(rows) == _ROWS_AT_ONCE:
                    writer.write_batch(pa.RecordBatch.from_pylist(rows, _SCHEMA))
                    rows.clear()

            yield add
            if rows:
                writer.write_batch(pa.RecordBatch.from_pylist(rows, _SCHEMA))


@dataclass(frozen=True)
class _TokenCache:
    """Caches the examples of raw records in a folder, with the account of how they were made."""

    start: StartingModel
    folder: Path
    width: int
    tokenizer: Any | None
    """It is None if the stage trains its own."""

    @property
    def _notes_file(self) -> Path:
        return self.folder / "notes.json"

    def notes(self) -> dict[str, Any]:
        """Returns the cache's notes, which are empty unless the folder is complete."""
        return dict(json.loads(self._notes_file.read_bytes())) if self._notes_file.exists() else {}

    def examples(self, side: Split) -> ExampleFile:
        return ExampleFile(self.folder / f"{side}.arrow")

    def encoder(self) -> Encoder:
        tokenizer = self.tokenizer or models.load_tokenizer(self.folder / "tokenizer")
        return Encoder.of(self.start.settings, tokenizer, self.start.kind, self.width)

    def refresh(self, records: Records, record: DataRecord) -> Account:
        """Tokenizes the records, unless it is sure that they are the ones whose tokens are here."""
        stamps: list[object] = [_stamp(shard, record) for shard in records.shards]
        if self.tokenizer is not None:
            stamps.append([len(self.tokenizer), self.tokenizer.chat_template])
        notes = self.notes()
        if None not in stamps and notes.get("stamps") == stamps:
            return Account.load(notes["account"])
        try:
            return self._fill(records, record.checkpoint, stamps)
        except WorkloadError as error:
            kept = self.notes().get("account")
            if None not in stamps or not kept or kept["identity"] != record.trained_on.get("identity"):
                raise
            # A signed address expires, and the run should not end with it.
            warn(f"going on with the tokens that the checkpoint was trained on, since {error}")
            return Account.load(kept)

    def _fill(self, records: Records, checkpoint: Path | None, stamps: list[object]) -> Account:
        if self.tokenizer is None:
            self._make_tokenizer(records, checkpoint)
        encoder, account = self.encoder(), Account()
        with ExitStack() as stack:
            add = {s: stack.enter_context(ExampleFile.writing(self.folder / f"{s}.arrow")) for s in SPLITS}
            for side, example in encoder.accounted(records.entries(account), account):
                add[side](example)
            self._notes_file.unlink(missing_ok=True)
        template = encoder.tokenizer.chat_template
        write_json(
            self._notes_file, {"stamps": stamps, "account": account.saved(), "chat_template": template}
        )
        return account

    def _make_tokenizer(self, records: Records, checkpoint: Path | None) -> None:
        folder = self.folder / "tokenizer"
        shutil.rmtree(folder, ignore_errors=True)
        if checkpoint:
            models.load_tokenizer(checkpoint).save_pretrained(folder)
            return
        self._notes_file.unlink(missing_ok=True)
        texts = itertools.islice(_texts(records.train()), _TOKENIZER_TEXTS)
        sentinels = _SENTINELS if self.start.kind is models.Kind.SEQ2SEQ else 0
        train_tokenizer(texts, self.start.config.vocab_size, folder, sentinels=sentinels)


def load_data(start: StartingModel, *, validates: bool = True, is_settled: bool = False) -> TokenizedData:
    """Loads `train_dir`, else an earlier stage's output, else the fallback. All ranks must call it.

    `is_settled` says that another process of this attempt has made this call already.
    """
    source, run, world = start.settings.data, start.session.run, start.session.world
    places: dict[Split, Any] = {"train": source.train_dir or run.input("data"), "validation": source.val_dir}
    prepared = {side: PreparedDataset.load(at) for side, at in places.items() if at and is_prepared(at)}
    tokenizer = start.own_tokenizer()
    if tokenizer is None and prepared:
        tokenizer = models.load_tokenizer(next(iter(prepared.values())).tokenizer_dir)
    for dataset in prepared.values():
        _require_same_vocabulary(dataset, models.load_tokenizer(dataset.tokenizer_dir), tokenizer)
    width = context_width(start, prepared.get("train"))
    cache = _TokenCache(start, run.folder / "tokens" / _fingerprint(start, width), width, tokenizer)
    if not is_settled:
        world.on_writers(lambda: _settle(cache, prepared, validates))

    encoder = cache.encoder()
    # A tokenizer with no chat template gets one when it meets a chat, and the model must be saved with it.
    encoder.tokenizer.chat_template = encoder.tokenizer.chat_template or cache.notes().get("chat_template")
    if "train" in prepared and not source.val_dir:
        prepared["validation"] = prepared["train"]
    train, validation = (
        prepared[side].split(side, encoder.window) if side in prepared else cache.examples(side)
        for side in SPLITS
    )
    if not len(train):
        raise WorkloadError(f"the data gives no training example of up to {width} tokens. Check model.data.")
    held_out = len(validation) if validates and run.settings.trainer.limit_val_batches != 0 else 0
    world.print(f"{len(train)} training and {held_out} validation examples of up to {width} tokens")
    return TokenizedData(encoder.tokenizer, train, validation if held_out else None)


def _settle(cache: _TokenCache, prepared: dict[Split, PreparedDataset], validates: bool) -> None:
    """Tokenizes what is raw, and accounts for all of the data."""
    source, record = cache.start.settings.data, DataRecord.of(cache.start)
    raw, share = Account(), 1.0
    if records := _raw_records(cache.start, prepared):
        raw = cache.refresh(record.pin(records, record.resolve(records)), record)
        share = records.max_lost_share
    parts = [dataset.account() for side, dataset in prepared.items() if side == "train"]
    if "validation" in prepared and source.val_dir != str(getattr(prepared.get("train"), "folder", "")):
        whole = prepared["validation"].account()
        parts.append(Account.total([Account(whole.held_out, held_out=whole.held_out)], whole.identity))
    record.settle(raw, share, validates=validates, settled_earlier=parts)


def _raw_records(start: StartingModel, prepared: dict[Split, PreparedDataset]) -> Records | None:
    source, earlier = start.settings.data, start.session.run.input("data")
    if "train" in prepared:
        if not source.val_dir or "validation" in prepared:
            return None
        source, earlier = source.model_copy(update={"train_dir": None, "fallback": None}), None
    if "validation" not in prepared:
        return Records.open(source, earlier, shape=as_example)
    records = Records.open(
        source.model_copy(update={"val_dir": None, "val_share": 0}), earlier, shape=as_example
    )
    records.shards = [shard for shard in records.shards if shard.split == "train"]
    return records


def _stamp(shard: Shard, record: DataRecord) -> list[object] | None:
    """Returns what is sure to change when the shard's records do, or None if only reading them can tell."""
    if shard.location.startswith(PREFIX):
        return [str(shard), sys.version]
    if is_hub_name(shard.location):
        is_pinned = shard.reading.revision in record.commits.values()
        return [str(shard), shard.split, shard.reading.revision] if is_pinned else None
    if not os.path.isfile(shard.location):
        return None
    # The time of the last change to the inode moves even when a copy restores the file's own time.
    stat = os.stat(shard.location)
    return [str(shard), shard.split, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def context_width(start: StartingModel, prepared: PreparedDataset | None) -> int:
    return width_of(start.settings, start.config, prepared.sequence_length if prepared else None)


def _fingerprint(start: StartingModel, width: int) -> str:
    """Hashes all settings that shape the tokens, since a run can be resumed with others."""
    shaping = start.settings.model_dump_json(
        include={"data", "tokenizer", "revision", "architecture", "do_finetune"},
        exclude={"data": {"max_lost_share", "packing"}},
    )
    return hashlib.sha256(f"{shaping} {start.source} {width}".encode()).hexdigest()[:12]


def _texts(records: Iterable[Record]) -> Iterator[str]:
    for record in records:
        yield from (
            (turn["content"] for turn in record["messages"]) if "messages" in record else record.values()
        )


def _require_same_vocabulary(prepared: PreparedDataset, theirs: Any, ours: Any) -> None:
    if not theirs.get_vocab().items() <= ours.get_vocab().items():
        raise WorkloadError(
            f"{prepared.folder} was tokenized with another tokenizer than the model's. "
            "Prepare it with the model's, or give raw data in model.data.train_dir."
        )
