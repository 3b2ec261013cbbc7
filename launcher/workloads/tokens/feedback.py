"""Tokenizes preference pairs, and the prompts of reinforcement learning."""

from collections.abc import Iterable, Iterator

from launcher.workloads.data.account import EQUAL_SIDES, TOO_LONG, Account, Entry
from launcher.workloads.data.records import Record
from launcher.workloads.data.shapes import first_difference, flaw_of, flaw_to_imitate
from launcher.workloads.tokens.prompting import Prompting
from launcher.workloads.tokens.template import Chat, UnwritableError, shared_length
from launcher.workloads.tokens.turns import require_seen, require_whole

Pair = dict[str, list[int]]
"""Holds `prompt_ids`, `chosen_ids` and `rejected_ids`."""


def tokenized_pairs(
    entries: Iterable[Entry], prompting: Prompting, width: int, account: Account, *, is_imitated: bool = False
) -> Iterator[tuple[Entry, Pair]]:
    """Yields each pair whose sides differ within the width. If `is_imitated`, a model learns to write a side."""
    for entry in entries:
        try:
            if flaw := flaw_of(entry.record, "pair") or (is_imitated and flaw_to_imitate(entry.record)):
                raise UnwritableError(flaw)
            prompt, *whole = _pair_ids(prompting, entry.record)
            if whole[0] == whole[1]:
                raise UnwritableError(EQUAL_SIDES)
        except UnwritableError as error:
            account.drop(entry, str(error))
            continue
        chosen, rejected = (ids[:width] for ids in whole)
        length = max(map(len, whole))
        if chosen == rejected:
            account.drop(entry, TOO_LONG, length)
            continue
        if length > width:
            account.cut(entry, length)
        else:
            account.keep(entry)
        shared = shared_length(chosen, rejected)
        if prompt:
            # A token can span the end of the prompt and the start of an answer.
            shared = shared_length(prompt, chosen[:shared])
        parts = {"prompt": chosen[:shared], "chosen": chosen[shared:], "rejected": rejected[shared:]}
        yield entry, {f"{name}_ids": ids for name, ids in parts.items()}


def _pair_ids(prompting: Prompting, pair: Record) -> list[list[int]]:
    """Returns the tokens of the prompt, which are none if it is not known, and those of each whole side."""
    sides = pair["chosen"], pair["rejected"]
    if pair["prompt"] is None:
        return [[], *(prompting.finished_ids(prompting.as_plain(side, pair)) for side in sides)]
    prompt = prompting.write(pair["prompt"], pair)
    if isinstance(sides[0], str):
        whole = [with_answer(prompt, side.removeprefix(pair["prompt"])) for side in sides]
    else:
        whole = [prompting.write(side, pair) for side in sides]
    for chat in (side for side in whole if isinstance(side, Chat)):
        last = len(chat.messages) - 1
        require_whole(chat, turn := prompting.turns.turn(chat, last), last, last)
        if (first := first_difference(pair)) is not None:
            require_seen(chat, turn.context, max(1, first))
    return [prompting.prompt_ids(prompt), *map(prompting.finished_ids, whole)]


def with_answer(prompt: str | Chat, answer: str) -> str | Chat:
    if isinstance(prompt, str):
        return prompt + answer
    return prompt.until(len(prompt.messages), {"role": "assistant", "content": answer})


def tokenized_prompts(
    entries: Iterable[Entry], prompting: Prompting, width: int, new_tokens: int, account: Account
) -> Iterator[tuple[Entry, list[int]]]:
    """Yields each prompt's tokens. One with no room for `new_tokens` is dropped: a cut one asks something else."""
    for entry in entries:
        try:
            if flaw := flaw_of(entry.record, "prompt"):
                raise UnwritableError(flaw)
            ids = prompting.prompt_ids(prompting.write(entry.record["prompt"], entry.record))
        except UnwritableError as error:
            account.drop(entry, str(error))
            continue
        if len(ids) + new_tokens > width:
            account.drop(entry, TOO_LONG, len(ids) + new_tokens)
        else:
            account.keep(entry)
            yield entry, ids
