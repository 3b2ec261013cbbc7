"""Measures records with a training stage's tokenizer, where that is on the launching machine."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.agent.files import read_json
from launcher.settings.training import ModelSettings
from launcher.settings.training_rules import DEFAULT_WIDTH, position_limit
from launcher.stages.model_configs import cached_snapshot
from launcher.workloads.data.account import Account, Entry
from launcher.workloads.stage_run import WorkloadError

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

    @classmethod
    def of(cls, details: Mapping[str, Any]) -> "Lengths | None":
        """Returns None unless the model's config and tokenizer are on this machine and need no remote code."""
        settings = ModelSettings.model_validate(details["model"])
        model = _folder(settings.hf_model_name_or_path, settings.revision)
        tokenizer = _folder(settings.tokenizer, None) if settings.tokenizer else model
        if model is None or tokenizer is None or settings.trust_remote_code:
            return None
        positions = position_limit(read_json(model / "config.json"))
        width = settings.max_context_width or min(DEFAULT_WIDTH, positions or DEFAULT_WIDTH)
        return cls(settings, model, tokenizer, details["shape"], details.get("max_new_tokens", 0), width)

    def possibly_too_long(self, entries: Sequence[Entry]) -> list[Entry]:
        """Returns the records that may be too long, without importing transformers."""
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

    def measure(self, entries: Iterable[Entry], account: Account) -> int | None:
        """Tokenizes with the job's own code, noting losses in `account`. Returns the model's context length."""
        try:
            from launcher.workloads import models
            from launcher.workloads.rlhf.dialogues import tokenized_pairs, tokenized_prompts
            from launcher.workloads.training.examples import Encoder
            from launcher.workloads.training.width import widest, width_of

            config = models.load_config(self.model, self.settings.config_overrides)
            tokenizer = models.load_tokenizer(self.tokenizer)
        except (ImportError, WorkloadError):
            return None  # The job may have the libraries and files that are missing here.
        width = width_of(self.settings, config)
        tokenized: Iterator[object]
        if self.shape == "pair":
            tokenized = tokenized_pairs(entries, tokenizer, width, account)
        elif self.shape == "prompt":
            tokenized = tokenized_prompts(entries, tokenizer, width, self.new_tokens, account)
        else:
            encoder = Encoder.of(self.settings, tokenizer, models.Kind.of(config), width)
            tokenized = encoder.accounted(entries, account)
        deque(tokenized, maxlen=0)
        return widest(self.settings, config)

    def _sequences(self, record: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
        """Yields the text of each sequence in the record, and how many tokens a template may add to it."""
        if self.shape == "pair":
            dialogues = [record["chosen"], record["rejected"]]
        elif self.shape == "prompt":
            dialogues = [record["prompt"]]
        elif "text" in record:
            dialogues = []
        else:
            dialogues = [record.get("messages") or record["prompt"] + record["completion"]]
        for dialogue in dialogues:
            if isinstance(dialogue, str):
                yield dialogue, _ADDED_TO_TEXT
            else:
                yield "\n".join(texts_in(dialogue)), _ADDED_TO_CHAT + _ADDED_TO_TURN * len(dialogue)

    def _token_counts(self, texts: list[str]) -> list[int] | None:
        try:
            from tokenizers import Tokenizer

            tokenizer = Tokenizer.from_file(str(self.tokenizer / "tokenizer.json"))
        except Exception:  # The library raises no narrower type for a file that is missing or damaged.
            return None
        tokenizer.no_padding()
        tokenizer.no_truncation()
        # One at a time, since a batch would start threads in a process that is about to fork.
        return [len(tokenizer.encode(text, add_special_tokens=False)) for text in texts]


def texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)


def _folder(name: str | None, revision: str | None) -> Path | None:
    if name is None:
        return None
    if not name.startswith("/"):
        return cached_snapshot(name, revision)
    return Path(name) if os.path.isdir(name) else None
