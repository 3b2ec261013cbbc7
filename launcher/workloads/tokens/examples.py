"""Turns records (text, prompt and completion, chat, or text and label) into examples for a kind of model."""

import itertools
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from launcher.settings.training import ModelSettings
from launcher.workloads.data.account import EMPTY, TOO_LONG, Account, Entry
from launcher.workloads.data.chats import is_learned
from launcher.workloads.data.languages import require_languages, set_languages
from launcher.workloads.data.records import Record
from launcher.workloads.data.shapes import flaw_of
from launcher.workloads.data.shards import SPLITS, Split
from launcher.workloads.models import Kind, encode, with_end_token
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.tokens.labels import Labels, UnknownLabelError
from launcher.workloads.tokens.prompting import Prompting
from launcher.workloads.tokens.template import Chat, UnwritableError, inline_reasoning, shared_length

IGNORED = -100
"""Labels a position that has no loss."""

Example = dict[str, list[Any]]
"""Holds `input_ids` with `labels`, or with a classifier's `target`. Plain text gets its labels when it is batched."""

Tokens = tuple[list[Example], Any]
"""Holds a record's finished examples, or the tokens of a document that is yet to be put into windows."""

_RECORDS_AT_ONCE = 256


@dataclass
class Encoder:
    """Tokenizes records. Long text is split into windows; anything else is cut at the end, and counted."""

    prompting: Prompting
    kind: Kind
    max_length: int
    concatenate: bool = False
    """Joins documents into full windows, as pre-training does."""
    loss_on_prompt: bool = False
    labels: Labels | None = None
    """With these, the examples are a classifier's."""

    @classmethod
    def of(
        cls,
        settings: ModelSettings,
        prompting: Prompting,
        kind: Kind,
        width: int,
        labels: Labels | None = None,
    ) -> "Encoder":
        """Makes the encoder that a training stage's settings describe, and gives the tokenizer their languages."""
        data = settings.data
        set_languages(prompting.tokenizer, data.source_language, data.target_language)
        concatenate = settings.is_new if data.concatenate is None else data.concatenate
        return cls(prompting, kind, width, concatenate, data.loss_on_prompt, labels)

    @property
    def tokenizer(self) -> Any:
        return self.prompting.tokenizer

    @property
    def window(self) -> int:
        """Returns the tokens of plain text in one example. Batching adds special tokens unless the model is causal."""
        return self.max_length if self.kind is Kind.CAUSAL else max(2, self.max_length - 2)

    def accounted(self, entries: Iterable[Entry], account: Account) -> Iterator[tuple[Entry, Example]]:
        """Yields the examples of `as_example` records, and notes each outcome in `account`.

        A window of joined documents comes with the entry of the one that filled it.
        """
        return self.joined(self.tokenized(entries, account))

    def tokenized(self, entries: Iterable[Entry], account: Account) -> Iterator[tuple[Entry, Tokens]]:
        """Yields each record's tokens, which depend on no other record, and notes its outcome in `account`."""
        for _, stream in itertools.groupby(entries, lambda entry: entry.part):
            while chunk := list(itertools.islice(stream, _RECORDS_AT_ONCE)):
                texts = [entry.record["text"] for entry in chunk if self._is_document(entry.record)]
                documents = iter(self._documents(texts) if texts else ())
                for entry in chunk:
                    if not self._is_document(entry.record):
                        yield entry, (self._supervised(entry, account), [])
                    elif len(document := next(documents)) < (1 if self.concatenate else 2):
                        account.drop(entry, "a single token" if document else EMPTY)
                        yield entry, ([], [])
                    else:
                        account.keep(entry)
                        yield entry, ([], document)

    def in_arrays(self, entries: Iterable[Entry], account: Account) -> Iterator[tuple[Entry, Tokens]]:
        """Yields what `tokenized` does with arrays for its lists, so that another process can take them in bulk."""
        for entry, (examples, document) in self.tokenized(entries, account):
            own: list[Any] = [
                {name: array("d" if name == "target" else "i", row) for name, row in example.items()}
                for example in examples
            ]
            yield entry, (own, array("i", document))

    def joined(self, tokenized: Iterable[tuple[Entry, Tokens]]) -> Iterator[tuple[Entry, Example]]:
        """Yields the records' examples, with documents cut or joined into windows."""
        for _, stream in itertools.groupby(tokenized, lambda item: item[0].part):
            pending: dict[Split, Any] = {}
            last: dict[Split, Entry] = {}
            for entry, (examples, document) in stream:
                whole = document
                if self.concatenate and document:
                    ids, last[entry.side] = pending.setdefault(entry.side, document[:0]), entry
                    ids += document
                    whole = ids[: len(ids) - len(ids) % self.window]
                    del ids[: len(whole)]
                yield from ((entry, example) for example in (*examples, *self._windows(whole)))
            for side in filter(pending.get, SPLITS):
                yield from ((last[side], example) for example in self._windows(pending[side]))

    def question(self, record: Record) -> tuple[str | Chat, dict[str, Any]]:
        """Returns what leads to the record's last answer, and that answer as a turn."""
        if "messages" not in record:
            prompt = self.prompting.write(record["prompt"], record)
            if not isinstance(prompt, str) and not prompt.messages[-1]["content"].strip():
                raise UnwritableError("an empty prompt")
            return prompt, {"role": "assistant", "content": record["completion"]}
        messages = record["messages"]
        last = max(number for number, turn in enumerate(messages) if is_learned(turn))
        return self.prompting.write(messages[:last], record), messages[last]

    def source_ids(self, prompt: str | Chat) -> list[int]:
        """Tokenizes what the model is given in order to generate."""
        if self.kind is Kind.CAUSAL:
            return self.prompting.prompt_ids(prompt)
        return self._ended(self.tokenizer(self.prompting.prompt_text(prompt), verbose=False)["input_ids"])

    def _is_document(self, record: Record) -> bool:
        if "label" in record and self.labels is None:
            raise WorkloadError(
                "some records have a label, but the first has none. Give a classifier's data a label in every "
                "record, or set data.ignore_columns=[label,labels] to train on the text alone."
            )
        return "text" in record and self.labels is None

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

    def _supervised(self, entry: Entry, account: Account) -> list[Example]:
        record = entry.record
        if self.labels and self.labels.separator and record.get("label", "") is None:
            record = {**record, "label": []}  # Of several labels in a cell, none may apply.
        if flaw := "no label" if self.labels and "label" not in record else flaw_of(record, "example"):
            account.drop(entry, flaw)
            return []
        try:
            examples, length = self._labelled(record) if self.labels else self._answered(record)
        except (UnwritableError, UnknownLabelError) as error:
            account.drop(entry, str(error))
            return []
        if not examples:
            account.drop(entry, TOO_LONG if length else EMPTY, length)
        elif length > self.max_length:
            account.cut(entry, length)
        else:
            account.keep(entry)
        return examples

    def _labelled(self, record: Record) -> tuple[list[Example], int]:
        """Tokenizes as transformers' pipeline for text classification will."""
        assert self.labels
        texts = record["text"], record.get("text_pair")
        encoded = self.tokenizer(*texts, verbose=False)
        if (length := len(encoded["input_ids"])) > self.max_length:
            encoded = self.tokenizer(*texts, truncation=True, max_length=self.max_length)
        example = {"input_ids": encoded["input_ids"], "target": self.labels.target(record["label"])}
        if any(encoded.get("token_type_ids", ())):
            example["token_type_ids"] = encoded["token_type_ids"]
        return [example], length

    def _answered(self, record: Record) -> tuple[list[Example], int]:
        """Returns the examples that have something to learn within the width, and the width that all would need."""
        if self.kind is Kind.MASKED:
            prompt, answer = self.question(record)
            (ids,) = self._documents([f"{self.prompting.prompt_text(prompt)} {answer['content']}"])
            return list(self._windows(ids)), 0
        examples, needed = list[Example](), 0
        for ids, labels in self._sequences(record):
            targets = [place for place, label in enumerate(labels) if label != IGNORED]
            if targets:
                needed = max(needed, targets[-1] + 1, len(ids) if self.kind is Kind.SEQ2SEQ else 0)
            if targets and targets[0] < self.max_length:
                examples.append({"input_ids": ids[: self.max_length], "labels": labels[: self.max_length]})
        return examples, needed

    def _sequences(self, record: Record) -> Iterator[tuple[list[int], list[int]]]:
        if self.kind is Kind.SEQ2SEQ:
            require_languages(self.tokenizer)
            prompt, answer = self.question(record)
            target = self.tokenizer(text_target=self.answer_text(prompt, answer), verbose=False)["input_ids"]
            yield self.source_ids(prompt), self._ended(target)
            return
        for ids, is_answer in self._marked(record):
            labels = [
                one if own or self.loss_on_prompt else IGNORED
                for one, own in zip(ids, is_answer, strict=True)
            ]
            yield ids, [IGNORED, *labels[1:]]

    def answer_text(self, prompt: str | Chat, answer: dict[str, Any]) -> str:
        """Returns an answer as text. Calls are written by the template."""
        if isinstance(prompt, str) or not answer.get("tool_calls"):
            return inline_reasoning(answer)
        if self.kind is not Kind.CAUSAL:
            raise UnwritableError("tool calls, which only a causal model learns")
        count = len(prompt.messages)
        return self.prompting.turns.turn(prompt.until(count, answer), count).answer

    def _marked(self, record: Record) -> list[tuple[list[int], list[bool]]]:
        prompting = self.prompting
        if "messages" in record:
            chat = prompting.write(record["messages"], record)
            if self.loss_on_prompt and any(turn.get("weight") == 0 for turn in record["messages"]):
                raise UnwritableError("a turn that is not to be learned, which loss_on_prompt would learn")
        else:
            prompt, answer = self.question(record)
            if isinstance(prompt, str):
                ids = prompting.finished_ids(prompt + answer["content"])
                start = shared_length(prompting.prompt_ids(prompt), ids)
                return [(ids, [place >= start for place in range(len(ids))])]
            chat = prompt.until(len(prompt.messages), answer)
        assert isinstance(chat, Chat)
        passages = prompting.turns.passages(chat, lambda text: len(prompting.ids(text)) > self.max_length)
        return list(map(prompting.marked, passages))

    def _ended(self, ids: list[int]) -> list[int]:
        # mBART puts the language's code after the end token.
        return ids if self.tokenizer.eos_token_id in ids[-2:] else with_end_token(self.tokenizer, ids)
