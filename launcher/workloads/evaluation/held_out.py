"""Reads an evaluation's held-out data, and turns it into examples for a model."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from launcher.settings.evaluation import LossSettings
from launcher.workloads import models
from launcher.workloads.data.account import Account, Entry, LossLimit
from launcher.workloads.data.prepared import PreparedDataset, is_prepared
from launcher.workloads.data.records import Records
from launcher.workloads.data.shapes import as_example
from launcher.workloads.evaluation.subjects import context_width
from launcher.workloads.evaluation.trained_records import TrainedRecords
from launcher.workloads.stage_run import StageRun, WorkloadError
from launcher.workloads.training.examples import Encoder, Example

ANY_WIDTH = 2**30
"""Asks `context_width` for all that the model takes."""

_USUAL_WIDTH = 2048


@dataclass(frozen=True)
class HeldOut:
    settings: LossSettings
    location: str
    source: PreparedDataset | Records
    trained: TrainedRecords = field(default_factory=TrainedRecords)

    @classmethod
    def open(cls, run: StageRun[Any]) -> "HeldOut":
        """Opens the data and reports its errors at once, since loading a model can take long."""
        data, earlier = run.settings.data, run.input("data")
        location = str(data.val_dir or data.train_dir or earlier or data.fallback.path)
        if is_prepared(location):
            return cls(run.settings, location, PreparedDataset.load(location))
        if data.val_dir:
            data, earlier = data.model_copy(update={"train_dir": None, "fallback": None}), None
        records = Records.open(data, earlier, shape=as_example)
        if next(records.validation(), None) is None:
            raise WorkloadError(
                f"{location} has no held-out record. Set data.val_dir, or raise data.val_share."
            )
        trained = TrainedRecords.among(run, location, records.validation)
        return cls(run.settings, location, records, trained)

    def entries(self, account: Account) -> Iterator[Entry]:
        """Yields the records to score. Prepared data has none."""
        found = self.source.entries(account, only="validation") if isinstance(self.source, Records) else ()
        return itertools.islice(self.trained.left_out_of(found, account), self.settings.limit)

    def encoder(self, loaded: models.Loaded) -> Encoder:
        data = self.settings.data
        usual = self.source.sequence_length if isinstance(self.source, PreparedDataset) else _USUAL_WIDTH
        width = context_width(loaded.model, self.settings.max_context_width, data.training_width or usual)
        return Encoder(loaded.tokenizer, loaded.kind, width, data.concatenate, data.loss_on_prompt)

    def settle(self, run: StageRun[Any], loaded: models.Loaded) -> None:
        """Records what becomes of each record, and fails if too many are cut or dropped."""
        if isinstance(self.source, Records):
            account = Account()
            deque(self.encoder(loaded).accounted(self.entries(account), account), maxlen=0)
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
            return encoder.examples(entry.record for entry in self.entries(Account()))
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
