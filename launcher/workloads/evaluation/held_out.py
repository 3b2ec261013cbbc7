"""Reads an evaluation's held-out data, and turns it into examples for a model."""

import itertools
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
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
from launcher.workloads.tokens.all_cores import on_all_cores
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

    @contextmanager
    def tokenized(
        self, run: StageRun[Any], loaded: models.Loaded, encoder: Encoder, *, is_accounted: bool
    ) -> Iterator[Iterator[tuple[Any, Any]]]:
        """Gives each pair or example, with its entry for a classifier. Records are tokenized once, on all cores.

        If `is_accounted`, it first records what became of each, and fails if too many are cut or dropped.
        """
        if isinstance(self.source, PreparedDataset):
            # Prepared data has no labels.
            yield ((None, one) for one in (() if encoder.labels else self._prepared(self.source, encoder)))
            return
        account = Account()
        with tempfile.TemporaryFile(dir=run.folder) as file:
            for entry, tokens in self._on_all_cores(encoder, account):
                pickle.dump((entry if encoder.labels else None, tokens), file)
            if is_accounted:
                keys = run.key("data.max_lost_share"), run.key("max_context_width")
                widest = context_width(loaded.model, None, ANY_WIDTH)
                account.write_and_check(run.folder, LossLimit(self.source.max_lost_share, *keys, widest))
            end = file.tell()
            file.seek(0)
            yield (pickle.load(file) for _ in iter(file.tell, end))

    def _on_all_cores(self, encoder: Encoder, account: Account) -> Iterator[tuple[Entry, Any]]:
        prompting = encoder.prompting
        if not self.has_pairs:
            entries = self._entries_for(encoder, account)
            return encoder.joined(on_all_cores(encoder.tokenized, entries, account, prompting))

        def pairs(entries: Iterable[Entry], account: Account) -> Iterator[tuple[Entry, Pair]]:
            return tokenized_pairs(entries, prompting, encoder.max_length, account)

        return on_all_cores(pairs, self.entries(account), account, prompting)

    def _prepared(self, source: PreparedDataset, encoder: Encoder) -> Iterable[Example]:
        theirs = models.load_tokenizer(source.tokenizer_dir).get_vocab()
        if not theirs.items() <= encoder.tokenizer.get_vocab().items():
            raise WorkloadError(
                f"{self.location} was prepared with another tokenizer than the model's. "
                "Set data.val_dir to raw text, or prepare it with the model's tokenizer."
            )
        sequences = source.split("validation", encoder.window)
        if not sequences:
            raise WorkloadError(
                f"{self.location} has {sequences.tokens} held-out tokens, fewer than one sequence of "
                f"{encoder.window}. Lower max_context_width, or prepare it with a larger val_share."
            )
        return itertools.islice(sequences, self.settings.limit)
