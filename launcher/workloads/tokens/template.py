"""Renders a conversation with a chat template, in the form that this template reads.

What a template reads is found by rendering made-up conversations with it.
"""

import itertools
import json
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any

from launcher.workloads.data.chats import Message

THINKING = {"enable_thinking": True, "thinking": True}
"""Templates call the switch for reasoning by one of these names."""
THOUGHT = ("<|channel>thought\n", "\n<channel|>")
"""Gemma 4 reasons between these. Some of its templates never write them, and only strip them."""

_INLINE_REASONING = re.compile(r"(?:\s*<think>|(?=.*?(?:\n</think>|</think>\n)))(.*?)</think>(.*)", re.DOTALL)
"""Without an opening tag, the closing one counts only at the edge of a line. An answer may speak of the tag."""


class UnwritableError(Exception):
    """The template cannot write this conversation. The message is the reason in the stage's account."""


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """These are variables of the template."""

    def until(self, end: int, *more: Message) -> "Chat":
        return replace(self, messages=[*self.messages[:end], *more])

    def thinking(self) -> "Chat":
        return replace(self, arguments={**THINKING, **self.arguments})


QUESTION, ANSWER, _REASONING, _ARGUMENT = "q7question", "q7answer", "q7reasoning", "q7argument"
ASKING: Message = {"role": "user", "content": QUESTION}
ANSWERING: Message = {"role": "assistant", "content": ANSWER}
CALLING: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "look", "arguments": {"word": _ARGUMENT}}}],
}
_PARAMETERS = {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}}
TOOLS = [
    {"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": _PARAMETERS}}
]


@dataclass(frozen=True)
class ReasoningStyle:
    as_field: bool = False
    is_dropped: bool = False
    """The template leaves reasoning out, even of the last answer."""
    needs_switch: bool = False


@dataclass(frozen=True)
class _Form:
    as_parts: bool = False
    arguments_as_text: bool = False
    omits_empty_content: bool = False


