"""Turns records (text, prompt and completion, or chat) into tokenized examples for a kind of model."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from jinja2 import TemplateError

from launcher.workloads.data.records import Record
from launcher.workloads.data.shapes import Message
from launcher.workloads.data.tokenizer import CHAT_TEMPLATE
from launcher.workloads.models import Kind, encode
from launcher.workloads.stage_run import WorkloadError

IGNORED = -100
"""The label of a position that has no loss."""

Example = dict[str, list[int]]
"""`input_ids`, and `labels` unless it is plain text, whose targets are made when it is batched."""

_RECORDS_AT_ONCE = 256


@dataclass
class Encoder:
    """Long text is cut into windows and none is lost. A long pair or chat is cut at the end, and counted."""

    tokenizer: Any
    kind: Kind
    max_length: int
    concatenate: bool = False
    """Join documents into full windows, as pre-training does."""
    loss_on_prompt: bool = False
    counts: Counter[str] = field(default_factory=Counter)
    """Records that were `truncated`, or `dropped` because no target was left."""

    def examples(self, records: Iterable[Record]) -> Iterator[Example]:
        """`records` have the shape `as_example`."""
        pending: list[int] = []
        stream = iter(records)
        while chunk := list(itertools.islice(stream, _RECORDS_AT_ONCE)):
            texts = [record["text"] for record in chunk if "text" in record]
            documents = iter(self._documents(texts) if texts else ())
            for record in chunk:
                if "text" not in record:
                    yield from self._supervised(record)
                    continue
                pending += next(documents)
                end = len(pending) - len(pending) % self.window if self.concatenate else len(pending)
                yield from self._windows(pending[:end])
                del pending[:end]
        yield from self._windows(pending)

    @property
    def window(self) -> int:
        """Tokens of plain text in one example. Batching adds special tokens for the other two kinds."""
        return self.max_length if self.kind is Kind.CAUSAL else max(2, self.max_length - 2)

    def prompt_and_answer(self, record: Record) -> tuple[str, str]:
        """A pair as it is, or a chat as everything before its last answer and that answer."""
        if "messages" not in record:
            return record["prompt"], record["completion"]
        messages = record["messages"]
        last = max(number for number, turn in enumerate(messages) if turn["role"] == "assistant")
        return render_chat(self.tokenizer, messages[:last], add_generation_prompt=True), messages[last][
            "content"
        ]

    def _documents(self, texts: list[str]) -> list[list[int]]:
        if self.kind is not Kind.CAUSAL:
            return list(self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"])
        encoded = encode(self.tokenizer, texts)
        return [self._ended(ids) if text.strip() else [] for ids, text in zip(encoded, texts, strict=True)]

    def _windows(self, ids: list[int]) -> Iterator[Example]:
        for start in range(0, len(ids) - 1, self.window):
            yield {"input_ids": ids[start : start + self.window]}

    def _ended(self, ids: list[int]) -> list[int]:
        eos = self.tokenizer.eos_token_id
        return ids if eos is None or ids[-1:] == [eos] else [*ids, eos]

    def _supervised(self, record: Record) -> Iterator[Example]:
        if self.kind is Kind.MASKED:
            yield from self._windows(self._documents([" ".join(self.prompt_and_answer(record))])[0])
            return
        if self.kind is Kind.SEQ2SEQ:
            ids, labels = self.tokenizer(list(self.prompt_and_answer(record)), verbose=False)["input_ids"]
            ids, labels = self._ended(ids), self._ended(labels)
        else:
            ids, labels = self._chat(record["messages"]) if "messages" in record else self._pair(record)
            labels = [IGNORED, *(ids if self.loss_on_prompt else labels)[1:]]
        if all(label == IGNORED for label in labels[: self.max_length]):
            self.counts["dropped"] += 1
            return
        if max(len(ids), len(labels)) > self.max_length:
            self.counts["truncated"] += 1
        yield {"input_ids": ids[: self.max_length], "labels": labels[: self.max_length]}

    def _pair(self, record: Record) -> tuple[list[int], list[int]]:
        prompt, whole = encode(self.tokenizer, [record["prompt"], record["prompt"] + record["completion"]])
        ids = self._ended(whole)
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
        """Where each answer lies in the rendered chat, with the token that ends its turn."""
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
