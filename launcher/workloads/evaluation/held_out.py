"""Reads an evaluation's held-out data, and turns it into examples for a model."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from launcher.settings.evaluation import LossSettings
from launcher.workloads import history, models
from launcher.workloads.data.account import Account, Entry, LossLimit
from launcher.workloads.data.prepared import PreparedDataset, is_prepared
from launcher.workloads.data.records import Records
from launcher.workloads.data.shapes import is_pair, shape_named
from launcher.workloads.evaluation.subjects import context_width
from launcher.workloads.evaluation.trained_records import TrainedRecords
from launcher.workloads.stage_run import StageRun, WorkloadError
from launcher.workloads.tokens.examples import Encoder, Example
from launcher.workloads.tokens.feedback import Pair, tokenized_pairs
from launcher.workloads.tokens.labels import Labels
from launcher.workloads.tokens.prompting import Prompting
from launcher.workloads.tokens.vocabulary import adopt_template
from launcher.workloads.training import input_model
from validations.memory.evaluation import USUAL_WIDTH

ANY_WIDTH = 2**30
"""Asks `context_width` for all that the model takes."""

T = TypeVar("T")


def batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    stream = iter(items)
    while batch := list(itertools.islice(stream, size)):
        yield batch


@dataclass(frozen=True)
class HeldOut:
    settings: LossSettings
    location: str
    source: PreparedDataset | Records
    trained: TrainedRecords = field(default_factory=TrainedRecords)
    has_pairs: bool = False
    was_trained_without_template: bool = False

    @classmethod
    def open(cls, run: StageRun[Any]) -> "HeldOut":
        """Opens the data and reports its errors at once, since loading a model can take long."""
        data, earlier = run.settings.data, run.input("data")
        location = str(data.val_dir or ", ".join(data.locations) or earlier or data.fallback.path)
        if is_prepared(location):
            return cls(run.settings, location, PreparedDataset.load(location))
        if data.val_dir:
            data, earlier = data.without_training_data(), None
        shape = shape_named("example or pair", as_chat=bool(data.apply_chat_template))
        records = Records.open(data, earlier, shape=shape)
        if (first := next(records.validation(), None)) is None:
            raise WorkloadError(
                f"{location} has no held-out record. Set data.val_dir, or raise data.val_share."
            )
        trained = TrainedRecords.among(run, location, records.validation)
        joins = history.joined_prompts(input_model.location(run))
        return cls(run.settings, location, records, trained, is_pair(first), joins)

    def entries(self, account: Account) -> Iterator[Entry]:
        """Yields the records to score. Prepared data has none."""
        found = self.source.entries(account, only="validation") if isinstance(self.source, Records) else ()
        for entry in itertools.islice(self.trained.left_out_of(found, account), self.settings.limit):
            if is_pair(entry.record) != self.has_pairs:
                raise WorkloadError(
                    f"{entry.file}, line {entry.line}: the data mixes pairs with other records. Score each kind alone."
                )
            yield entry

    def _entries_for(self, encoder: Encoder, account: Account) -> Iterator[Entry]:
        """Yields them without their labels, unless the model is a classifier."""
        for entry in self.entries(account):
            is_spare = encoder.labels is None and "label" in entry.record
            yield replace(entry, record={"text": entry.record["text"]}) if is_spare else entry

    def pairs(self, loaded: models.Loaded, account: Account) -> Iterator[Pair]:
        encoder = self.encoder(loaded)
        found = tokenized_pairs(self.entries(account), encoder.prompting, encoder.max_length, account)
        return (pair for _, pair in found)

    def encoder(self, loaded: models.Loaded) -> Encoder:
        data = self.settings.data
        usual = self.source.sequence_length if isinstance(self.source, PreparedDataset) else USUAL_WIDTH
        width = context_width(loaded.model, self.settings.max_context_width, data.training_width or usual)
        adopt_template(loaded.tokenizer, data.chat_template, adds_tokens=False)
        as_chat = data.apply_chat_template
        if as_chat is None and self.was_trained_without_template and not data.chat_template:
            as_chat = False
        config, prompting = loaded.model.config, Prompting.of(loaded.tokenizer, data, as_chat=as_chat)
        labels = Labels.of_model(config, data.label_separator) if models.is_classifier(config) else None
        if labels and isinstance(self.source, Records):
            labels = labels.for_data(record.get("label") for record in self.source.validation())
        return Encoder(prompting, loaded.kind, width, data.concatenate, data.loss_on_prompt, labels)

    def settle(self, run: StageRun[Any], loaded: models.Loaded) -> None:
        """Records what becomes of each record, and fails if too many are cut or dropped."""
        if isinstance(self.source, Records):
            account, encoder = Account(), self.encoder(loaded)
            if self.has_pairs:
                deque(self.pairs(loaded, account), maxlen=0)
            else:
                deque(encoder.accounted(self._entries_for(encoder, account), account), maxlen=0)
            widest = context_width(loaded.model, None, ANY_WIDTH)
            limit = LossLimit(
                self.source.max_lost_share,
                run.key("data.max_lost_share"),
                run.key("max_context_width"),
                widest,
            )
            account.write_and_check(run.folder, limit)

    def examples(self, encoder: Encoder) -> Iterable[Example]:
        if isinstance(self.source, Records):
            return encoder.examples(entry.record for entry in self._entries_for(encoder, Account()))
        theirs = models.load_tokenizer(self.source.tokenizer_dir).get_vocab()
        if not theirs.items() <= encoder.tokenizer.get_vocab().items():
            raise WorkloadError(
                f"{self.location} was prepared with another tokenizer than the model's. "
                "Set data.val_dir to raw text, or prepare it with the model's tokenizer."
            )
        sequences = self.source.split("validation", encoder.window)
        if not sequences:
            raise WorkloadError(
                f"{self.location} has {sequences.tokens} held-out tokens, fewer than one sequence of "
                f"{encoder.window}. Lower max_context_width, or prepare it with a larger val_share."
            )
        return itertools.islice(sequences, self.settings.limit)
