"""Sums a batch's loss with the logits of only a few tokens at a time. All at once, they can outweigh the model."""

from collections.abc import Callable
from typing import Any

import torch

from launcher.workloads.models import Kind
from launcher.workloads.tokens.examples import IGNORED
from launcher.workloads.training.batches import Batch
from launcher.workloads.training.loss import summed_loss
from validations.memory.evaluation import MOST_LOGITS


@torch.no_grad()
def chunked_loss(model: Any, batch: Batch, kind: Kind) -> float:
    """Returns what `summed_loss` does, for a padded batch."""
    found = _head_of(model, batch) if kind is Kind.CAUSAL else None
    if found is None:
        return float(summed_loss(model, batch, kind))
    states, logits_of = found
    labels = batch["labels"][:, 1:].to(states.device)
    # Learned prompts put positions of their own in front.
    states, labels = states[:, -labels.shape[1] - 1 : -1][labels != IGNORED], labels[labels != IGNORED]
    size, total = max(1, MOST_LOGITS // model.config.get_text_config().vocab_size), 0.0
    for first in range(0, len(labels), size):
        logits = logits_of(states[None, first : first + size])[0].float()
        wanted = labels[first : first + size].to(logits.device)
        total += float(torch.nn.functional.cross_entropy(logits, wanted, reduction="sum"))
        del logits
    return total


def _head_of(model: Any, batch: Batch) -> tuple[torch.Tensor, Callable[[torch.Tensor], torch.Tensor]] | None:
    """Returns the states that reach the model's head, and the function that makes logits of any of them.

    Returns None for a model whose head does not take the states of all rows and positions in one call.
    """
    head, ids = model.get_output_embeddings(), batch["input_ids"]
    if head is None:
        return None
    given: list[torch.Tensor] = []

    def keep(_: Any, inputs: Any) -> Any:
        if len(inputs) != 1 or inputs[0].dim() != 3:
            return None
        given.append(inputs[0])
        return inputs[0][:, -1:]

    with head.register_forward_pre_hook(keep):
        last = model(input_ids=ids, attention_mask=batch["attention_mask"], use_cache=False).logits
    if len(given) != 1 or last.shape[:-1] != (len(ids), 1) or given[0].shape[1] < ids.shape[1]:
        return None
    if (head(given[0][:, -1:]).to(last) == last).all():
        return given[0], head

    def through_the_model(states: torch.Tensor) -> torch.Tensor:
        """Lets the model's own code scale or cap the logits: it runs on one token, and its head gets the states."""
        with head.register_forward_pre_hook(lambda *_: states):
            one = ids[:1, :1]
            return model(input_ids=one, attention_mask=torch.ones_like(one), use_cache=False).logits

    return given[0], through_the_model
