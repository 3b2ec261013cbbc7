"""Loads a supervised stage's examples and their tokenizer, from prepared data or from raw records."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from launcher.agent.records import warn
from launcher.workloads import models
from launcher.workloads.data.account import Account
from launcher.workloads.data.prepared import PreparedDataset, is_prepared
from launcher.workloads.data.records import Record, Records
from launcher.workloads.data.shapes import as_example
from launcher.workloads.data.shards import SPLITS, Split
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.tokens.examples import Encoder
from launcher.workloads.tokens.labels import Labels
from launcher.workloads.tokens.prompting import Prompting
from launcher.workloads.training import earlier_tokens
from launcher.workloads.training.data_order import Examples
from launcher.workloads.training.data_record import DataRecord
from launcher.workloads.training.example_file import ExampleFile
from launcher.workloads.training.mixture import mixed
from launcher.workloads.training.starting_model import StartingModel
from launcher.workloads.training.token_cache import TokenCache
from launcher.workloads.training.width import width_of


@dataclass(frozen=True)
class TokenizedData:
    tokenizer: Any
    train: Examples
    validation: Examples | None
    labels: Labels | None = None
    """With these, the stage trains a classifier."""
    width: int = 0
    """No example has more tokens."""


def load_data(start: StartingModel, *, validates: bool = True, is_settled: bool = False) -> TokenizedData:
    """Loads the user's data, else an earlier stage's output, else the fallback. All ranks must call it.

    `is_settled` says that another process of this attempt has made this call already.
    """
    source, run, world = start.settings.data, start.session.run, start.session.world
    places: dict[Split, Any] = {"train": source.train_dir or run.input("data"), "validation": source.val_dir}
    prepared = {side: PreparedDataset.load(at) for side, at in places.items() if at and is_prepared(at)}
    if found := [name for name, part in source.mixture.items() if is_prepared(part.path)]:
        raise WorkloadError(f"model.data.mixture.{found[0]} is tokenized already. Name its raw text instead.")
    tokenizer = start.tokenizer
    if tokenizer is None and prepared:
        tokenizer = start.with_own_tokens(models.load_tokenizer(next(iter(prepared.values())).tokenizer_dir))
    for dataset in prepared.values():
        _require_same_vocabulary(dataset, models.load_tokenizer(dataset.tokenizer_dir), tokenizer)
    width, record = context_width(start, prepared.get("train")), DataRecord.of(start)
    stored = earlier_tokens.stored_folder(run.folder, width) if record.has_no_digest else None
    if world.any(stored is None):
        data = _current(TokenCache.of(start, width, tokenizer), prepared, validates, is_settled)
    else:
        assert stored and record.checkpoint
        data = _stored(start, stored, tokenizer or models.load_tokenizer(record.checkpoint), prepared, width)
    if not len(data.train):
        raise WorkloadError(f"the data gives no training example of up to {width} tokens. Check model.data.")
    held_out = len(data.validation or ()) if validates and run.settings.trainer.limit_val_batches != 0 else 0
    world.print(f"{len(data.train)} training and {held_out} validation examples of up to {width} tokens")
    return TokenizedData(
        data.tokenizer, data.train, data.validation if held_out else None, data.labels, width
    )


def _current(
    cache: TokenCache, prepared: dict[Split, PreparedDataset], validates: bool, is_settled: bool
) -> TokenizedData:
    start = cache.start
    if not is_settled:
        start.session.world.on_writers(lambda: _settle(cache, prepared, validates))
    notes, prompting = cache.notes(), Prompting.of(cache.tokenizer(), start.settings.data)
    window = Encoder.of(start.settings, prompting, start.kind, cache.width).window
    prompting.save_in_tokenizer(notes.get("formats", ()), generates=start.kind is models.Kind.CAUSAL)
    if "train" in prepared and not start.settings.data.val_dir:
        prepared["validation"] = prepared["train"]
    train, validation = (
        prepared[side].split(side, window) if side in prepared else cache.examples(side) for side in SPLITS
    )
    labels = Labels(**notes["labels"]) if notes.get("labels") else None
    return TokenizedData(
        prompting.tokenizer, mixed(train, start.settings, notes.get("sizes", {})), validation, labels
    )


def _stored(
    start: StartingModel, folder: Path, tokenizer: Any, prepared: dict[Split, PreparedDataset], width: int
) -> TokenizedData:
    """Takes the tokens that a run of an earlier release began with."""
    prompting, train = Prompting.of(tokenizer), ExampleFile(folder / "train.arrow")
    window = Encoder.of(start.settings, prompting, start.kind, width).window
    prompting.save_in_tokenizer(earlier_tokens.formats_in(train, prompting), generates=False)
    if start.session.world.rank == 0:
        warn(f"going on with the tokens that the run began with, in {folder}. The data is not read again.")
    if "validation" in prepared:
        return TokenizedData(tokenizer, train, prepared["validation"].split("validation", window))
    held_out = folder / "validation.arrow"
    return TokenizedData(tokenizer, train, ExampleFile(held_out) if held_out.exists() else None)


def _settle(cache: TokenCache, prepared: dict[Split, PreparedDataset], validates: bool) -> None:
    """Tokenizes what is raw, and accounts for all of the data."""
    source, record = cache.start.settings.data, DataRecord.of(cache.start)
    record.settled_earlier = [dataset.account() for side, dataset in prepared.items() if side == "train"]
    if "validation" in prepared and source.val_dir != str(getattr(prepared.get("train"), "folder", "")):
        whole = prepared["validation"].account()
        record.settled_earlier.append(
            Account.total([Account(whole.held_out, held_out=whole.held_out)], whole.identity)
        )
    raw, share = Account(), 1.0
    if records := _raw_records(record, prepared):
        raw = cache.refresh(record.pin(records, record.resolve(records)), record)
        share = records.max_lost_share
    record.settle(raw, share, cache.notes().get("tokens", {}), validates=validates)


def _raw_records(record: DataRecord, prepared: dict[Split, PreparedDataset]) -> Records | None:
    source, earlier = record.start.settings.data, record.start.session.run.input("data")
    shape = _without_label if record.has_no_digest else partial(as_example, strict=not record.checkpoint)
    if "train" in prepared:
        if not source.val_dir or "validation" in prepared:
            return None
        return Records.open(source.without_training_data(), shape=shape)
    if "validation" not in prepared:
        return Records.open(source, earlier, shape=shape)
    records = Records.open(source.model_copy(update={"val_dir": None, "val_share": 0}), earlier, shape=shape)
    records.shards = [shard for shard in records.shards if shard.split == "train"]
    return records


def _without_label(record: Record) -> Record:
    """Reads a record for a run that began before labels made a classifier, and while `text` outranked `output`."""
    if "text" in record and not record.keys() & {"messages", "completion"}:
        return as_example({"text": record["text"]})
    return as_example({name: value for name, value in record.items() if name not in ("label", "labels")})


def context_width(start: StartingModel, prepared: PreparedDataset | None) -> int:
    return width_of(start.settings, start.config, prepared.sequence_length if prepared else None)


def _require_same_vocabulary(prepared: PreparedDataset, theirs: Any, ours: Any) -> None:
    if not theirs.get_vocab().items() <= ours.get_vocab().items():
        raise WorkloadError(
            f"{prepared.folder} was tokenized with another tokenizer than the model's. "
            "Prepare it with the model's, or give raw data in model.data.train_dir."
        )
