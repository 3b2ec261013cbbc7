"""Checks and converts the records that training takes: examples, prompts and preference pairs.

With `strict`, a column of text that would go unused is refused.
"""

from functools import partial

from launcher.workloads.data.account import EMPTY, EQUAL_SIDES
from launcher.workloads.data.cells import Cells, unpacked
from launcher.workloads.data.chats import Message, is_empty, is_learned, tools_in, turns_in, unknown_role
from launcher.workloads.data.records import Record, Shape, as_text

Dialogue = str | list[Message]

CONTEXT = ("system", "input", "tools", "chat_template_kwargs")
"""A record may keep these beside its dialogues."""

_CHATS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question", "query", "input")
_COMPLETIONS = ("completion", "output", "response", "answer")
_SIDES = ("chosen", "rejected")
# A file of pairs or of solved problems serves as prompts too.
_ANSWERS = frozenset({*_COMPLETIONS, *_SIDES, *_CHATS, "solution"})


def shape_named(name: str, *, as_chat: bool = False, strict: bool = False) -> Shape:
    """Returns the shape that `Job.records` calls by this name."""
    shapes: dict[str, Shape] = {
        "text": as_text,
        "example": partial(as_example, strict=strict),
        "pair": partial(as_pair, as_chat=as_chat, strict=strict),
        "prompt": partial(as_prompt, as_chat=as_chat, strict=strict),
        "example or pair": partial(as_example_or_pair, as_chat=as_chat, strict=strict),
    }
    return shapes[name]


def as_example(record: Record, *, strict: bool = False) -> Record:
    """Returns `messages`, or `prompt` and `completion`, or `text` with or without a `label`."""
    cells = Cells(record)
    asks, answers = cells.first_of(*_PROMPTS), cells.first_of(*_COMPLETIONS)
    # Other names than ours count only where there is no `text`.
    has_pair = asks and ("completion" in record if "text" in record else answers)
    example: Record
    if column := cells.first_of(*_CHATS):
        example = {"messages": turns_in(cells.take(column), column), **_context(cells)}
    elif asks and (has_pair or ("text" not in record and any(name in record for name in _COMPLETIONS))):
        prompt = _dialogue(cells, asks)
        completion = _dialogue(cells, answers or next(name for name in _COMPLETIONS if name in record))
        if isinstance(prompt, str) and isinstance(completion, str):
            example = {"prompt": prompt, "completion": completion, **_context(cells, "input")}
        else:
            example = {"messages": _after(_turns(prompt, "user"), completion), **_context(cells)}
    elif "text" in record:
        example = {"text": cells.text("text")}
        if "label" in record or "labels" in record:
            label = cells.take(cells.first_of("label", "labels"))
            example |= {"label": _label(label), **cells.optional_texts("text_pair")}
    else:
        raise ValueError(
            "an example needs the column 'text', or 'prompt' and 'completion', or 'messages', but there are only "
            f"{', '.join(map(repr, record)) or 'none'}. Name yours in data.columns, as {{text: <yours>}}, "
            "{prompt: <yours>, completion: <yours>}, {messages: <yours>} or {text: <yours>, label: <yours>}"
        )
    if strict:
        cells.require_used(example, frozenset({"title"} if example.keys() == {"text"} else ()))
    return example


def as_prompt(record: Record, *, as_chat: bool, strict: bool = False) -> Record:
    """Returns the record with a `prompt`, and its other columns. A chat's last answer is left to the model."""
    cells = Cells(record)
    column = cells.first_of("prompt", *_CHATS, *_PROMPTS) or "prompt"
    prompt = turns_in(cells.take(column), column) if column in _CHATS else _dialogue(cells, column)
    if isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
        prompt = prompt[:-1]
    if not (prompt.strip() if isinstance(prompt, str) else prompt):
        raise ValueError("the prompt is empty")
    others = dict(cells.left)
    context = _context(cells, "input") if isinstance(prompt, str) else _context(cells)
    if as_chat:
        prompt = _turns(with_input(prompt, context), "user")
    shaped = {**context, "prompt": prompt}
    if strict:
        cells.require_used(shaped, _ANSWERS)
    return others | shaped


