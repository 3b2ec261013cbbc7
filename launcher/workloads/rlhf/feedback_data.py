"""Loads a stage's pairs or prompts, tokenized and limited to the context width, from the stage's cache."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from launcher.agent.files import file_lock
from launcher.settings.rlhf import Prompting, Sampling
from launcher.workloads.data.account import Account, Entry
from launcher.workloads.data.records import Record, Records, Shape
from launcher.workloads.data.shapes import shape_named
from launcher.workloads.rlhf.feedback_cache import FeedbackCache, Row
from launcher.workloads.rlhf.verl_layout import with_answer
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.tokens import prompting
from launcher.workloads.tokens.all_cores import Tokenize
from launcher.workloads.tokens.feedback import tokenized_pairs, tokenized_prompts
from launcher.workloads.training.data_record import DataRecord
from launcher.workloads.training.mixture import mixed
from launcher.workloads.training.starting_model import StartingModel
from launcher.workloads.training.stored_tokens import folder_for
from launcher.workloads.training.training_data import context_width

_SHAPING = {"apply_chat_template", "rewards"}
"""These of a method's options decide which records are kept, and their tokens."""


@dataclass(frozen=True)
class Prompt:
    record: Record
    """Its `prompt` is text or a chat. The file's other columns are there too."""
    ids: list[int]


@dataclass(frozen=True)
class _Rows:
    table: Any
    order: Sequence[int]
    """Lists the table's rows that are used, some of them several times in a mixture."""


@dataclass(frozen=True)
class Prompts:
    """Reads each prompt only when it is asked for."""

    _rows: _Rows

    def __len__(self) -> int:
        return len(self._rows.order)

    def __getitem__(self, index: int) -> Prompt:
        table, row = self._rows.table, self._rows.order[index]
        return Prompt(json.loads(table["record"][row].as_py()), table["ids"][row].values.to_numpy().tolist())

    def origin(self, index: int) -> dict[str, Any] | None:
        """Returns the fields of an `Origin`, unless an earlier release has stored the prompts."""
        table = self._rows.table
        return table["origin"][self._rows.order[index]].as_py() if "origin" in table.column_names else None

    def __iter__(self) -> Iterator[Prompt]:
        return (self[index] for index in range(len(self)))


def load_pairs(start: StartingModel, options: Prompting, *, generates: bool) -> tuple[Any, Any | None]:
    """Returns the training and validation sets, with the columns `prompt_ids`, `chosen_ids` and `rejected_ids`."""
    reader = _Reader(start, "pair", options, context_width(start, None))
    # A run without a digest goes on with the pairs that it began with.
    is_imitated = generates and not reader.record.has_no_digest

    def tokenize(entries: Iterable[Entry], account: Account) -> Iterator[tuple[Entry, Row]]:
        return tokenized_pairs(entries, reader.prompting, reader.width, account, is_imitated=is_imitated)

    train, held_out = reader.load(tokenize, generates=generates)
    return _data_set(train), _data_set(held_out) if held_out.order else None


def _data_set(rows: _Rows) -> Any:
    from datasets import Dataset
    from datasets.fingerprint import generate_random_fingerprint

    # Without a fingerprint, it would hash the whole table.
    return Dataset(rows.table, fingerprint=generate_random_fingerprint()).select(
        rows.order if isinstance(rows.order, range) else list(rows.order),
        new_fingerprint=generate_random_fingerprint(),
    )


def load_prompts(
    start: StartingModel,
    options: Sampling,
    *,
    holds_out: bool,
    check: Shape = dict,
    reads_all_columns: bool = False,
) -> tuple[Prompts, Prompts]:
    """Returns the training and the validation prompts."""
    width, new_tokens = context_width(start, None), options.max_new_tokens
    needs_answer = {"exact_match", "number"} & set(getattr(options, "rewards", ()))
    checked: Shape = (lambda record: check(with_answer(record))) if needs_answer else check
    reader = _Reader(start, "prompt", options, width - new_tokens, checked, reads_all_columns)

    def tokenize(entries: Iterable[Entry], account: Account) -> Iterator[tuple[Entry, Row]]:
        for entry, ids in tokenized_prompts(entries, reader.prompting, width, new_tokens, account):
            yield entry, {"ids": ids, "record": json.dumps(entry.record, default=str)}

    train, held_out = reader.load(tokenize, validates=holds_out)
    return Prompts(train), Prompts(held_out)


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
        self.record.today = today
        self.prompting = prompting.Prompting.of(
            start.tokenizer, start.settings.data, as_chat=self.options.apply_chat_template, now=today
        )

    def load(
        self, tokenize: Tokenize[Row], *, validates: bool = True, generates: bool = True
    ) -> tuple[_Rows, _Rows]:
        """Tokenizes and accounts for every record, also those beyond what validation takes. All ranks must call it."""
        start, record, world = self.start, self.record, self.start.session.world
        records = self._open(validates)
        shaping = self.options.model_dump_json(include=_SHAPING)
        folder = folder_for(start, self.width, shaping, record.has_no_digest)
        cache = FeedbackCache(
            start, folder, self.width, start.tokenizer, self.shape, self.prompting, tokenize
        )

        def settle() -> dict[str, Any]:
            folder.mkdir(parents=True, exist_ok=True)
            # Detached PPO's makers are no ranks of one group. The first tokenizes, and the others wait.
            with file_lock(folder, required=False):
                account, notes = cache.refresh(records, record), cache.notes()
                record.settle(account, records.max_lost_share, notes["tokens"], validates=validates)
            return {"sizes": notes["sizes"], "formats": notes["formats"]}

        notes = world.gather(world.run_all(lambda: settle() if world.is_writer else {}))[0]
        train, held_out = cache.table("train"), cache.table("validation")
        if not len(train):
            raise WorkloadError(
                f"no {self.shape}s are left to train on. Check model.data, or raise model.max_context_width."
            )
        self.prompting.save_in_tokenizer(notes["formats"], generates=generates)
        order = mixed(range(len(train)), start.settings, notes["sizes"])
        validated = range(len(held_out))[: _most_held_out(start) if validates else 0]
        world.print(f"{len(order)} training and {len(validated)} validation {self.shape}s")
        return _Rows(train, order), _Rows(held_out, validated)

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
    batches, model = start.session.run.settings.trainer.limit_val_batches, start.session.run.planned.model
    each = (model.val_batch_size or model.train_batch_size) * start.session.world.size
    return None if batches is None else int(batches * each)
