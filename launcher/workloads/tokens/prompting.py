"""Decides how a model is spoken to: with its chat template or in plain text, and with which system prompt.

A trained model keeps these decisions in its tokenizer_config.json, so that whatever loads it speaks the same way.
"""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any

from launcher.settings.example_data import NO_TEMPLATE, PromptFormat
from launcher.workloads import models
from launcher.workloads.data.chats import Message
from launcher.workloads.data.records import Record
from launcher.workloads.data.shapes import Dialogue, with_input
from launcher.workloads.data.tokenizer import CHAT_TEMPLATE
from launcher.workloads.tokens.template import (
    ANSWER,
    ANSWERING,
    ASKING,
    QUESTION,
    Chat,
    Template,
    UnwritableError,
    shared_length,
)
from launcher.workloads.tokens.turns import Passage, Turns, require_seen

PLAIN, CHAT, THINKING = "plain", "chat", "thinking"
"""These are the values of `prompt_format`. The last is a chat with the template's switch for reasoning on."""
SAVED_KEYS = ("prompt_format", "system_prompt", "chat_template_kwargs")


@dataclass
class Prompting:
    tokenizer: Any
    turns: Turns
    prompt_format: str
    """Says how a plain prompt is written. A conversation always gets the template."""
    system_prompt: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)
    """Holds the formats that records have been written in so far."""
    gave_system_prompt: bool = False
    """A record had no system turn of its own."""

    @classmethod
    def of(
        cls,
        tokenizer: Any,
        settings: PromptFormat | None = None,
        *,
        as_chat: bool | None = None,
        now: datetime | None = None,
    ) -> "Prompting":
        """Follows `as_chat`, else the settings, else how the model was trained, else whether it has a template."""
        settings, saved = settings or PromptFormat(), tokenizer.init_kwargs
        stand_in = None if has_own_template(tokenizer) else _stand_in(tokenizer)
        chosen = saved.get("prompt_format") or (PLAIN if stand_in else CHAT)
        if as_chat is None and settings.chat_template:
            as_chat = settings.chat_template != NO_TEMPLATE
        if as_chat is not None and as_chat == (chosen == PLAIN):
            chosen = CHAT if as_chat else PLAIN
        system = saved.get("system_prompt") if settings.system_prompt is None else settings.system_prompt
        arguments = {**saved.get("chat_template_kwargs", {}), **settings.chat_template_kwargs}
        turns = Turns(Template(tokenizer, stand_in, now or datetime.now()))
        return cls(tokenizer, turns, chosen, system or "", arguments)

    def write(self, prompt: Dialogue, record: Record) -> str | Chat:
        """Returns a dialogue of the record as plain text, or as a chat, with its system prompt and tools."""
        system, prompt = record.get("system") or self.system_prompt, with_input(prompt, record)
        if isinstance(prompt, str):
            if self.prompt_format == PLAIN and not record.get("tools"):
                return self.as_plain(prompt, record)
            self._require_unformatted(prompt)
            prompt = [{"role": "user", "content": prompt}]
        self.used.add(CHAT)
        own = next((turn for turn in prompt[:1] if turn["role"] == "system"), None)
        first: list[Message] = [{"role": "system", "content": system}] if system and not own else []
        if own and (column := record.get("system")) and column.strip() not in own["content"]:
            first, prompt = [{**own, "content": f"{column}\n\n{own['content']}".strip()}], prompt[1:]
        self.gave_system_prompt |= bool(first) and not record.get("system")
        return Chat(
            first + prompt, record.get("tools"), self.arguments | record.get("chat_template_kwargs", {})
        )

    def as_plain(self, text: str, record: Record) -> str:
        self.used.add(PLAIN)
        self.gave_system_prompt |= not record.get("system")
        system = record.get("system") or self.system_prompt
        return f"{system}\n\n{text}" if system else text

    def prompt_text(self, prompt: str | Chat) -> str:
        """Returns what the model is given to answer."""
        if isinstance(prompt, str):
            return prompt
        if self.prompt_format == THINKING:
            self.used.add(THINKING)
            prompt = prompt.thinking()
        text = self.turns.template.render(prompt, as_prompt=True)
        last_answer = max(
            (n for n, turn in enumerate(prompt.messages) if turn["role"] == "assistant"), default=-1
        )
        require_seen(prompt, text, last_answer + 1)
        return text

    def prompt_ids(self, prompt: str | Chat) -> list[int]:
        text = self.prompt_text(prompt)
        return models.encode(self.tokenizer, [text])[0] if isinstance(prompt, str) else self.ids(text)

    def finished_ids(self, dialogue: str | Chat) -> list[int]:
        """Tokenizes an answered dialogue. Plain text gets the end token; a chat ends as its template says."""
        if isinstance(dialogue, str):
            return models.with_end_token(self.tokenizer, models.encode(self.tokenizer, [dialogue])[0])
        turn = self.turns.turn(dialogue, len(dialogue.messages) - 1)
        if turn.needs_switch:
            self.used.add(THINKING)
        return self.ids(turn.context + turn.answer + turn.trailing)

    def ids(self, text: str) -> list[int]:
        """Tokenizes what the template wrote. It has all the special tokens that belong in it."""
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def marked(self, passage: Passage) -> tuple[list[int], list[bool]]:
        """Returns the passage's tokens, and for each whether it is part of an answer."""
        if passage.needs_switch:
            self.used.add(THINKING)
        encoded = self.tokenizer(passage.text, add_special_tokens=False, verbose=False)
        ids, is_answer = encoded["input_ids"], [False] * len(encoded["input_ids"])
        offsets = encoded.encodings[0].offsets if encoded.encodings else None
        first = 0
        for start, end in passage.spans:
            if offsets is None:
                first, last = (shared_length(self.ids(passage.text[:cut]), ids) for cut in (start, end))
            else:
                # Some tokenizers give a token of white space no width.
                first = next((n for n in range(first, len(ids)) if offsets[n][1] > start), len(ids))
                last = next((n for n in range(first, len(ids)) if offsets[n][0] >= end), len(ids))
            is_answer[first:last] = [True] * (last - first)
        return ids, is_answer

    def final_text(self, written: str) -> str:
        """Returns what the model says in the decoded tokens of its turn, without reasoning and special tokens."""
        for opener in self._answer_openers:
            if opener in written:
                written = written.rpartition(opener)[2]
                break
        for token in self.tokenizer.added_tokens_decoder.values():
            written = written.replace(token.content, "") if token.special else written
        return written.strip()

    @cached_property
    def _answer_openers(self) -> list[str]:
        """Returns what the template writes before an answer's text, after reasoning and without any."""
        openers = []
        for turn in ({**ANSWERING, "reasoning_content": QUESTION}, ANSWERING):
            with suppress(UnwritableError):
                answer = self.turns.turn(Chat([ASKING, turn], None, self.arguments), 1).answer
                openers.append(answer.rpartition(QUESTION)[2].partition(ANSWER)[0].strip())
        return [*filter(None, openers), "</think>"]

    def end_ids(self, model: Any) -> set[int]:
        """Returns the tokens at which an answer ends."""
        stops = self.turns.endings.stops if self.used - {PLAIN} else []
        return models.end_token_ids(model, self.tokenizer) | set(self.tokenizer.convert_tokens_to_ids(stops))

    def save_in_tokenizer(self, used: Collection[str], *, generates: bool = True) -> None:
        """Makes the tokenizer say how the model was trained. `used` holds the formats of the stage's records."""
        if not used:
            return
        tokenizer, saved = self.tokenizer, self.tokenizer.init_kwargs
        if CHAT in used:
            tokenizer.chat_template = self.turns.template.text or tokenizer.chat_template
            if generates:
                self._save_stop_tokens()
        chosen = next(name for name in (PLAIN, THINKING, CHAT) if name in used)
        usual = CHAT if has_own_template(tokenizer) else PLAIN
        values = (chosen if chosen != usual else None, self.system_prompt, self.arguments)
        for key, value in zip(SAVED_KEYS, values, strict=True):
            saved.pop(key, None)
            if value:
                saved[key] = value

    def _save_stop_tokens(self) -> None:
        tokenizer, endings = self.tokenizer, self.turns.endings
        if set(endings.stops) <= {tokenizer.eos_token}:
            return
        tokenizer.init_kwargs[models.STOP_TOKENS] = endings.stops
        ending = endings.after_text
        # A template that writes the end token would write another text if that changed.
        if ending.stop and not ending.is_unwritten and "eos_token" not in str(tokenizer.chat_template):
            tokenizer.init_kwargs.setdefault(models.END_OF_TEXT, tokenizer.eos_token)
            tokenizer.eos_token = ending.stop

    def _require_unformatted(self, prompt: str) -> None:
        if any(token in prompt for token in self._turn_tokens):
            raise UnwritableError(
                "the prompt holds the template's tokens already; set data.chat_template=none"
            )

    @cached_property
    def _turn_tokens(self) -> list[str]:
        text = self.turns.template.render(Chat([ASKING, ANSWERING]))
        added = self.tokenizer.added_tokens_decoder.values()
        usual = (self.tokenizer.bos_token, self.tokenizer.eos_token)
        found = [token.content for token in added if token.special and token.content in text]
        return [token for token in found if token not in usual or token.startswith("<|")]


def speak_alike(tokenizer: Any, trained: Any) -> None:
    """Has a base model spoken to as the model that was `trained` from it is. Its own template stays, if it has one."""
    if not has_own_template(tokenizer):
        tokenizer.chat_template = trained.chat_template
    for key in SAVED_KEYS:
        tokenizer.init_kwargs.pop(key, None)
        if key in trained.init_kwargs:
            tokenizer.init_kwargs[key] = trained.init_kwargs[key]


def has_own_template(tokenizer: Any) -> bool:
    """Says whether the tokenizer has a template other than the plain one, which stands in where there is none."""
    return bool(tokenizer.chat_template) and not str(tokenizer.chat_template).endswith(CHAT_TEMPLATE)


def _stand_in(tokenizer: Any) -> str:
    return "{{ bos_token }}" + CHAT_TEMPLATE if models.expects_bos(tokenizer) else CHAT_TEMPLATE
