"""Checks and converts the records that training takes: examples, prompts and preference pairs."""

import json
from contextlib import suppress
from functools import partial
from typing import Any

from launcher.workloads.data.records import Record, Shape, as_text, text_in

Message = dict[str, Any]
Dialogue = str | list[Message]


def shape_named(name: str, *, as_chat: bool = False) -> Shape:
    """Returns the shape that `Job.records` calls `text`, `example`, `pair` or `prompt`."""
    shapes: dict[str, Shape] = {
        "text": as_text,
        "example": as_example,
        "pair": partial(as_pair, as_chat=as_chat),
        "prompt": partial(as_prompt, as_chat=as_chat),
    }
    return shapes[name]


def as_example(record: Record) -> Record:
    """Returns a training example, which has `messages`, or `prompt` and `completion`, or `text`."""
    if record.get("messages") is not None:
        return {"messages": _conversation(record["messages"])}
    prompt, completion = record.get("prompt"), record.get("completion")
    if isinstance(prompt, list) and isinstance(completion, list):
        return {"messages": _conversation(prompt + completion)}
    if "prompt" in record and "completion" in record and (prompt is not None or "text" not in record):
        return {"prompt": text_in(record, "prompt"), "completion": text_in(record, "completion")}
    if "text" in record:
        return {"text": text_in(record, "text")}
    raise ValueError(
        "an example needs the column 'text', or 'prompt' and 'completion', or 'messages', but there are only "
        f"{', '.join(map(repr, record)) or 'none'}. Name yours in data.columns, as {{text: <yours>}}, "
        "{prompt: <yours>, completion: <yours>} or {messages: <yours>}"
    )


def turns_in(messages: object, column: str = "messages") -> list[Message]:
    if isinstance(messages, str):  # a table's cell
        with suppress(ValueError, RecursionError):
            messages = json.loads(messages)
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise ValueError(f'{column!r} must be a list of {{"role": ..., "content": ...}}')
    messages = list(map(_from_share_gpt, messages))
    if not all("role" in message and "content" in message for message in messages):
        raise ValueError("each message needs 'role' and 'content'")
    return [
        {**turn, "role": text_in(turn, "role").lower(), "content": text_in(turn, "content")}
        for turn in messages
    ]


def _from_share_gpt(turn: Message) -> Message:
    if "role" in turn or not {"from", "value"} <= turn.keys():
        return turn
    speaker = text_in(turn, "from").lower()
    return {"role": {"human": "user", "gpt": "assistant"}.get(speaker, speaker), "content": turn["value"]}


def _conversation(messages: object) -> list[Message]:
    turns = turns_in(messages)
    if not any(turn["role"] == "assistant" for turn in turns[1:]):
        raise ValueError("the conversation has no answer with the role 'assistant' to learn from")
    return turns


def as_prompt(record: Record, *, as_chat: bool) -> Record:
    """Returns the record with a `prompt`. A chat's last answer is removed, for the model to give."""
    column = "messages" if record.get("prompt") is None and "messages" in record else "prompt"
    prompt = _dialogue_in(record, column)
    if isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
        prompt = prompt[:-1]
    if not (prompt.strip() if isinstance(prompt, str) else prompt):
        raise ValueError("the prompt is empty")
    others = {name: value for name, value in record.items() if name != column}
    return {**others, "prompt": _turns(prompt, "user") if as_chat else prompt}


def as_pair(record: Record, *, as_chat: bool) -> Record:
    """Returns a preference pair: `chosen` and `rejected` as whole dialogues, and the `prompt` if it is known."""
    sides = [_dialogue_in(record, name) for name in ("chosen", "rejected")]
    prompt = None if record.get("prompt") in (None, "") else _dialogue_in(record, "prompt")
    if any(isinstance(side, list) and (not side or side[-1]["role"] != "assistant") for side in sides):
        raise ValueError("'chosen' and 'rejected' must each end with a turn of the role 'assistant'")
    if all(isinstance(side, list) and side[0]["role"] != "assistant" for side in sides):
        return {"prompt": sides[0][:-1], "chosen": sides[0], "rejected": sides[1]}
    is_chat = as_chat or any(isinstance(part, list) for part in (prompt, *sides))
    if prompt is None and is_chat:
        raise ValueError("a chat needs a 'prompt', or the user's turns in both 'chosen' and 'rejected'")
    if prompt is None:
        return {"prompt": None, "chosen": sides[0], "rejected": sides[1]}
    prompt = _turns(prompt, "user") if is_chat else prompt
    return {"prompt": prompt, "chosen": answered(prompt, sides[0]), "rejected": answered(prompt, sides[1])}


def answered(prompt: Dialogue, answer: Dialogue) -> Dialogue:
    if isinstance(prompt, str) and isinstance(answer, str):
        return prompt + answer
    return _turns(prompt, "user") + _turns(answer, "assistant")


def _dialogue_in(record: Record, column: str) -> Dialogue:
    is_chat = isinstance(record.get(column), list)
    return turns_in(record[column], column) if is_chat else text_in(record, column)


def _turns(dialogue: Dialogue, role: str) -> list[Message]:
    return [{"role": role, "content": dialogue}] if isinstance(dialogue, str) else dialogue
