"""Measures held-out loss and perplexity, with the same examples and the same loss as training uses."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from launcher.settings.evaluation import LossSettings
from launcher.workloads.evaluation.chunked_loss import chunked_loss
from launcher.workloads.evaluation.classifiers import classifier_scores
from launcher.workloads.evaluation.held_out import HeldOut
from launcher.workloads.evaluation.preferences import preference_scores
from launcher.workloads.evaluation.results import Metrics, measure_and_report, take_gpus
from launcher.workloads.models import Kind, Loaded
from launcher.workloads.stage_run import StageRun, WorkloadError, run_workload
from launcher.workloads.tokens.examples import Encoder, Example
from launcher.workloads.training.batches import Collator
from validations.memory.evaluation import tokens_a_pass


def _within(examples: Iterable[Example], most_rows: int, most_tokens: int) -> Iterator[list[Example]]:
    """Yields batches that keep to both limits once padded. An example that is longer goes by itself."""
    batch: list[Example] = []
    width = 0
    for example in examples:
        length = max(len(example["input_ids"]), len(example.get("labels", ())))
        if batch and (len(batch) == most_rows or (len(batch) + 1) * max(width, length) > most_tokens):
            yield batch
            batch, width = [], 0
        batch.append(example)
        width = max(width, length)
    if batch:
        yield batch


@torch.no_grad()
def held_out_loss(loaded: Loaded, data: HeldOut, encoder: Encoder, found: Iterable[Example]) -> Metrics:
    """Returns the mean loss of a target token, which depends on the `window` but not on the batch size."""
    collator = Collator(loaded.tokenizer, loaded.kind)
    total, targets = 0.0, 0
    size, vocabulary = data.settings.batch_size, loaded.model.config.get_text_config().vocab_size
    budget = tokens_a_pass(size, vocabulary, is_causal=loaded.kind is Kind.CAUSAL)
    for examples in _within(found, size, budget):
        batch = {name: tensor.to(loaded.model.device) for name, tensor in collator(examples).items()}
        total += chunked_loss(loaded.model, batch, loaded.kind)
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


def by_the_data(run: StageRun[Any], loaded: Loaded, data: HeldOut, prefix: str) -> Metrics:
    """Returns the scores that suit the records: those of pairs, of labels, or the loss."""
    encoder = data.encoder(loaded)
    with data.tokenized(run, loaded, encoder, is_accounted=not prefix) as found:
        if data.has_pairs:
            return preference_scores(loaded, data, (pair for _, pair in found))
        if encoder.labels:
            return classifier_scores(run, loaded, data, encoder.labels, found, prefix)
        figures: Metrics = held_out_loss(loaded, data, encoder, (example for _, example in found))
        return figures


def evaluate(run: StageRun[LossSettings]) -> None:
    take_gpus(run)
    data = HeldOut.open(run)
    measure_and_report(run, [data.location], lambda loaded, prefix: by_the_data(run, loaded, data, prefix))


if __name__ == "__main__":
    run_workload(LossSettings, evaluate)
