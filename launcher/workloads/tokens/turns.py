"""Works out each answer of a conversation as the model would meet it: what it is given, and what it must write."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from launcher.workloads.data.cells import texts_in
from launcher.workloads.data.chats import Message, is_learned
from launcher.workloads.tokens.endings import Endings
from launcher.workloads.tokens.template import (
    THOUGHT,
    Chat,
    Template,
    UnwritableError,
    inline_reasoning,
    shared_length,
    split_reasoning,
    without_reasoning,
)

_MARK = "q7mark"
_WORD = re.compile(r"[^\W_]+")
_FEW_ANSWERS = 16
_CURE = "choose another with data.chat_template"


@dataclass(frozen=True)
class Turn:
    context: str
    answer: str
    """It ends with the stop token, unless that is `unwritten_stop`."""
    trailing: str = ""
    unwritten_stop: str = ""
    needs_switch: bool = False
    """The template's switch for reasoning was turned on for it."""


@dataclass
class Passage:
    """Holds the text of one example, and where in it the model's answers lie."""

    text: str = ""
    spans: list[tuple[int, int]] = field(default_factory=list)
    needs_switch: bool = False


@dataclass
class Turns:
    template: Template

    @cached_property
    def endings(self) -> Endings:
        return Endings.of(self.template)

    def passages(self, chat: Chat, is_too_long: Callable[[str], bool] = lambda text: False) -> list[Passage]:
        """Returns one passage, or several where the template rewrites an answer once another has followed it."""
        passages, seen, turn = [Passage()], 0, Turn("", "")
        for number in self._numbers(chat, lambda: is_too_long(passages[-1].text)):
            passage, trailing, turn = passages[-1], turn.trailing, self.turn(chat, number)
            require_whole(chat, turn, seen, number)
            if not turn.context.startswith(passage.text):
                passage.text += trailing
                passages.append(passage := Passage())
            passage.text, seen = turn.context + turn.answer + turn.unwritten_stop, number + 1
            passage.spans.append((len(turn.context), len(passage.text)))
            passage.needs_switch |= turn.needs_switch
        last = passages[-1]
        whole = self.template.render(chat) if seen < len(chat.messages) else ""
        last.text = whole if whole.startswith(last.text) else last.text + turn.trailing
        return passages

    def _numbers(self, chat: Chat, is_past_the_width: Callable[[], bool]) -> Iterator[int]:
        """Yields the answers' places. Each costs a rendering, so past the width only the last is of interest."""
        numbers = [number for number, turn in enumerate(chat.messages) if number and is_learned(turn)]
        for count, number in enumerate(numbers, 1):
            if count % _FEW_ANSWERS == 0 and is_past_the_width():
                yield numbers[-1]
                return
            yield number

    def turn(self, chat: Chat, number: int) -> Turn:
        message = chat.messages[number]
        reasoning, _ = split_reasoning(message)
        style = None if reasoning is None else self.template.reasoning_style(message)
        needs_switch = bool(style and style.needs_switch and reasoning and reasoning.strip())
        asked = (chat.thinking() if needs_switch else chat).until(number)
        if style and style.is_dropped:
            context, answer = self._with_dropped_reasoning(asked, message)
        else:
            context, answer = self._parted(asked, message)
        ending = self.endings.after_calls if message.get("tool_calls") else self.endings.after_text
        trailing = ending.trailing if answer.endswith(ending.trailing) else ""
        stop = ending.stop if ending.is_unwritten and ending.stop else ""
        return Turn(context, answer.removesuffix(trailing), trailing, stop, needs_switch)

    def _parted(self, asked: Chat, message: Message) -> tuple[str, str]:
        """Returns the text before the answer, and the answer."""
        render, count = self.template.render, len(asked.messages)
        prompt, whole = render(asked, as_prompt=True), render(asked.until(count, message))
        if whole.startswith(prompt):
            return prompt, whole[len(prompt) :]
        # The template opens an answer otherwise than it stores one, or moves the system turn. A mark at the end
        # of the last turn shows from where to compare the two.
        last = asked.messages[-1]
        marked = asked.until(count - 1, {**last, "content": last["content"] + _MARK})
        opening, stored = (
            text.rpartition(_MARK)[2]
            for text in (render(marked, as_prompt=True), render(marked.until(count, message)))
        )
        shared = opening[: shared_length(opening, stored)]
        # `<think>` and `</think>` share a character, but part before it.
        if shared.rfind("<") > shared.rfind(">"):
            shared = shared[: shared.rfind("<")]
        # The larger Gemma 4 models are given an empty thought to answer after, which no stored answer has.
        if opening[len(shared) :].split() == "".join(THOUGHT).split():
            return prompt, stored[len(shared) :]
        return prompt.removesuffix(opening) + shared, stored[len(shared) :]

    def _with_dropped_reasoning(self, asked: Chat, message: Message) -> tuple[str, str]:
        """Puts reasoning that the template would drop between the prompt and the answer."""
        prompt = self.template.render(asked, as_prompt=True)
        context, answer = self._parted(asked, without_reasoning(message))
        reasoning = inline_reasoning(message).removesuffix(split_reasoning(message)[1])
        if self.template.has_thought_channel:
            thought = split_reasoning(message)[0] or ""
            reasoning = thought.join(THOUGHT) if thought.strip() else ""
        elif prompt.rstrip().endswith("<think>"):
            context, reasoning = prompt, reasoning.lstrip().removeprefix("<think>").lstrip("\n")
        return context, reasoning + answer.removeprefix("</think>")


def require_whole(chat: Chat, turn: Turn, first: int, number: int) -> None:
    """Raises if the template has left out a part of the answer, or of the turns from `first` on that lead to it."""
    require_seen(chat.until(number), turn.context, first)
    message = chat.messages[number]
    for call in message.get("tool_calls", ()):
        if not _holds(turn.answer, call["function"]):
            several = (
                "several calls in one turn"
                if _holds(turn.answer, message["tool_calls"][0]["function"])
                else ""
            )
            raise UnwritableError(f"the chat template cannot write {several or 'tool calls'}; {_CURE}")
    reasoning, text = split_reasoning(message)
    # Beside calls, most templates have no place for text.
    for part in (reasoning or "", "" if message.get("tool_calls") else text):
        if part not in turn.answer and not _holds(turn.answer, [part[:80], part[-80:]]):
            raise UnwritableError(f"the chat template leaves out a part of the answer; {_CURE}")


def require_seen(chat: Chat, text: str, first: int = 0) -> None:
    """Raises if `text` lacks the chat's tools, or one of its turns from `first` on."""
    schemas = (tool["function"] for tool in chat.tools or () if not first)
    if not all(_holds(text, [schema["name"], schema.get("description")]) for schema in schemas):
        raise UnwritableError(f"the chat template has no place for tools; {_CURE}")
    for message in chat.messages[first:]:
        if message["role"] != "assistant" and not _holds(text, message["content"]):
            raise UnwritableError(
                f"the chat template leaves out a turn of the role {message['role']!r}; {_CURE}"
            )


def _holds(text: str, value: object) -> bool:
    """Says whether each string in `value` shows in the text. Templates quote and trim, so one word stands for it."""
    words = (max(_WORD.findall(own[:200]), key=len, default="") for own in texts_in(value))
    return all(word in text or word.encode("unicode_escape").decode() in text for word in words)
