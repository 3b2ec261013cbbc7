"""Measures held-out loss and perplexity, with the same examples and the same loss as training uses."""

import itertools
from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch

from launcher.settings.evaluation import LossSettings
from launcher.workloads.evaluation.held_out import HeldOut
from launcher.workloads.evaluation.results import Metrics, measure_and_report
from launcher.workloads.models import Loaded
from launcher.workloads.stage_run import StageRun, WorkloadError, run_workload
from launcher.workloads.training.batches import Collator, summed_loss

T = TypeVar("T")


def batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    stream = iter(items)
    while batch := list(itertools.islice(stream, size)):
        yield batch


@torch.no_grad()
def held_out_loss(loaded: Loaded, data: HeldOut) -> Metrics:
    """Returns the mean loss of a target token, which depends on the `window` but not on the batch size."""
    encoder, collator = data.encoder(loaded), Collator(loaded.tokenizer, loaded.kind)
    total, targets = 0.0, 0
    for examples in batches(data.examples(encoder), data.settings.batch_size):
        batch = {name: tensor.to(loaded.model.device) for name, tensor in collator(examples).items()}
        total += float(summed_loss(loaded.model, batch, loaded.kind))
        targets += int(batch["targets"])
    if not targets:
        raise WorkloadError(
            f"{data.location} has no token to predict in {encoder.max_length}. Raise max_context_width."
        )
    loss = total / targets
    return {
        "loss": loss,
        "perplexity": float(torch.tensor(loss, dtype=torch.float64).exp()),
        "tokens": targets,
        "window": encoder.max_length,
    }


def evaluate(run: StageRun[LossSettings]) -> None:
    data = HeldOut.open(run)

    def measure(loaded: Loaded, prefix: str) -> Metrics:
        if not prefix:
            data.settle(run, loaded)
        figures: Metrics = held_out_loss(loaded, data)
        return figures

    measure_and_report(run, [data.location], measure)


if __name__ == "__main__":
    run_workload(LossSettings, evaluate)
