"""Tokenizes prompts, whole dialogues and pairs, as plain text or as chats."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from launcher.workloads.data.account import EQUAL_SIDES, TOO_LONG, Account, Entry
from launcher.workloads.data.shapes import Dialogue
from launcher.workloads.models import encode, with_end_token
from launcher.workloads.training.examples import render_chat, shared_length


def prompt_ids(tokenizer: Any, prompt: Dialogue) -> list[int]:
    text = prompt if isinstance(prompt, str) else render_chat(tokenizer, prompt, add_generation_prompt=True)
    return encode(tokenizer, [text])[0]


def finished_ids(tokenizer: Any, dialogue: Dialogue) -> list[int]:
    """Tokenizes a whole dialogue. Plain text gets the end token, and a chat ends as its template says."""
    if isinstance(dialogue, list):
        return encode(tokenizer, [render_chat(tokenizer, dialogue)])[0]
    return with_end_token(tokenizer, encode(tokenizer, [dialogue])[0])


def tokenized_pairs(
    entries: Iterable[Entry], tokenizer: Any, width: int, account: Account
) -> Iterator[tuple[Entry, dict[str, Any]]]:
    """Yields `prompt_ids`, `chosen_ids` and `rejected_ids` for each pair whose sides differ within the width."""
    for entry in entries:
        pair = entry.record
        whole = [finished_ids(tokenizer, pair[side]) for side in ("chosen", "rejected")]
        chosen, rejected = (ids[:width] for ids in whole)
        length = max(map(len, whole))
        if whole[0] == whole[1]:
            account.drop(entry, EQUAL_SIDES)
            continue
        if chosen == rejected:
            account.drop(entry, TOO_LONG, length)
            continue
        if length > width:
            account.cut(entry, length)
        else:
            account.keep(entry)
        shared = shared_length(chosen, rejected)
        if pair["prompt"]:
            # A token can span the end of the prompt and the start of an answer.
            shared = shared_length(prompt_ids(tokenizer, pair["prompt"]), chosen[:shared])
        parts = {"prompt": chosen[:shared], "chosen": chosen[shared:], "rejected": rejected[shared:]}
        yield entry, {f"{name}_ids": np.array(ids, dtype=np.int32) for name, ids in parts.items()}


def tokenized_prompts(
    entries: Iterable[Entry], tokenizer: Any, width: int, new_tokens: int, account: Account
) -> Iterator[tuple[Entry, list[int]]]:
    """Yields each prompt's tokens. One with no room for `new_tokens` is dropped: a cut one asks something else."""
    for entry in entries:
        ids = prompt_ids(tokenizer, entry.record["prompt"])
        if len(ids) + new_tokens > width:
            account.drop(entry, TOO_LONG, len(ids) + new_tokens)
        else:
            account.keep(entry)
            yield entry, ids
