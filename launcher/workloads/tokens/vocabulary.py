"""Gives a tokenizer what a stage asks for: another chat template, and new special tokens."""

import itertools
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import AddedToken

from launcher.settings.example_data import NO_TEMPLATE
from launcher.settings.training import TrainingData
from launcher.workloads import models
from launcher.workloads.data.cells import texts_in
from launcher.workloads.data.records import Record
from launcher.workloads.data.tokenizer import train_tokenizer
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.tokens.endings import closing_of
from launcher.workloads.tokens.prompting import has_own_template
from launcher.workloads.tokens.template import (
    ANSWER,
    ANSWERING,
    ASKING,
    CALLING,
    TOOLS,
    Chat,
    Template,
    UnwritableError,
)

_BARRED_TAG = re.compile(r"<[|｜][^\s<>{}'\"]+[|｜]>")
_TAG = re.compile(r"<[^\s<>]+>")
_LARGEST_TEMPLATE = 1 << 20
_TOKENIZER_TEXTS = 200_000
_SENTINELS = 100


def adopt_template(tokenizer: Any, source: str | None, *, adds_tokens: bool = True) -> None:
    """Takes the template of a Jinja file or of a model, as `data.chat_template` names it."""
    if source in (None, NO_TEMPLATE):
        return
    if os.path.isfile(source or "") or str(source).endswith((".jinja", ".j2", ".jinja2")):
        tokenizer.chat_template, theirs = _read(Path(str(source))), None
    else:
        try:
            theirs = models.load_tokenizer(str(source))
        except WorkloadError as error:
            raise WorkloadError(
                f"data.chat_template takes a Jinja file, a model or `none`, but {error}"
            ) from None
        if not has_own_template(theirs):
            raise WorkloadError(
                f"data.chat_template: {source} has no chat template. Name its instruction-tuned model."
            )
        tokenizer.chat_template = theirs.chat_template
    template = Template(tokenizer)
    try:
        written = template.render(Chat([ASKING, ANSWERING, ASKING]), as_prompt=True)
    except UnwritableError as error:
        raise WorkloadError(
            f"data.chat_template: {source} cannot write a question and its answer: {error}"
        ) from None
    if ANSWER not in written:
        raise WorkloadError(
            f"data.chat_template: {source} does not write the `messages`. Name a Jinja chat template."
        )
    if not adds_tokens:
        return
    if theirs is None:
        with suppress(UnwritableError):
            called = [ASKING, {**CALLING, "reasoning_content": ANSWER}, {**ASKING, "role": "tool"}, ANSWERING]
            written += template.render(Chat(called, TOOLS))
        tags = [*_BARRED_TAG.findall(written), *_TAG.findall(closing_of(template))]
        add_special_tokens(tokenizer, tags)
    else:
        text = written + str(theirs.chat_template)
        added = theirs.added_tokens_decoder.values()
        _add(tokenizer, (token for token in added if token.content.strip() and token.content in text))


def adopt_settings(tokenizer: Any, settings: TrainingData) -> None:
    add_special_tokens(tokenizer, settings.special_tokens)
    adopt_template(tokenizer, settings.chat_template)


def new_tokenizer(records: Iterable[Record], settings: TrainingData, config: Any, folder: Path) -> None:
    """Trains a tokenizer for a new model, and saves it in `folder`."""
    contents = (
        [turn["content"] for turn in record["messages"]] if "messages" in record else texts_in(record)
        for record in records
    )
    texts = itertools.islice(itertools.chain.from_iterable(contents), _TOKENIZER_TEXTS)
    train_tokenizer(
        texts,
        config.get_text_config().vocab_size,
        folder,
        sentinels=_SENTINELS if config.is_encoder_decoder else 0,
    )
    if settings.chat_template or settings.special_tokens:
        adopt_settings(tokenizer := models.load_tokenizer(folder), settings)
        tokenizer.save_pretrained(folder)


def add_special_tokens(tokenizer: Any, texts: Iterable[str]) -> None:
    _add(tokenizer, (AddedToken(text, special=True, normalized=False) for text in dict.fromkeys(texts)))


def adopt_checkpoint(tokenizer: Any, checkpoint: Path, *, trust_remote_code: bool) -> None:
    """Takes the template and the added tokens that a run began with, whatever has become of their source."""
    theirs = models.load_tokenizer(checkpoint, trust_remote_code=trust_remote_code)
    tokenizer.chat_template = theirs.chat_template
    _add(tokenizer, (token for _, token in sorted(theirs.added_tokens_decoder.items())))


def template_tokens(tokenizer: Any) -> list[int]:
    """Returns the added tokens that the tokenizer's template names."""
    text, added = str(tokenizer.chat_template), tokenizer.get_added_vocab()
    return sorted(number for token, number in added.items() if token.strip() and token in text)


def _add(tokenizer: Any, tokens: Iterable[Any]) -> None:
    known = tokenizer.get_added_vocab()
    if new := [token for token in tokens if token.content not in known]:
        tokenizer.add_tokens(new)


def _read(file: Path) -> str:
    try:
        if file.stat().st_size > _LARGEST_TEMPLATE:
            raise WorkloadError(f"data.chat_template: {file} is over a megabyte. Name a Jinja chat template.")
        return file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise WorkloadError(f"data.chat_template: cannot read {file} as UTF-8 text: {error}") from None
