"""Gives the stage's examples one fixed shape, since every new shape would be compiled anew."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from launcher.settings.training import TrainingSettings
from launcher.workloads.models import Kind
from launcher.workloads.stage_run import StageRun, WorkloadError
from launcher.workloads.tokens.examples import IGNORED, Example
from launcher.workloads.training.batches import Collator
from launcher.workloads.training.data_order import Stream
from launcher.workloads.training.session import Session
from launcher.workloads.training.starting_model import StartingModel
from launcher.workloads.training.strategies import Strategy
from launcher.workloads.training.training_data import TokenizedData, context_width, load_data
from launcher.workloads.training.world import World


def tokenized(run: StageRun[TrainingSettings]) -> tuple[StartingModel, TokenizedData]:
    """Loads the data as a single process on the CPU would. The first call writes the files that later ones map."""
    settings = run.settings
    # The trainer cannot validate, so no share is held out.
    model = settings.model.model_copy(
        update={
            "tensor_model_parallel_degree": 1,
            "data": settings.model.data.model_copy(update={"val_share": 0}),
        }
    )
    on_cpu = StageRun(settings.model_copy(update={"model": model}), run.folder)
    world = World(int(os.environ.get("RANK", "0")), 1, 0, torch.device("cpu"), shared_storage=False)
    start = StartingModel.find(Session.without_checkpoints(on_cpu, Strategy(model, world, "bf16")))
    data = load_data(start, validates=False, is_settled=torch.distributed.is_torchelastic_launched())
    if data.labels or start.new_tokens:
        what = (
            "a classifier; set model.data.ignore_columns=[label]"
            if data.labels
            else "new special tokens; remove them"
        )
        raise WorkloadError(f"on Trainium, the stage cannot train {what}, or use GPUs.")
    return start, data


@dataclass(frozen=True)
class Remaining:
    """Holds the examples that this attempt has yet to train on, in their order."""

    stream: Stream
    first: int
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Example:
        return self.stream[self.first + index][0]


class FixedCollator:
    """Pads on the right, which a causal model needs no mask for."""

    def __init__(self, start: StartingModel, data: TokenizedData) -> None:
        self._collator, self._width = Collator(data.tokenizer, Kind.CAUSAL), context_width(start, None)
        self._fills = {"input_ids": data.tokenizer.pad_token_id, "labels": IGNORED}

    def __call__(self, examples: Sequence[Example]) -> dict[str, torch.Tensor]:
        batch = self._collator(examples)
        spare = (0, self._width - batch["labels"].shape[1])
        return {
            name: torch.nn.functional.pad(batch[name], spare, value=fill)
            for name, fill in self._fills.items()
        }
