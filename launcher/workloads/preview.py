"""Tokenizes a stage's records as its job will, with no weights. `preview` and the checks at launch use it."""

import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

from launcher.settings.training import ModelSettings
from launcher.workloads import models
from launcher.workloads.data.account import Account, Entry
from launcher.workloads.data.prepared import PreparedDataset
from launcher.workloads.data.records import Record
from launcher.workloads.models import model_files
from launcher.workloads.tokens import vocabulary
from launcher.workloads.tokens.examples import IGNORED, Encoder, Example
from launcher.workloads.tokens.feedback import tokenized_pairs, tokenized_prompts
from launcher.workloads.tokens.labels import Labels, labels_of
from launcher.workloads.tokens.prompting import Prompting
from launcher.workloads.training.input_model import locate_checkpoint
from launcher.workloads.training.starting_model import new_config
from launcher.workloads.training.width import widest, width_of

_TELLING_RECORDS = 100


@dataclass(frozen=True)
class Row:
    """Holds one sequence that the model reads or writes."""

    ids: list[int]
    is_trained: list[bool]
    name: str = ""
    """Tells an example's rows apart, as `chosen` and `rejected` do."""
    label: str | None = None


@dataclass
class Tokenizing:
    settings: ModelSettings
    config: Any
    tokenizer: Any
    shape: str
    as_chat: bool | None = None
    new_tokens: int = 0
    imitates_pairs: bool = False
    labels: Labels | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        vocabulary.adopt_settings(self.tokenizer, self.settings.data)
        self.prompting = Prompting.of(self.tokenizer, self.settings.data, as_chat=self.as_chat)
        self.kind, self.width = models.Kind.of(self.config), width_of(self.settings, self.config)

    @property
    def widest(self) -> int | None:
        return widest(self.settings, self.config)

    def find_labels(self, records: Sequence[Record]) -> None:
        self.labels = labels_of(records, self.settings.data, self.config) if self.shape == "example" else None

    def left_by(self, entries: Sequence[Entry]) -> Any:
        """Returns the tokenizer as the stage saves it after training on such records."""
        deque(self.examples(entries[:_TELLING_RECORDS], Account()), maxlen=0)
        self.prompting.save_in_tokenizer(self.prompting.used, generates=self.kind is models.Kind.CAUSAL)
        return self.tokenizer

    def examples(self, entries: Sequence[Entry], account: Account) -> Iterator[tuple[Entry, list[Row]]]:
        if self.shape == "pair":
            for entry, pair in tokenized_pairs(
                entries, self.prompting, self.width, account, is_imitated=self.imitates_pairs
            ):
                yield (
                    entry,
                    [_answering(pair["prompt_ids"], pair[f"{n}_ids"], n) for n in ("chosen", "rejected")],
                )
        elif self.shape == "prompt":
            for entry, ids in tokenized_prompts(
                entries, self.prompting, self.width, self.new_tokens, account
            ):
                yield entry, [_answering(ids, [])]
        else:
            if self.labels is None and entries and "label" in entries[0].record:
                self.labels = Labels.of_any(
                    (entry.record.get("label") for entry in entries), self.settings.data
                )
            encoder = Encoder.of(self.settings, self.prompting, self.kind, self.width, self.labels)
            yield from (
                (entry, self._rows(example)) for entry, example in encoder.accounted(entries, account)
            )

    def _rows(self, example: Example) -> list[Row]:
        ids = example["input_ids"]
        if self.labels:
            return [Row(ids, [False] * len(ids), label=self.labels.shown(example["target"]))]
        if "labels" not in example:
            return [Row(ids, [place > 0 or self.kind is not models.Kind.CAUSAL for place in range(len(ids))])]
        if self.kind is models.Kind.SEQ2SEQ:
            return [_answering(ids, example["labels"])]
        return [Row(ids, [label != IGNORED for label in example["labels"]])]

    def pieces(self, row: Row) -> list[tuple[str, bool]]:
        """Returns the row's text in runs of tokens that are trained on or only seen."""
        pieces, end, shown = [], 0, 0
        for is_trained, run in groupby(row.is_trained):
            end += len(list(run))
            # Decoded alone, a run could lose the space that it starts with.
            text = self.tokenizer.decode(row.ids[:end], clean_up_tokenization_spaces=False)
            text = text.rstrip("\ufffd") if end < len(row.ids) else text
            pieces.append((text[shown:], is_trained))
            shown = len(text)
        return pieces


def _answering(prompt: list[int], answer: list[int], name: str = "") -> Row:
    return Row(prompt + answer, [False] * len(prompt) + [True] * len(answer), name)


def config_and_tokenizer(
    settings: ModelSettings, source: str | None, records: Sequence[Record]
) -> tuple[Any, Any]:
    """Loads them from `source`, a model or an adapter. A new model gets a tokenizer trained on the records."""
    trust = settings.trust_remote_code
    if source is None:
        config = new_config(settings)
    else:
        source = str((source.startswith("/") and locate_checkpoint(Path(source))) or source)
        adapter, revision = model_files.find_adapter(source, settings.revision), settings.revision
        own = adapter and adapter.folder / model_files.OWN_BASE
        base = own if own and own.is_dir() else adapter.base_model if adapter else source
        at = adapter.revision if adapter else revision
        config = models.load_config(base, settings.config_overrides, trust_remote_code=trust, revision=at)
        if adapter and not (adapter.folder / "tokenizer_config.json").exists():
            source, revision = str(base), at
    if settings.tokenizer:
        return config, models.load_tokenizer(settings.tokenizer, trust_remote_code=trust)
    if source is not None:
        return config, models.load_tokenizer(source, trust_remote_code=trust, revision=revision)
    with tempfile.TemporaryDirectory() as folder:
        vocabulary.new_tokenizer(records, settings.data, config, Path(folder))
        return config, models.load_tokenizer(folder)


def prepared_rows(folder: str, width: int | None, shown: int) -> tuple[list[str], int, int]:
    """Returns the first sequences of prepared data as text, the number of all, and their length."""
    dataset = PreparedDataset.load(folder)
    width, tokenizer = width or dataset.sequence_length, models.load_tokenizer(dataset.tokenizer_dir)
    sequences = dataset.split("train", width)
    first = (sequences[index]["input_ids"] for index in range(min(shown, len(sequences))))
    return list(map(tokenizer.decode, first)), len(sequences), width
