"""The held-out data of an evaluation, as examples for a model."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from launcher.stages.evaluation import LossSettings
from launcher.workloads import models
from launcher.workloads.data.prepared import PreparedDataset, is_prepared
from launcher.workloads.data.records import Record, Records
from launcher.workloads.data.shapes import as_example
from launcher.workloads.evaluation.subjects import context_width
from launcher.workloads.stage_run import StageRun, WorkloadError
from launcher.workloads.training.examples import Encoder, Example

_USUAL_WIDTH = 2048


@dataclass(frozen=True)
class HeldOut:
    settings: LossSettings
    location: str
    source: PreparedDataset | Records

    @classmethod
    def open(cls, run: StageRun[Any]) -> "HeldOut":
        data, earlier = run.settings.data, run.input("data")
        location = str(data.val_dir or data.train_dir or earlier or data.fallback.path)
        if is_prepared(location):
            return cls(run.settings, location, PreparedDataset.load(location))
        held_out = cls(run.settings, location, Records.open(data, earlier, shape=as_example))
        # Before any model is loaded, which can take long.
        if next(held_out.records(), None) is None:
            raise WorkloadError(
                f"{location} has no held-out record. Set data.val_dir, or raise data.val_share."
            )
        return held_out

    def records(self) -> Iterator[Record]:
        """Prepared data has none."""
        found = self.source.validation() if isinstance(self.source, Records) else ()
        return itertools.islice(found, self.settings.limit)

    def encoder(self, loaded: models.Loaded) -> Encoder:
        usual = self.source.sequence_length if isinstance(self.source, PreparedDataset) else _USUAL_WIDTH
        width = context_width(loaded.model, self.settings.max_context_width, usual)
        return Encoder(loaded.tokenizer, loaded.kind, width)

    def examples(self, encoder: Encoder) -> Iterable[Example]:
        if isinstance(self.source, Records):
            return encoder.examples(self.records())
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
