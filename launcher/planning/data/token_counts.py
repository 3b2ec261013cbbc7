"""Counts tokens without transformers: with a model's tokenizer.json, or by a rule of thumb."""

import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from launcher.agent.files import read_json
from launcher.workloads.data.tokenizer import CHAT_TEMPLATE, train_tokenizer

_TOKENIZED_BYTES = 1 << 18


@dataclass(frozen=True)
class TokenRates:
    a_byte: float
    a_chat: float = 2
    a_turn: float = 4
    """A template adds these to each chat, and to each of its turns."""
    writes_chats: bool = False
    """If true, a prompt and its completion go through the template too."""
    is_measured: bool = False


def guessed_rates(vocabulary: int) -> TokenRates:
    """Returns what is usual for English prose."""
    return TokenRates(1 / min(4.3, 1.45 * (vocabulary / 256) ** 0.4))


def measured_rates(folder: Path, texts: Sequence[str]) -> TokenRates | None:
    """Tokenizes an even sample of the texts. Returns None if the folder has no tokenizer that can be loaded."""
    if (tokenizer := load_tokenizer(folder)) is None:
        return None
    sizes = [len(text.encode(errors="replace")) for text in texts]
    stride = 1 + sum(sizes) // _TOKENIZED_BYTES
    # One at a time, since a batch would start threads in a process that is about to fork.
    sample = [text[:_TOKENIZED_BYTES].encode(errors="replace") for text in texts[::stride]]
    tokens = sum(len(tokenizer.encode(text.decode(), add_special_tokens=False)) for text in sample)
    rate, template = max(1, tokens) / max(1, sum(map(len, sample))), template_in(folder)
    is_own = bool(template) and not template.endswith(CHAT_TEMPLATE)
    with suppress(Exception):  # A template can raise anything.
        one, two = (
            len(tokenizer.encode(_written(template, turns, folder), add_special_tokens=False)) - turns
            for turns in (2, 4)
        )
        return TokenRates(rate, 2 * one - two, (two - one) / 2, is_own, is_measured=True)
    return TokenRates(rate, writes_chats=is_own, is_measured=True)


def rates_of_new_tokenizer(vocabulary: int, texts: Sequence[str]) -> TokenRates | None:
    """Trains a tokenizer on the texts, as the job will on all of them."""
    with suppress(ImportError), tempfile.TemporaryDirectory() as folder:
        return measured_rates(train_tokenizer(texts, vocabulary, Path(folder)), texts)
    return None


def load_tokenizer(folder: Path) -> Any | None:
    try:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception:  # The library raises no narrower type for a file that is missing or damaged.
        return None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def template_in(folder: Path) -> str:
    with suppress(OSError):
        return (folder / "chat_template.jinja").read_text(encoding="utf-8", errors="replace")
    return str(read_json(folder / "tokenizer_config.json").get("chat_template") or "")


def _written(template: str, turns: int, folder: Path) -> str:
    """Writes a chat whose turns have one token each. The template is a stranger's, so it runs in a sandbox."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    config = read_json(folder / "tokenizer_config.json")
    named = {name: config.get(name) or "" for name in ("bos_token", "eos_token")}
    return environment.from_string(
        re.sub(r"\{%-? *(end)?generation *-?%\}", "", template or CHAT_TEMPLATE)
    ).render(
        messages=[{"role": ("user", "assistant")[turn % 2], "content": "a"} for turn in range(turns)],
        strftime_now=datetime.now().strftime,
        **{name: token["content"] if isinstance(token, dict) else token for name, token in named.items()},
    )