def as_pair(record: Record, *, as_chat: bool, strict: bool = False) -> Record:
    """Returns a preference pair: `chosen` and `rejected` as whole dialogues, and the `prompt` if it is known."""
    cells = Cells(record)
    sides = [_dialogue(cells, name) for name in _SIDES]
    if any(isinstance(side, list) and (not side or side[-1]["role"] != "assistant") for side in sides):
        raise ValueError("'chosen' and 'rejected' must each end with a turn of the role 'assistant'")
    prompt: Dialogue | None
    if all(isinstance(side, list) and side[0]["role"] != "assistant" for side in sides):
        cells.take("prompt")
        prompt = sides[0][:-1]
    else:
        column = next((name for name in (*_PROMPTS, *_CHATS) if record.get(name) not in (None, "")), None)
        prompt = with_input(_dialogue(cells, column), cells.optional_texts("input")) if column else None
        is_chat = as_chat or any(isinstance(part, list) for part in (prompt, *sides))
        if prompt is None and is_chat:
            raise ValueError("a chat needs a 'prompt', or the user's turns in both 'chosen' and 'rejected'")
        if prompt is not None:
            prompt = _turns(prompt, "user") if is_chat else prompt
            sides = [answered(prompt, side) for side in sides]
    pair = {"prompt": prompt, "chosen": sides[0], "rejected": sides[1], **_context(cells)}
    if strict:
        cells.require_used(pair)
    return pair


def as_example_or_pair(record: Record, *, as_chat: bool = False, strict: bool = False) -> Record:
    if is_pair(record):
        return as_pair(record, as_chat=as_chat, strict=strict)
    return as_example(record, strict=strict)


def is_pair(record: Record) -> bool:
    return all(side in record for side in _SIDES)


def flaw_of(record: Record, shape: str) -> str | None:
    """Returns why a shaped record would teach nothing, or the wrong thing, with any tokenizer."""
    names = ("prompt",) if shape == "prompt" else ("messages", *_SIDES)
    for turns in (record[name] for name in names if isinstance(record.get(name), list)):
        if (role := unknown_role(turns)) is not None:
            return f"the unknown role {role[:30]!r}"
    if shape == "prompt":
        return None
    if is_pair(record):
        return EQUAL_SIDES if record["chosen"] == record["rejected"] else None
    if "messages" in record:
        answers = list(filter(is_learned, record["messages"][1:]))
        if not answers:
            return "no answer of the role 'assistant' to learn from"
        return "an empty answer" if any(map(is_empty, answers)) else None
    if "completion" in record:
        return None if record["completion"].strip() else "an empty answer"
    if not record["text"].strip():
        return EMPTY
    return "no label" if "label" in record and record["label"] is None else None


def answered(prompt: Dialogue, answer: Dialogue) -> Dialogue:
    if isinstance(prompt, str) and isinstance(answer, str):
        return prompt + answer
    return _turns(prompt, "user") + _turns(answer, "assistant")


def with_input(prompt: Dialogue, record: Record) -> Dialogue:
    """Returns a plain prompt with the record's `input` beneath it, as Alpaca's rows mean it."""
    more = record.get("input")
    if not isinstance(prompt, str) or not isinstance(more, str) or more.strip() in ("", prompt.strip()):
        return prompt
    return f"{prompt}\n\n{more}" if prompt.strip() else more


def _after(prompt: list[Message], completion: Dialogue) -> list[Message]:
    """Joins a prompt and its completion. Answers within the prompt are seen, and not learned."""
    seen = [{**turn, "weight": 0} if turn["role"] == "assistant" else turn for turn in prompt]
    return seen + _turns(completion, "assistant")


def _context(cells: Cells, *more_texts: str) -> Record:
    context: Record = cells.optional_texts("system", *more_texts)
    if tools := tools_in(cells.take(cells.first_of("tools", "functions"))):
        context["tools"] = tools
    if arguments := unpacked(cells.take("chat_template_kwargs")):
        if not isinstance(arguments, dict):
            raise ValueError("'chat_template_kwargs' must be an object")
        context["chat_template_kwargs"] = arguments
    return context


def _label(value: object) -> object:
    """Returns text, a number or a list of those, or None for a blank cell."""
    value = unpacked(value)
    if not all(
        isinstance(one, str | int | float | None) for one in (value if isinstance(value, list) else [value])
    ):
        raise ValueError("a label must be text, a number, or a list of those")
    return value.strip() or None if isinstance(value, str) else value


def _dialogue(cells: Cells, column: str) -> Dialogue:
    """Takes a column that holds text or turns. In a table, turns are JSON."""
    value = cells.left.get(column)
    value = [value] if isinstance(value, dict) else unpacked(value)
    has_turns = isinstance(value, list) and value and isinstance(value[0], dict)
    if isinstance(cells.left.get(column), list) or (has_turns and {"role", "from"} & value[0].keys()):
        cells.take(column)
        return turns_in(value, column)
    return cells.text(column)


def _turns(dialogue: Dialogue, role: str) -> list[Message]:
    return [{"role": role, "content": dialogue}] if isinstance(dialogue, str) else dialogue
