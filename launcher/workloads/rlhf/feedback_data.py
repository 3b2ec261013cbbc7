"""A stage's pairs or prompts, tokenized and held to the context width. Each process keeps its own copy."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from launcher.stages.rlhf_settings import Prompting, Sampling
from launcher.workloads.data.records import Record, Records, Shape
from launcher.workloads.data.shapes import as_pair, as_prompt
from launcher.workloads.rlhf.dialogues import finished_ids, prompt_ids
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.training.examples import shared_length
from launcher.workloads.training.starting_model import StartingModel
from launcher.workloads.training.training_data import context_width

T = TypeVar("T")


@dataclass(frozen=True)
class Prompt:
    record: Record
    """`prompt` is text or a chat. The file's other columns are there too."""
    ids: list[int]


def load_pairs(start: StartingModel, tokenizer: Any, options: Prompting) -> tuple[Any, Any | None]:
    """Data sets to train and validate on, with the columns `prompt_ids`, `chosen_ids` and `rejected_ids`."""
    from datasets import Dataset

    width, counts = context_width(start, None), Counter[str]()
    records = _records(start, partial(as_pair, as_chat=options.apply_chat_template))
    train = list(tokenized_pairs(records.train(), tokenizer, width, counts))
    held_out = _limited(start, tokenized_pairs(records.validation(), tokenizer, width, counts))
    if counts:
        start.session.world.say(
            f"warning: model.max_context_width={width} cut {counts['cut']} pairs short, and "
            f"{counts['dropped']} were dropped because their two sides do not differ within it"
        )
    _report(start, "pairs", len(train), len(held_out))
    return Dataset.from_list(train), Dataset.from_list(held_out) if held_out else None


def tokenized_pairs(
    pairs: Iterable[Record], tokenizer: Any, width: int, counts: Counter[str]
) -> Iterator[dict[str, Any]]:
    for pair in pairs:
        whole = [finished_ids(tokenizer, pair[side]) for side in ("chosen", "rejected")]
        chosen, rejected = (ids[:width] for ids in whole)
        if chosen == rejected:
            counts["dropped"] += 1
            continue
        if max(map(len, whole)) > width:
            counts["cut"] += 1
        shared = shared_length(chosen, rejected)
        if pair["prompt"]:
            # A token can span the end of the prompt and the start of an answer.
            shared = shared_length(prompt_ids(tokenizer, pair["prompt"]), chosen[:shared])
        parts = {"prompt": chosen[:shared], "chosen": chosen[shared:], "rejected": rejected[shared:]}
        yield {f"{name}_ids": np.array(ids, dtype=np.int32) for name, ids in parts.items()}


def load_prompts(
    start: StartingModel,
    tokenizer: Any,
    options: Sampling,
    *,
    holds_out: bool,
    check: Shape = lambda record: record,
) -> tuple[list[Prompt], list[Prompt]]:
    """To train and validate on. A prompt that is too long is dropped, since a cut one asks something else."""
    width = context_width(start, None)
    room, dropped = width - options.max_new_tokens, 0
    records = _records(start, lambda record: check(as_prompt(record, as_chat=options.apply_chat_template)))

    def fitting(side: Iterable[Record]) -> Iterator[Prompt]:
        nonlocal dropped
        for record in side:
            if len(ids := prompt_ids(tokenizer, record["prompt"])) <= room:
                yield Prompt(record, ids)
            else:
                dropped += 1

    if not holds_out:
        records.val_share = 0
    train = list(fitting(records.train()))
    held_out = _limited(start, fitting(records.validation())) if holds_out else []
    if dropped:
        start.session.world.say(
            f"warning: dropped {dropped} prompts of over {room} tokens, which is "
            f"model.max_context_width ({width}) less max_new_tokens ({options.max_new_tokens})"
        )
    _report(start, "prompts", len(train), len(held_out))
    return train, held_out


def _records(start: StartingModel, shape: Shape) -> Records:
    return Records.open(start.settings.data, start.session.run.input("data"), shape=shape)


def _limited(start: StartingModel, held_out: Iterable[T]) -> list[T]:
    batches, model = start.session.run.settings.trainer.limit_val_batches, start.settings
    each = (model.val_batch_size or model.train_batch_size) * start.session.world.size
    return list(itertools.islice(held_out, None if batches is None else batches * each))


def _report(start: StartingModel, what: str, train: int, held_out: int) -> None:
    if not train:
        raise WorkloadError(
            f"no {what} are left to train on. Check model.data, or raise model.max_context_width."
        )
    start.session.world.say(f"{train} training and {held_out} validation {what}")
