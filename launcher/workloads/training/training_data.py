"""The stage's examples and their tokenizer. Records are tokenized once, into files that all ranks map."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from launcher.stages.training_rules import DEFAULT_WIDTH, check_context_width, position_limit
from launcher.stages.training_settings import PROMPT_METHODS
from launcher.workloads import models
from launcher.workloads.data.atomic import atomic_file
from launcher.workloads.data.prepared import PreparedDataset, is_prepared, train_tokenizer
from launcher.workloads.data.records import Record, Records
from launcher.workloads.data.shapes import as_example
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.training.data_order import Examples
from launcher.workloads.training.examples import Encoder, Example
from launcher.workloads.training.starting_model import StartingModel
from validations.errors import refuse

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
    """Examples in an Arrow file, read only when asked for."""

    def __init__(self, path: Path) -> None:
        self._table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()

    def __len__(self) -> int:
        return int(self._table.num_rows)

    def __getitem__(self, index: int) -> Example:
        cells = {name: self._table[name][index] for name in _SCHEMA.names}
        return {name: cell.values.to_numpy().tolist() for name, cell in cells.items() if cell.is_valid}

    @staticmethod
    def write(path: Path, examples: Iterable[Example]) -> None:
        stream = iter(examples)
        with atomic_file(path) as file, pa.ipc.new_file(file, _SCHEMA) as writer:
            while rows := list(itertools.islice(stream, _ROWS_AT_ONCE)):
                writer.write_batch(pa.RecordBatch.from_pylist(rows, _SCHEMA))


def load_data(start: StartingModel) -> TokenizedData:
    """Collective. From `train_dir`, else an earlier stage's output, else the fallback."""
    source, earlier = start.settings.data, start.session.run.input("data")
    location = source.train_dir or earlier
    prepared = PreparedDataset.load(location) if location and is_prepared(location) else None
    tokenizer = start.own_tokenizer()
    if prepared:
        theirs = models.load_tokenizer(prepared.tokenizer_dir)
        tokenizer = tokenizer or theirs
        _require_same_vocabulary(prepared, theirs, tokenizer)
    width = context_width(start, prepared)
    cache = start.session.run.folder / "tokens" / _fingerprint(start, width)
    if tokenizer is None:
        start.session.world.on_writers(lambda: _train_tokenizer(start, cache / "tokenizer"))
        tokenizer = models.load_tokenizer(cache / "tokenizer")
    concatenate = start.settings.is_new if source.concatenate is None else source.concatenate
    encoder = Encoder(tokenizer, start.kind, width, concatenate, source.loss_on_prompt)

    sides: dict[str, Examples] = {}
    if prepared:
        sides["train"] = prepared.split("train", encoder.window)
        if not source.val_dir:
            sides["validation"] = prepared.split("validation", encoder.window)
    if source.val_dir and is_prepared(source.val_dir):
        held_out = PreparedDataset.load(source.val_dir)
        _require_same_vocabulary(held_out, models.load_tokenizer(held_out.tokenizer_dir), tokenizer)
        sides["validation"] = held_out.split("validation", encoder.window)
    if start.session.run.settings.trainer.limit_val_batches == 0:
        sides["validation"] = []
    for side in (side for side in ("train", "validation") if side not in sides):
        sides[side] = _tokenized(start, encoder, side, cache, has_raw_training=not prepared)
    if not len(sides["train"]):
        raise WorkloadError(f"the data gives no training example of up to {width} tokens. Check model.data.")
    start.session.world.say(
        f"{len(sides['train'])} training and {len(sides['validation'])} validation examples "
        f"of up to {width} tokens"
    )
    return TokenizedData(tokenizer, sides["train"], sides["validation"] if len(sides["validation"]) else None)


def _records(start: StartingModel, has_raw_training: bool = True) -> Records:
    source = start.settings.data
    if not has_raw_training:
        return Records.open(source.model_copy(update={"train_dir": None, "fallback": None}), shape=as_example)
    return Records.open(source, start.session.run.input("data"), shape=as_example)


def _tokenized(
    start: StartingModel, encoder: Encoder, side: str, cache: Path, has_raw_training: bool
) -> ExampleFile:
    path, notes = cache / f"{side}.arrow", cache / f"{side}.json"

    def write() -> None:
        if notes.exists():
            return
        cache.mkdir(parents=True, exist_ok=True)
        records = _records(start, has_raw_training)
        encoder.counts.clear()
        ExampleFile.write(
            path, encoder.examples(records.train() if side == "train" else records.validation())
        )
        with atomic_file(notes) as file:
            template = encoder.tokenizer.chat_template
            file.write(json.dumps({"format": 1, **encoder.counts, "chat_template": template}).encode())

    start.session.world.on_writers(write)
    noted = json.loads(notes.read_text(encoding="utf-8"))
    # A tokenizer with no chat template gets one when it meets a chat, and the model must be saved with it.
    encoder.tokenizer.chat_template = encoder.tokenizer.chat_template or noted["chat_template"]
    if noted.get("truncated") or noted.get("dropped"):
        start.session.world.say(
            f"warning: model.max_context_width={encoder.max_length} cut {noted.get('truncated', 0)} "
            f"{side} records short, and dropped {noted.get('dropped', 0)} that had nothing left to learn"
        )
    return ExampleFile(path)


def context_width(start: StartingModel, prepared: PreparedDataset | None) -> int:
    settings, config = start.settings, start.config.get_text_config().to_dict()
    if start.kind is models.Kind.SEQ2SEQ:
        # T5's positions are relative; its n_positions only records how it was trained.
        config.pop("n_positions", None)
    refuse(check_context_width(settings.max_context_width, config))
    width = settings.max_context_width or (prepared.sequence_length if prepared else DEFAULT_WIDTH)
    # RoBERTa's positions start at 2, and a learned prompt takes positions too.
    taken = 2 * ("roberta" in config["model_type"])
    taken += settings.peft.virtual_tokens * (settings.peft.peft_type in PROMPT_METHODS)
    limit = position_limit(config)
    return width if limit is None else min(width, limit - taken)


def _fingerprint(start: StartingModel, width: int) -> str:
    """Of all that shapes the tokens, since a run can be resumed with other settings."""
    shaping = start.settings.model_dump_json(
        include={"data", "tokenizer", "revision", "architecture", "do_finetune"}
    )
    return hashlib.sha256(f"{shaping} {start.source} {width}".encode()).hexdigest()[:12]


def _train_tokenizer(start: StartingModel, folder: Path) -> None:
    if (folder / "tokenizer.json").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    texts = itertools.islice(_texts(_records(start).train()), _TOKENIZER_TEXTS)
    sentinels = _SENTINELS * (start.kind is models.Kind.SEQ2SEQ)
    train_tokenizer(texts, start.config.vocab_size, folder, sentinels=sentinels)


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
