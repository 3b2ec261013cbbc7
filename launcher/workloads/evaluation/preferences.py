"""Measures how often, and by how much, a model prefers the chosen side of a pair."""

from collections.abc import Iterable

import torch

from launcher.workloads import models
from launcher.workloads.evaluation.chunked_loss import chunked_loss
from launcher.workloads.evaluation.held_out import HeldOut
from launcher.workloads.evaluation.results import Metrics
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.tokens.examples import IGNORED
from launcher.workloads.tokens.feedback import Pair
from launcher.workloads.training.batches import Collator

_SIDES = ("chosen_ids", "rejected_ids")


def preference_scores(loaded: models.Loaded, data: HeldOut, pairs: Iterable[Pair]) -> Metrics:
    """Returns accuracy and margin: by a reward model's scores, or by the log-probability of each whole answer."""
    config = loaded.model.config
    is_reward_model = models.is_classifier(config)
    if loaded.kind is not models.Kind.CAUSAL or (is_reward_model and config.num_labels != 1):
        raise WorkloadError(
            f"{data.location} holds pairs, which only a causal model or a reward model can rank."
        )
    right = count = tokens = 0
    margins = chosen_loss = 0.0
    for pair in pairs:
        chosen, rejected = (_score(loaded, pair, side, is_reward_model) for side in _SIDES)
        right, count, margins = right + (chosen > rejected), count + 1, margins + chosen - rejected
        chosen_loss, tokens = (
            chosen_loss - chosen,
            tokens + len(pair["chosen_ids"]) - (not pair["prompt_ids"]),
        )
    if not count:
        raise WorkloadError(f"{data.location} has no pair whose sides differ. Name other data.")
    scores = {"accuracy": right / count, "margin": margins / count, "pairs": count}
    if is_reward_model:
        return scores
    loss = chosen_loss / max(tokens, 1)
    return {**scores, "loss": loss, "perplexity": float(torch.tensor(loss, dtype=torch.float64).exp())}


@torch.no_grad()
def _score(loaded: models.Loaded, pair: Pair, side: str, is_reward_model: bool) -> float:
    ids, device = pair["prompt_ids"] + pair[side], loaded.model.device
    if is_reward_model:
        row = torch.tensor([ids], device=device)
        return float(loaded.model(input_ids=row, attention_mask=torch.ones_like(row)).logits[0, 0])
    labels = [IGNORED] * len(pair["prompt_ids"]) + pair[side]
    batch = Collator(loaded.tokenizer, loaded.kind)([{"input_ids": ids, "labels": labels}])
    return -float(
        chunked_loss(loaded.model, {name: one.to(device) for name, one in batch.items()}, loaded.kind)
    )
