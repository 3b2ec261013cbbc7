"""Loads a stage's pairs or prompts, tokenized and limited to the context width. Each process keeps its own copy."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar

import numpy as np

from launcher.settings.rlhf import Prompting, Sampling
from launcher.workloads.data.account import Account, Entry
from launcher.workloads.data.records import Record, Records, Shape
from launcher.workloads.data.shapes import shape_named
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.tokens import prompting
from launcher.workloads.tokens.feedback import tokenized_pairs, tokenized_prompts
from launcher.workloads.training.data_record import DataRecord, TokenDigest
from launcher.workloads.training.mixture import mixed
from launcher.workloads.training.starting_model import StartingModel
from launcher.workloads.training.training_data import context_width

T = TypeVar("T")


@dataclass(frozen=True)
class Prompt:
    record: Record
    """Its `prompt` is text or a chat. The file's other columns are there too."""
    ids: list[int]


def load_pairs(start: StartingModel, options: Prompting, *, generates: bool) -> tuple[Any, Any | None]:
    """Returns the training and validation sets, with the columns `prompt_ids`, `chosen_ids` and `rejected_ids`."""
    from datasets import Dataset

    reader = _Reader(start, "pair", options, context_width(start, None))
    # A run without a digest goes on with the pairs that it began with.
    is_imitated = generates and not reader.record.has_no_digest

    def tokenize(entries: Iterable[Entry], account: Account) -> Iterator[tuple[Entry, dict[str, Any]]]:
        for entry, pair in tokenized_pairs(
            entries, reader.prompting, reader.width, account, is_imitated=is_imitated
        ):
            reader.digest.add(*pair.values())
            yield entry, {name: np.array(ids, dtype=np.int32) for name, ids in pair.items()}

    train, held_out = reader.load(tokenize, generates=generates)
    return Dataset.from_list(train), Dataset.from_list(held_out) if held_out else None


def load_prompts(
    start: StartingModel,
    options: Sampling,
    *,
    holds_out: bool,
    check: Shape = dict,
    reads_all_columns: bool = False,
) -> tuple[list[Prompt], list[Prompt]]:
    """Returns the training and the validation prompts."""
    width, new_tokens = context_width(start, None), options.max_new_tokens
    reader = _Reader(start, "prompt", options, width - new_tokens, check, reads_all_columns)

    def tokenize(entries: Iterable[Entry], account: Account) -> Iterator[tuple[Entry, Prompt]]:
        for entry, ids in tokenized_prompts(entries, reader.prompting, width, new_tokens, account):
            reader.digest.add(ids)
            yield entry, Prompt(entry.record, ids)

    return reader.load(tokenize, validates=holds_out)


@dataclass
class _Reader:
    start: StartingModel
    shape: str
    options: Prompting
    width: int
    check: Shape = dict
    reads_all_columns: bool = False

    def __post_init__(self) -> None:
        start, self.record = self.start, DataRecord.of(self.start)
        today = datetime.fromisoformat(start.session.world.gather(self.record.today.isoformat())[0])
        self.digest = TokenDigest(self.width, today)
        self.prompting = prompting.Prompting.of(
            start.tokenizer, start.settings.data, as_chat=self.options.apply_chat_template, now=today
        )

    def load(
        self,
        tokenize: Callable[[Iterable[Entry], Account], Iterable[tuple[Entry, T]]],
        *,
        validates: bool = True,
        generates: bool = True,
    ) -> tuple[list[T], list[T]]:
        """Tokenizes and accounts for every record, also those beyond what validation takes. All ranks must call it."""
        start, record, account, sizes = self.start, self.record, Account(), Counter[str]()
        world, records = start.session.world, self._open(validates)
        most_held_out = _most_held_out(start) if validates else 0
        train, held_out = list[T](), list[T]()
        entries = record.as_when_begun(records.entries(account), self.shape, self.prompting)
        for entry, tokens in tokenize(entries, account):
            if entry.side == "train":
                train.append(tokens)
                sizes[entry.part] += 1
            elif most_held_out is None or len(held_out) < most_held_out:
                held_out.append(tokens)
        digest = self.digest.saved()
        world.on_writers(lambda: record.settle(account, records.max_lost_share, digest, validates=validates))
        if not train:
            raise WorkloadError(
                f"no {self.shape}s are left to train on. Check model.data, or raise model.max_context_width."
            )
        self.prompting.save_in_tokenizer(self.prompting.used, generates=generates)
        train = list(mixed(train, start.settings, sizes))
        world.print(f"{len(train)} training and {len(held_out)} validation {self.shape}s")
        return train, held_out

    def _open(self, validates: bool) -> Records:
        start, record, world = self.start, self.record, self.start.session.world
        if start.settings.data.source_language or start.settings.data.target_language:
            raise WorkloadError("only translation models have languages. Remove them from model.data.")
        strict = not (record.checkpoint or self.reads_all_columns)
        shape = shape_named(self.shape, as_chat=bool(self.options.apply_chat_template), strict=strict)
        source = start.settings.data if validates else start.settings.data.model_copy(update={"val_share": 0})
        records = Records.open(
            source, start.session.run.input("data"), shape=lambda one: self.check(shape(one))
        )
        resolved = world.run_all(lambda: record.resolve(records) if world.rank == 0 else {})
        return record.pin(records, world.gather(resolved)[0])


def _most_held_out(start: StartingModel) -> int | None:
    batches, model = start.session.run.settings.trainer.limit_val_batches, start.settings
    each = (model.val_batch_size or model.train_batch_size) * start.session.world.size
    return None if batches is None else int(batches * each)
