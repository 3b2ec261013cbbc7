"""Prompts and preference pairs, as plain text or as chats: their shapes in a file, and their tokens."""

from typing import Any

from launcher.workloads.data.records import Record, text_in
from launcher.workloads.models import encode
from launcher.workloads.training.examples import Message, render_chat, turns_in

Dialogue = str | list[Message]


def as_prompt(record: Record, *, as_chat: bool) -> Record:
    """The `Shape` of a prompt. Other columns stay. A chat's last answer is left for the model to give."""
    column = "messages" if record.get("prompt") is None and "messages" in record else "prompt"
    prompt = _dialogue_in(record, column)
    if isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
        prompt = prompt[:-1]
    if not (prompt.strip() if isinstance(prompt, str) else prompt):
        raise ValueError("the prompt is empty")
    others = {name: value for name, value in record.items() if name != column}
    return {**others, "prompt": _turns(prompt, "user") if as_chat else prompt}


def as_pair(record: Record, *, as_chat: bool) -> Record:
    """The `Shape` of a preference: `chosen` and `rejected` as whole dialogues, and the `prompt`, if known."""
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


def prompt_ids(tokenizer: Any, prompt: Dialogue) -> list[int]:
    text = prompt if isinstance(prompt, str) else render_chat(tokenizer, prompt, add_generation_prompt=True)
    return encode(tokenizer, [text])[0]


def finished_ids(tokenizer: Any, dialogue: Dialogue) -> list[int]:
    """Plain text gets the end token. A chat ends as its template says."""
    if isinstance(dialogue, list):
        return encode(tokenizer, [render_chat(tokenizer, dialogue)])[0]
    ids, end = encode(tokenizer, [dialogue])[0], tokenizer.eos_token_id
    return ids if end is None or ids[-1:] == [end] else [*ids, end]


def _dialogue_in(record: Record, column: str) -> Dialogue:
    is_chat = isinstance(record.get(column), list)
    return turns_in(record[column], column) if is_chat else text_in(record, column)


def _turns(dialogue: Dialogue, role: str) -> list[Message]:
    return [{"role": role, "content": dialogue}] if isinstance(dialogue, str) else dialogue
