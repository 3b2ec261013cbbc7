"""Checks and converts the records that training takes: examples, prompts and preference pairs.

With `strict`, a column of text that would go unused is refused.
"""

import re
from functools import partial

from launcher.workloads.data.account import EMPTY, EQUAL_SIDES
from launcher.workloads.data.cells import Cells, listed, unpacked
from launcher.workloads.data.chats import Message, is_empty, is_learned, tools_in, turns_in, unknown_role
from launcher.workloads.data.records import Record, Shape, as_text

Dialogue = str | list[Message]

CONTEXT = ("system", "input", "tools", "chat_template_kwargs")
"""A record may keep these beside its dialogues."""

_CHATS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question", "query", "input")
_COMPLETIONS = ("completion", "output", "response", "answer")
_SIDES = ("chosen", "rejected")
_OPENAI_SIDES = ("preferred_output", "non_preferred_output")
_SPREADSHEET_ERROR = re.compile(r"\s*#(N/A|REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!|ERROR!)\s*")
# A file of pairs or of solved problems serves as prompts too. The last three are verl's columns for its rewards.
_ANSWERS = frozenset({*_COMPLETIONS, *_SIDES, *_CHATS, "solution", "reward_model", "extra_info", "ability"})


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
    # Beside a `text`, other names than ours count only if that is a copy of the two, as Alpaca's is.
    is_copy = _is_copy(record, asks, answers)
    has_pair = asks and ("completion" in record if "text" in record and not is_copy else answers)
    example: Record
    if column := cells.first_of(*_CHATS):
        example = {"messages": turns_in(cells.take(column), column), **_context(cells)}
    elif asks and (has_pair or ("text" not in record and any(name in record for name in _COMPLETIONS))):
        prompt, answers = (
            _prompt(cells, asks),
            answers or next(name for name in _COMPLETIONS if name in record),
        )
        # A model may be taught to write JSON that looks like turns.
        is_text = isinstance(record[asks], str) and not record[asks].lstrip().startswith("[")
        completion = (
            cells.text(answers) if is_text and isinstance(record[answers], str) else _dialogue(cells, answers)
        )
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
    if "text" not in example and str(record.get("label")).lower() == "false":
        example["undesirable"] = True
    if strict:
        cells.require_used(
            example, frozenset({"title"} if example.keys() == {"text"} else {"text"} if is_copy else ())
        )
    return example


def _is_copy(record: Record, *columns: str | None) -> bool:
    text, parts = record.get("text"), [record.get(name or "") for name in columns]
    return isinstance(text, str) and all(
        isinstance(part, str) and part.strip() and part.strip() in text for part in parts
    )


def as_prompt(record: Record, *, as_chat: bool, strict: bool = False) -> Record:
    """Returns the record with a `prompt`, and its other columns. A chat's last answer is left to the model."""
    cells = Cells(record)
    column = cells.first_of("prompt", *_CHATS, *_PROMPTS) or "prompt"
    prompt = turns_in(cells.take(column), column) if column in _CHATS else _prompt(cells, column)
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
    if all(name in record for name in _OPENAI_SIDES) and isinstance(record.get("input"), dict):
        record = record["input"] | dict(zip(_SIDES, map(record.get, _OPENAI_SIDES), strict=True))
    cells = Cells(record)
    sides = [_dialogue(cells, name) for name in _SIDES]
    if any(isinstance(side, list) and (not side or side[-1]["role"] != "assistant") for side in sides):
        raise ValueError("'chosen' and 'rejected' must each end with a turn of the role 'assistant'")
    prompt: Dialogue | None
    if all(isinstance(side, list) and side[0]["role"] != "assistant" for side in sides):
        given = cells.take("prompt")
        if isinstance(given, list) and all(turn["role"] == "system" for turn in turns_in(given, "prompt")):
            sides = [side if side[0]["role"] == "system" else turns_in(given) + side for side in sides]  # type: ignore[index,operator]
        prompt = sides[0][:-1]
    else:
        column = next((name for name in (*_PROMPTS, *_CHATS) if record.get(name) not in (None, "")), None)
        prompt = with_input(_prompt(cells, column), cells.optional_texts("input")) if column else None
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
    return any(all(side in record for side in sides) for sides in (_SIDES, _OPENAI_SIDES))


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
    if record.get("undesirable"):
        return "an answer whose label is false; data.ignore_columns=[label] trains on it"
    if "messages" in record:
        if any(turn["role"] == "user" and is_empty(turn) for turn in record["messages"][-2:-1]):
            return "an empty prompt"
        answers = list(filter(is_learned, record["messages"][1:]))
        if not answers:
            return "no answer of the role 'assistant' to learn from"
        return "an empty answer" if any(map(is_empty, answers)) else None
    if "completion" in record:
        if _SPREADSHEET_ERROR.fullmatch(record["completion"]):
            return "a spreadsheet's error in place of the answer"
        return None if record["completion"].strip() else "an empty answer"
    if not record["text"].strip():
        return EMPTY
    return "no label" if "label" in record and record["label"] is None else None


