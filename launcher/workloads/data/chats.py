"""Reads conversations, in the spellings of transformers, OpenAI and ShareGPT, into one form.

A turn has `role` and text as `content`. It may have `reasoning_content`, `tool_calls` with their arguments as an
object, and `weight: 0`. A wrong form raises the ValueError of a `Shape`.
"""

import json
from collections.abc import Sequence
from typing import Any

from launcher.workloads.data.cells import listed, unpacked
from launcher.workloads.data.media import require_no_attachments, require_text_parts
from launcher.workloads.data.records import text_in

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "bing", "bard"), "assistant"),
    **dict.fromkeys(
        ("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"
    ),
}
_CALLING_ROLES = ("function_call", "tool_call")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
_LEARNING_KEYS = ("weight", "train", "training", "loss", "loss_mask")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_TEXT_PARTS = ("text", "input_text", "output_text")


def turns_in(messages: object, column: str = "messages") -> list[Message]:
    messages = listed(messages)
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise ValueError(f'{column!r} must be a list of {{"role": ..., "content": ...}}')
    turns: list[Message] = []
    for turn in map(_turn, messages):
        # ShareGPT gives each of several parallel calls a turn of its own.
        if turns and turn.keys() == {"role", "content", "tool_calls"} and _joins(turns[-1], turn):
            turns[-1]["tool_calls"] = [*turns[-1].get("tool_calls", ()), *turn["tool_calls"]]
        else:
            turns.append(turn)
    return turns


def _joins(earlier: Message, call: Message) -> bool:
    return earlier["role"] == "assistant" and is_learned(earlier) and not call["content"]


def tools_in(tools: object) -> list[dict[str, Any]]:
    """Returns the schemas, each as `{"type": "function", "function": ...}`."""
    tools = listed(tools) or []
    schemas = list(map(unpacked, tools)) if isinstance(tools, list) else [tools]
    if not all(isinstance(tool, dict) and "name" in (tool.get("function") or tool) for tool in schemas):
        raise ValueError("'tools' must be a list of JSON schemas, each with a 'name'")
    return [
        tool
        if tool.get("function")
        else {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
        for tool in schemas
    ]


def is_learned(turn: Message) -> bool:
    return turn["role"] == "assistant" and turn.get("weight") != 0


def unknown_role(turns: Sequence[Message]) -> str | None:
    return next((turn["role"] for turn in turns if turn["role"] not in _ROLES), None)


def is_empty(turn: Message) -> bool:
    return not (turn["content"].strip() or turn.get("tool_calls"))


def _turn(given: Message) -> Message:
    turn = {key: value for key, value in given.items() if value is not None}
    for ours, theirs in (("role", "from"), ("content", "value")):
        if ours not in turn and theirs in turn:
            turn[ours] = turn.pop(theirs)
    require_no_attachments(turn)
    if "mask" in turn:
        raise ValueError(
            "a turn's 'mask' could mean either. Mark a turn that is only to be seen with weight 0"
        )
    calls = turn.pop("tool_calls", None) or turn.pop("function_call", None)
    if "role" not in turn or not (calls or {"content", "value"} & given.keys()):
        raise ValueError("each message needs 'role' and 'content'")
    role = text_in(turn, "role").strip().lower()
    if role in _CALLING_ROLES:
        role, calls = "assistant", turn.pop("content", None)
        if isinstance(calls, str) and calls.lstrip().startswith("<think>"):
            thinking, _, calls = calls.lstrip().removeprefix("<think>").partition("</think>")
            turn["reasoning_content"] = thinking.strip()
    turn["role"] = _ROLES.get(role, role)
    reasonings = [turn.pop(key, None) for key in _REASONING_KEYS]
    turn["content"], thought = _content(turn)
    if reasoning := next(filter(None, [*reasonings, thought]), None):
        turn["reasoning_content"] = text_in({"reasoning": reasoning}, "reasoning")
    if calls:
        calls = unpacked(calls)
        turn["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    marks = {key: turn.pop(key) for key in _LEARNING_KEYS if key in turn}
    if wrong := [key for key, mark in marks.items() if mark not in (0, 1)]:
        raise ValueError(f"a turn's {wrong[0]!r} is {marks[wrong[0]]!r}, but must be 0 or 1")
    if turn["role"] == "assistant" and not all(marks.values()):
        turn["weight"] = 0
    return turn


def _content(turn: Message) -> tuple[str, str]:
    """Returns the turn's text, and any reasoning among its parts."""
    content = turn.get("content")
    if content is None:
        return "", ""
    parts = content if isinstance(content, list) else None
    require_text_parts(parts or ())
    is_text = parts and all(isinstance(part, dict) and part.get("type") in _TEXT_PARTS for part in parts)
    if turn["role"] == "tool" and not (isinstance(content, str) or is_text):
        return json.dumps(content, ensure_ascii=False, default=str), ""
    if parts is None:
        return text_in(turn, "content"), ""
    text = thought = ""
    for part in ({"text": part} if not isinstance(part, dict) else part for part in parts):
        if any(part.get(key) == 0 for key in _LEARNING_KEYS) and turn["role"] == "assistant":
            raise ValueError(
                "a part of an answer is marked as not to be learned, which only a whole turn can be"
            )
        if (kind := part.get("type") or "text") in _TEXT_PARTS:
            text += text_in(part, "text")
        elif kind in _REASONING_KEYS:
            thought += text_in(part, kind if part.get(kind) else "text")
        else:
            raise ValueError(f"a message has a part of the type {kind!r}, and only text can be trained on")
    return text, thought


def _call(call: object) -> dict[str, Any]:
    call = unpacked(call)
    function = isinstance(call, dict) and (call.get("function") or call)
    if not isinstance(call, dict) or not isinstance(function, dict) or not function.get("name"):
        raise ValueError("a tool call needs a 'name' and 'arguments'")
    keys = [key for key, value in function.items() if value and key not in ("name", "id", "type", "index")]
    if keys and not set(keys) & set(_ARGUMENT_KEYS):
        raise ValueError(f"the call of {function['name']} has {keys[0]!r}, and no 'arguments'")
    arguments = unpacked(next((function[key] for key in _ARGUMENT_KEYS if key in keys), {}))
    if not isinstance(arguments, dict):
        raise ValueError(f"the arguments of the call of {function['name']} are not a JSON object")
    made = {"type": "function", "function": {"name": text_in(function, "name"), "arguments": arguments}}
    return {**made, "id": str(call["id"])} if call.get("id") else made
