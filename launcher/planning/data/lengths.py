"""Measures records with a training stage's tokenizer, where that is on the launching machine."""

import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.agent.files import read_json
from launcher.planning.data.token_counts import load_tokenizer, template_in
from launcher.settings.base import with_values
from launcher.settings.example_data import NO_TEMPLATE
from launcher.settings.training import ModelSettings
from launcher.settings.training_rules import DEFAULT_WIDTH, position_limit
from launcher.stages.model_configs import cached_snapshot
from launcher.workloads.data.account import Account, Entry
from launcher.workloads.data.cells import texts_in
from launcher.workloads.data.shapes import flaw_to_imitate
from launcher.workloads.data.tokenizer import CHAT_TEMPLATE
from launcher.workloads.stage_run import WorkloadError

if TYPE_CHECKING:
    from launcher.workloads.preview import Tokenizing

# What special tokens and a chat template may add. Too high a guess only costs an exact count.
_ADDED_TO_TEXT = 4
_ADDED_TO_CHAT = 48
_ADDED_TO_TURN = 6


@dataclass(frozen=True)
class Lengths:
    settings: ModelSettings
    model: Path
    tokenizer: Path
    shape: str
    new_tokens: int
    rough_width: int
    as_chat: bool | None
    imitates_pairs: bool

    @classmethod
    def of(cls, details: Mapping[str, Any]) -> "Lengths | None":
        """Returns None unless the model's config and tokenizer are on this machine and need no remote code."""
        settings = ModelSettings.model_validate(details["model"])
        model = folder_of(settings.hf_model_name_or_path, settings.revision)
        tokenizer = folder_of(settings.tokenizer, None) if settings.tokenizer else model
        if model is None or tokenizer is None or settings.trust_remote_code:
            return None
        if (template := settings.data.chat_template) not in (None, NO_TEMPLATE) and not os.path.isfile(
            template or ""
        ):
            if (folder := folder_of(template, None)) is None:
                return None
            settings = with_values(settings, {"data.chat_template": str(folder)})
        positions = position_limit(read_json(model / "config.json"))
        width = settings.max_context_width or min(DEFAULT_WIDTH, positions or DEFAULT_WIDTH)
        if positions and settings.fit_context_width:
            width = min(width, positions)
        return cls(
            settings,
            model,
            tokenizer,
            details["shape"],
            details.get("max_new_tokens", 0),
            width,
            details.get("apply_chat_template"),
            details.get("imitates_pairs", False),
        )

    def possibly_lost(self, entries: Sequence[Entry]) -> list[Entry]:
        """Returns the records that may be too long, or beyond a template, without importing transformers."""
        lost = {id(entry) for entry in self._possibly_too_long(entries)}
        return [entry for entry in entries if id(entry) in lost or self._may_be_unwritable(entry.record)]

    def _may_be_unwritable(self, record: Mapping[str, Any]) -> bool:
        """Says whether the record has more than questions and answers in turn, which every template writes."""
        data, prompt = self.settings.data, record.get("prompt")
        if "text" in record and self.shape == "example":
            return False
        if self.imitates_pairs and flaw_to_imitate(dict(record)):
            return True
        if (
            data.system_prompt
            or data.chat_template not in (None, NO_TEMPLATE)
            or record.keys() & {"tools", "system"}
        ):
            return True
        turns: list[Any] = next(
            (record[key] for key in ("messages", "chosen", "prompt") if isinstance(record.get(key), list)), []
        )
        is_plain = all(
            turn["role"] == ("user", "assistant")[number % 2] and "tool_calls" not in turn
            for number, turn in enumerate(turns)
        )
        return not is_plain or (isinstance(prompt, str) and ("<|" in prompt or not prompt.strip()))

    def _possibly_too_long(self, entries: Sequence[Entry]) -> list[Entry]:
        room = self.rough_width - self.new_tokens
        # A token holds a byte at least, so short records need no tokenizer.
        long = [
            (entry, text, added)
            for entry in entries
            for text, added in self._sequences(entry.record)
            if len(text.encode(errors="replace")) + added > room
        ]
        if long and (counts := self._token_counts([text for _, text, _ in long])):
            long = [found for found, count in zip(long, counts, strict=True) if count + found[2] > room]
        return list({id(entry): entry for entry, _, _ in long}.values())

    def measure(self, entries: Sequence[Entry], account: Account) -> int | None:
        """Tokenizes with the job's own code, noting losses in `account`. Returns the model's context length."""
        if (tokenizing := self._tokenizing()) is None:
            return None
        deque(tokenizing.examples(entries, account), maxlen=0)
        return tokenizing.widest

    def first_that_would_differ(self, entries: Sequence[Entry]) -> Entry | None:
        """Returns a record whose tokens are not those of the releases that kept no digest of them."""
        if (tokenizing := self._tokenizing()) is None:
            return None
        from launcher.workloads.training.earlier_tokens import would_differ

        return next(
            (one for one in entries if would_differ(one.record, self.shape, tokenizing.prompting)), None
        )

    def _tokenizing(self) -> "Tokenizing | None":
        try:
            from launcher.workloads import models
            from launcher.workloads.preview import Tokenizing

            config = models.load_config(self.model, self.settings.config_overrides)
            tokenizer = models.load_tokenizer(self.tokenizer)
        except (ImportError, WorkloadError):
            return None  # The job may have the libraries and files that are missing here.
        return Tokenizing(
            self.settings, config, tokenizer, self.shape, self.as_chat, self.new_tokens, self.imitates_pairs
        )

    def _sequences(self, record: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
        """Yields the text of each sequence in the record, and how many tokens a template may add to it."""
        if self.shape == "pair":
            dialogues = [record["chosen"], record["rejected"]]
        elif self.shape == "prompt":
            dialogues = [record["prompt"]]
        elif "text" in record:
            dialogues = []
            if "label" in record:
                yield record["text"] + record.get("text_pair", ""), _ADDED_TO_TEXT
        else:
            dialogues = [record.get("messages") or record["prompt"] + record["completion"]]
        for dialogue in dialogues:
            if isinstance(dialogue, str) and not self._has_template:
                yield dialogue + (record.get("input") or ""), _ADDED_TO_TEXT
                continue
            turns = 2 if isinstance(dialogue, str) else len(dialogue)
            yield (
                "\n".join(texts_in([dialogue, record.get("input")])),
                _ADDED_TO_CHAT + _ADDED_TO_TURN * turns,
            )

    @cached_property
    def _has_template(self) -> bool:
        return template_in(self.tokenizer) not in ("", CHAT_TEMPLATE)

    def _token_counts(self, texts: list[str]) -> list[int] | None:
        if (tokenizer := load_tokenizer(self.tokenizer)) is None:
            return None
        # One at a time, since a batch would start threads in a process that is about to fork.
        return [len(tokenizer.encode(text, add_special_tokens=False)) for text in texts]


def folder_of(name: str | None, revision: str | None) -> Path | None:
    if name is None:
        return None
    if not name.startswith("/"):
        return cached_snapshot(name, revision)
    return Path(name) if os.path.isdir(name) else None
