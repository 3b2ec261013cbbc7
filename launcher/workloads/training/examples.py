"""Turns records (text, prompt and completion, or chat) into tokenized examples for a kind of model."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from launcher.settings.training import ModelSettings
from launcher.workloads.data.account import EMPTY, TOO_LONG, Account, Entry
from launcher.workloads.data.languages import require_languages, set_languages
from launcher.workloads.data.records import Record
from launcher.workloads.data.shapes import Message
from launcher.workloads.data.shards import SPLITS, Split
from launcher.workloads.data.tokenizer import CHAT_TEMPLATE
from launcher.workloads.models import Kind, encode, with_end_token
from launcher.workloads.stage_run import WorkloadError

IGNORED = -100
"""Labels a position that has no loss."""

Example = dict[str, list[int]]
"""Holds `input_ids`, and `labels` unless it is plain text, whose targets are made when it is batched."""

_RECORDS_AT_ONCE = 256


@dataclass
class Encoder:
    """Tokenizes records. Long text is split into windows; a long pair or chat is cut at the end, and counted."""

    tokenizer: Any
    kind: Kind
    max_length: int
    concatenate: bool = False
    """Joins documents into full windows, as pre-training does."""
    loss_on_prompt: bool = False

    @classmethod
    def of(cls, settings: ModelSettings, tokenizer: Any, kind: Kind, width: int) -> "Encoder":
        """Makes the encoder that a training stage's settings describe, and gives the tokenizer their languages."""
        data = settings.data
        set_languages(tokenizer, data.source_language, data.target_language)
        concatenate = settings.is_new if data.concatenate is None else data.concatenate
        return cls(tokenizer, kind, width, concatenate, data.loss_on_prompt)

    def examples(self, records: Iterable[Record]) -> Iterator[Example]:
        """Yields the examples of records that are accounted for elsewhere."""
        entries = (Entry(record, "train", "", line) for line, record in enumerate(records, 1))
        return (example for _, example in self.accounted(entries, Account()))

    def accounted(self, entries: Iterable[Entry], account: Account) -> Iterator[tuple[Split, Example]]:
        """Yields the examples of `as_example` records with their splits, and notes each outcome in `account`."""
        pending: dict[Split, list[int]] = {side: [] for side in SPLITS}
        stream = iter(entries)
        while chunk := list(itertools.islice(stream, _RECORDS_AT_ONCE)):
            texts = [text for entry in chunk if (text := self._plain_text(entry.record)) is not None]
            documents = iter(self._documents(texts) if texts else ())
            for entry in chunk:
                if "text" not in entry.record and self.kind is not Kind.MASKED:
                    yield from ((entry.side, example) for example in self._supervised(entry, account))
                    continue
                document, joins = next(documents), self.concatenate and "text" in entry.record
                if len(document) < (1 if joins else 2):
                    account.drop(entry, "a single token" if document else EMPTY)
                    continue
                account.keep(entry)
                if joins:
                    ids = pending[entry.side]
                    ids += document
                    document = ids[: len(ids) - len(ids) % self.window]
                    del ids[: len(document)]
                yield from ((entry.side, example) for example in self._windows(document))
        yield from ((side, example) for side, ids in pending.items() for example in self._windows(ids))

    @property
    def window(self) -> int:
        """Returns the tokens of plain text in one example. Batching adds special tokens unless the model is causal."""
        return self.max_length if self.kind is Kind.CAUSAL else max(2, self.max_length - 2)

    def prompt_and_answer(self, record: Record) -> tuple[str, str]:
        """Returns a pair as it is, or a chat as everything before its last answer and that answer."""
        if "messages" not in record:
            return record["prompt"], record["completion"]
        messages = record["messages"]
        last = max(number for number, turn in enumerate(messages) if turn["role"] == "assistant")
        prompt = render_chat(self.tokenizer, messages[:last], add_generation_prompt=True)
        return prompt, messages[last]["content"]

    def _documents(self, texts: list[str]) -> list[list[int]]:
        if self.kind is not Kind.CAUSAL:
            return list(self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"])
        encoded = encode(self.tokenizer, texts)
        return [
            with_end_token(self.tokenizer, ids) if text.strip() else []
            for ids, text in zip(encoded, texts, strict=True)
        ]

    def _windows(self, ids: list[int]) -> Iterator[Example]:
        for start in range(0, len(ids) - 1, self.window):
            yield {"input_ids": ids[start : start + self.window]}

    def _plain_text(self, record: Record) -> str | None:
        if "text" in record:
            return str(record["text"])
        return " ".join(self.prompt_and_answer(record)) if self.kind is Kind.MASKED else None

    def _supervised(self, entry: Entry, account: Account) -> Iterator[Example]:
        record = entry.record
        if self.kind is Kind.SEQ2SEQ:
            ids, labels = self._source_and_target(*self.prompt_and_answer(record))
        else:
            ids, labels = self._chat(record["messages"]) if "messages" in record else self._pair(record)
            labels = [IGNORED, *(ids if self.loss_on_prompt else labels)[1:]]
        length = max(len(ids), len(labels))
        if all(label == IGNORED for label in labels):
            account.drop(entry, EMPTY)
        elif all(label == IGNORED for label in labels[: self.max_length]):
            account.drop(entry, TOO_LONG, length)
        else:
            if length > self.max_length:
                account.cut(entry, length)
            else:
                account.keep(entry)
            yield {"input_ids": ids[: self.max_length], "labels": labels[: self.max_length]}

    def _source_and_target(self, source: str, target: str) -> tuple[list[int], list[int]]:
        require_languages(self.tokenizer)
        encoded = self.tokenizer(source, text_target=target, verbose=False)
        # mBART puts the language's code after the end token.
        ids, labels = (
            side if self.tokenizer.eos_token_id in side[-2:] else with_end_token(self.tokenizer, side)
            for side in (encoded["input_ids"], encoded["labels"])
        )
        return ids, labels

    def _pair(self, record: Record) -> tuple[list[int], list[int]]:
        prompt, whole = encode(self.tokenizer, [record["prompt"], record["prompt"] + record["completion"]])
        ids = with_end_token(self.tokenizer, whole)
        start = shared_length(prompt, ids)
        return ids, [IGNORED] * start + ids[start:]

    def _chat(self, messages: list[Message]) -> tuple[list[int], list[int]]:
        text = render_chat(self.tokenizer, messages)
        cuts = [text[:cut] for span in self._answer_spans(messages, text) for cut in span]
        ids, *prefixes = encode(self.tokenizer, [text, *cuts])
        edges = [shared_length(prefix, ids) for prefix in prefixes]
        labels = [IGNORED] * len(ids)
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            labels[start:end] = ids[start:end]
        return ids, labels

    def _answer_spans(self, messages: list[Message], text: str) -> Iterator[tuple[int, int]]:
        """Yields where each answer lies in the rendered chat, with the token that ends its turn."""
        for number, turn in enumerate(messages):
            if turn["role"] != "assistant" or number == 0:
                continue
            before = render_chat(self.tokenizer, messages[:number], add_generation_prompt=True)
            through = render_chat(self.tokenizer, messages[: number + 1])
            if text.startswith(before) and text.startswith(through):
                start, end = len(before), len(through)
            else:
                # Some templates rewrite earlier turns, or open an answer otherwise than they store it.
                stand_in = {**turn, "content": "\0"}
                marked = render_chat(self.tokenizer, [*messages[:number], stand_in, *messages[number + 1 :]])
                start = shared_length(marked, text)
                end = max(start, len(text) - shared_length(reversed(marked), reversed(text)))
                closers = (token for token in self.tokenizer.get_added_vocab() if text.startswith(token, end))
                end += len(max(closers, key=len, default=""))
            yield start, end


def render_chat(tokenizer: Any, messages: list[Message], add_generation_prompt: bool = False) -> str:
    if tokenizer.chat_template is None:
        tokenizer.chat_template = CHAT_TEMPLATE
    try:
        text: str = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=add_generation_prompt
        )
    except TemplateError as error:
        roles = ", ".join(turn["role"] for turn in messages)
        raise WorkloadError(
            f"the model's chat template refuses a conversation with the roles {roles}: {error}"
        ) from error
    return text


def shared_length(first: Iterable[object], second: Iterable[object]) -> int:
    return sum(
        1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    )