def flaw_to_imitate(pair: Record) -> str | None:
    """Returns why a model should not learn to write the chosen side. A reward model may still rank the two."""
    chosen = pair["chosen"]
    if is_empty(chosen[-1]) if isinstance(chosen, list) else chosen.strip() == (pair["prompt"] or "").strip():
        return "an empty chosen answer"
    if first_difference(pair) is not None:
        return "sides that differ before their last answer, so that others' turns would be learned"
    return None


def first_difference(pair: Record) -> int | None:
    """Returns the first turn in which a pair's chats differ, if that is before the last turn of either."""
    chosen, rejected = pair["chosen"], pair["rejected"]
    if isinstance(chosen, str) or chosen[:-1] == rejected[:-1]:
        return None
    shared = (
        number for number, turns in enumerate(zip(chosen, rejected, strict=False)) if turns[0] != turns[1]
    )
    return next(shared, min(len(chosen), len(rejected)))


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
    value = listed(value)
    if not all(
        isinstance(one, str | int | float | None) for one in (value if isinstance(value, list) else [value])
    ):
        raise ValueError("a label must be text, a number, or a list of those")
    return value.strip() or None if isinstance(value, str) else value


def _dialogue(cells: Cells, column: str) -> Dialogue:
    """Takes a column that holds text or turns. In a table, turns are JSON."""
    value = cells.left.get(column)
    if isinstance(value, str) and re.match(r"\s*\[\s*\{'(role|content|from)':", value):
        value = listed(value)
    value = [value] if isinstance(value, dict) else unpacked(value)
    first = value[0] if isinstance(value, list) and value and isinstance(value[0], dict) else {}
    has_turns = {"role", "from"} & first.keys() and {"content", "value", "tool_calls"} & first.keys()
    if isinstance(cells.left.get(column), list) or has_turns:
        cells.take(column)
        return turns_in(value, column)
    return cells.text(column)


def _prompt(cells: Cells, column: str) -> Dialogue:
    """Takes a prompt, after the earlier questions and answers that LLaMA-Factory keeps in `history`."""
    prompt, history = _dialogue(cells, column), listed(cells.left.get("history"))
    if not (
        history
        and isinstance(history, list)
        and all(isinstance(one, list) and len(one) == 2 for one in history)
    ):
        return prompt
    cells.take("history")
    turns = [
        {"role": role, "content": text}
        for one in history
        for role, text in zip(("user", "assistant"), one, strict=True)
    ]
    return turns_in(turns, "history") + _turns(with_input(prompt, cells.optional_texts("input")), "user")


def _turns(dialogue: Dialogue, role: str) -> list[Message]:
    return [{"role": role, "content": dialogue}] if isinstance(dialogue, str) else dialogue
