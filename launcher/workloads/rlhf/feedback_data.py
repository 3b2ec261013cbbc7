"""Loads a stage's pairs or prompts, tokenized and limited to the context width. Each process keeps its own copy."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from launcher.settings.rlhf import Prompting, Sampling
from launcher.workloads.data.account import Account, Entry
from launcher.workloads.data.records import Record, Records, Shape
from launcher.workloads.data.shapes import as_pair, as_prompt
from launcher.workloads.rlhf.dialogues import tokenized_pairs, tokenized_prompts
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.training.data_record import DataRecord
from launcher.workloads.training.starting_model import StartingModel
from launcher.workloads.training.training_data import context_width

T = TypeVar("T")


@dataclass(frozen=True)
class Prompt:
    record: Record
    """Its `prompt` is text or a chat. The file's other columns are there too."""
    ids: list[int]


def load_pairs(start: StartingModel, tokenizer: Any, options: Prompting) -> tuple[Any, Any | None]:
    """Returns the training and validation sets, with the columns `prompt_ids`, `chosen_ids` and `rejected_ids`."""
    from datasets import Dataset

    width = context_width(start, None)
    train, held_out = _load(
        start,
        "pairs",
        partial(as_pair, as_chat=options.apply_chat_template),
        lambda entries, account: tokenized_pairs(entries, tokenizer, width, account),
    )
    return Dataset.from_list(train), Dataset.from_list(held_out) if held_out else None


def load_prompts(
    start: StartingModel,
    tokenizer: Any,
    options: Sampling,
    *,
    holds_out: bool,
    check: Shape = lambda record: record,
) -> tuple[list[Prompt], list[Prompt]]:
    """Returns the training and the validation prompts."""
    width = context_width(start, None)

    def shape(record: Record) -> Record:
        return check(as_prompt(record, as_chat=options.apply_chat_template))

    def tokenize(entries: Iterable[Entry], account: Account) -> Iterable[tuple[Entry, Prompt]]:
        fitting = tokenized_prompts(entries, tokenizer, width, options.max_new_tokens, account)
        return ((entry, Prompt(entry.record, ids)) for entry, ids in fitting)

    return _load(start, "prompts", shape, tokenize, validates=holds_out)


def _load(
    start: StartingModel,
    what: str,
    shape: Shape,
    tokenize: Callable[[Iterable[Entry], Account], Iterable[tuple[Entry, T]]],
    *,
    validates: bool = True,
) -> tuple[list[T], list[T]]:
    """Tokenizes and accounts for every record, also those beyond what validation takes. All ranks must call it."""
    if start.settings.data.source_language or start.settings.data.target_language:
        raise WorkloadError("only translation models have languages. Remove them from model.data.")
    world, record, account = start.session.world, DataRecord.of(start), Account()
    source = start.settings.data if validates else start.settings.data.model_copy(update={"val_share": 0})
    records = Records.open(source, start.session.run.input("data"), shape=shape)
    resolved = world.run_all(lambda: record.resolve(records) if world.rank == 0 else {})
    records = record.pin(records, world.gather(resolved)[0])
    most_held_out = _most_held_out(start) if validates else 0
    train, held_out = list[T](), list[T]()
    for entry, tokens in tokenize(records.entries(account), account):
        if entry.side == "train":
            train.append(tokens)
        elif most_held_out is None or len(held_out) < most_held_out:
            held_out.append(tokens)
    world.on_writers(lambda: record.settle(account, records.max_lost_share, validates=validates))
    if not train:
        raise WorkloadError(
            f"no {what} are left to train on. Check model.data, or raise model.max_context_width."
        )
    world.print(f"{len(train)} training and {len(held_out)} validation {what}")
    return train, held_out


def _most_held_out(start: StartingModel) -> int | None:
    batches, model = start.session.run.settings.trainer.limit_val_batches, start.settings
    each = (model.val_batch_size or model.train_batch_size) * start.session.world.size
    return None if batches is None else int(batches * each)