@dataclass
class Template:
    tokenizer: Any
    text: str | None = None
    """This template stands in for the tokenizer's."""
    now: datetime = field(default_factory=datetime.now)
    """Some templates write the date, which must not move within a run."""

    def render(self, chat: Chat, *, as_prompt: bool = False) -> str:
        """Returns the text of the chat. `as_prompt` adds what opens the model's next answer."""
        turns = [self._with_reasoning(turn) for turn in _with_call_ids(chat.messages)]
        return self._apply(replace(chat, messages=turns), self._form, as_prompt)

    def reasoning_style(self, turn: Message) -> ReasoningStyle:
        return self._style_before_calls if turn.get("tool_calls") else self._style_before_text

    @cached_property
    def has_thought_channel(self) -> bool:
        """Says whether the model reasons between the marks `THOUGHT`, and would take `<think>` for plain text."""
        return THOUGHT[1].strip() in self.tokenizer.get_chat_template(self.text)

    def _apply(self, chat: Chat, form: _Form, as_prompt: bool = False) -> str:
        try:
            text: str = self.tokenizer.apply_chat_template(
                [_in_form(turn, form) for turn in chat.messages],
                tools=chat.tools or None,
                chat_template=_at_date(self.tokenizer.get_chat_template(self.text, chat.tools), self.now),
                tokenize=False,
                add_generation_prompt=as_prompt,
                **chat.arguments,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise UnwritableError(
                f"the chat template refuses it: {textwrap.shorten(str(error), 160, placeholder=' ...')}"
            ) from None
        return text

    def _try(self, chat: Chat, form: _Form, as_prompt: bool = False) -> str:
        with suppress(UnwritableError):
            return self._apply(replace(chat, messages=list(_with_call_ids(chat.messages))), form, as_prompt)
        return ""

    @cached_property
    def _form(self) -> _Form:
        plain = self._try(Chat([ASKING, ANSWERING]), _Form())
        form = _Form(
            as_parts=ANSWER not in plain and ANSWER in self._try(Chat([ASKING, ANSWERING]), _Form(True))
        )
        forms = (_Form(form.as_parts, as_text, omits) for as_text in (False, True) for omits in (False, True))
        return next(
            (one for one in forms if _ARGUMENT in self._try(Chat([ASKING, CALLING], TOOLS), one)), form
        )

    @cached_property
    def _style_before_text(self) -> ReasoningStyle:
        return self._find_style(Chat([ASKING]), ANSWERING)

    @cached_property
    def _style_before_calls(self) -> ReasoningStyle:
        return self._find_style(Chat([ASKING], TOOLS), CALLING)

    def _find_style(self, asked: Chat, turn: Message) -> ReasoningStyle:
        """Finds the first way in which the model's reasoning follows the prompt that it is given."""
        in_field = {**turn, "reasoning_content": _REASONING}
        inline = {**turn, "content": inline_reasoning(in_field)}
        answers = [in_field] if self.has_thought_channel else [in_field, inline]
        for answer, needs_switch in itertools.product(answers, (False, True)):
            chat = asked.thinking() if needs_switch else asked
            prompt, whole = self._try(chat, self._form, True), self._try(chat.until(1, answer), self._form)
            is_closed = prompt.rstrip().endswith("</think>")
            if _REASONING in whole and whole.startswith(prompt) and not is_closed:
                return ReasoningStyle(as_field=answer is in_field, needs_switch=needs_switch)
        prompts = (self._try(chat, self._form, True) for chat in (asked, asked.thinking()))
        return ReasoningStyle(
            as_field=self.has_thought_channel, is_dropped=True, needs_switch=len(set(prompts)) > 1
        )

    def _with_reasoning(self, turn: Message) -> Message:
        reasoning, answer = split_reasoning(turn)
        if reasoning is None:
            return turn
        if self.reasoning_style(turn).as_field:
            return {**turn, "reasoning_content": reasoning, "content": answer}
        return {**without_reasoning(turn), "content": inline_reasoning(turn)}


def split_reasoning(turn: Message) -> tuple[str | None, str]:
    """Returns an answer's reasoning, whether it is a field or inline, and the text after it."""
    content = turn["content"]
    if turn["role"] == "assistant" and "reasoning_content" in turn:
        return turn["reasoning_content"], content
    match = turn["role"] == "assistant" and "</think>" in content and _INLINE_REASONING.fullmatch(content)
    return (match[1].strip("\n"), match[2].lstrip()) if match else (None, content)


def inline_reasoning(turn: Message) -> str:
    if "reasoning_content" not in turn:
        return str(turn["content"])
    return f"<think>\n{turn['reasoning_content']}\n</think>\n\n{turn['content']}"


def without_reasoning(turn: Message) -> Message:
    rest = {key: value for key, value in turn.items() if key != "reasoning_content"}
    return {**rest, "content": split_reasoning(turn)[1]}


@lru_cache(16)
def _at_date(template: str, now: datetime) -> str:
    """Puts a macro before the template that hides transformers' clock. No function can be passed to a template."""
    if "strftime_now" not in template:
        return template
    codes = sorted(set(re.findall(r"%-?[aAbBdeHIjmMpSyY]", template)))
    filters = "".join(f"|replace({code!r}, {now.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + template


def _with_call_ids(messages: list[Message]) -> Iterator[Message]:
    """Gives each call an id, and each result its call's id and name. Some templates link the two by those."""
    count, waiting = 0, list[dict[str, Any]]()
    for turn in messages:
        if calls := turn.get("tool_calls"):
            # Mistral's templates take nine letters and digits.
            waiting = [{"id": f"call{number:05}", **call} for number, call in enumerate(calls, count)]
            count += len(calls)
            yield {**turn, "tool_calls": list(waiting)}
        elif turn["role"] == "tool" and waiting:
            call = next((call for call in waiting if call["id"] == turn.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            yield {"name": call["function"]["name"], **turn, "tool_call_id": call["id"]}
        else:
            yield turn


def _in_form(turn: Message, form: _Form) -> Message:
    turn = {key: value for key, value in turn.items() if key != "weight"}
    if "tool_calls" in turn and form.arguments_as_text:
        turn["tool_calls"] = [
            {**call, "function": {**call["function"], "arguments": _as_json(call["function"]["arguments"])}}
            for call in turn["tool_calls"]
        ]
    if "tool_calls" in turn and form.omits_empty_content and not turn["content"]:
        del turn["content"]
    elif form.as_parts:
        turn["content"] = [{"type": "text", "text": turn["content"]}]
    return turn


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (one, other) in pairs if one != other), min(len(first), len(second)))
