"""Gives a language model's loss on a batch."""

from typing import Any

import torch

from launcher.workloads.models import Kind
from launcher.workloads.tokens.examples import IGNORED
from launcher.workloads.training.batches import Batch
from launcher.workloads.training.speed.chunked_head import ChunkedHead
from launcher.workloads.training.transfers import to_device

NEXT_LABELS = "next_labels"
"""In place of `labels`, a causal model's batch may hold under this key each position's own target."""

_NOT_INPUTS = ("labels", NEXT_LABELS, "tokens", "targets", "is_token")


def summed_loss(
    model: Any,
    batch: Batch,
    kind: Kind,
    *,
    sparse_logits: bool = False,
    label_smoothing: float = 0.0,
    head: ChunkedHead | None = None,
) -> torch.Tensor:
    """Sums the cross-entropy over the batch's `targets`. Divide by their number over all batches for the mean.

    A causal model computes logits only where there is a target if `head` is on, or else with `sparse_logits`.
    The labels and counts may be on the host.
    """
    inputs: dict[str, Any] = {name: value for name, value in batch.items() if name not in _NOT_INPUTS}
    labels, device = batch[NEXT_LABELS if NEXT_LABELS in batch else "labels"], batch["input_ids"].device
    # With a cache, transformers would not look for packed examples.
    if "position_ids" in inputs:
        inputs["use_cache"] = False
    if kind is Kind.CAUSAL and NEXT_LABELS not in batch:
        labels = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
    if head and head.is_on:
        outputs = head.outputs(lambda: model(**inputs), labels, label_smoothing)
        loss = outputs.logits
    else:
        if kind is Kind.CAUSAL and sparse_logits:
            inputs["logits_to_keep"] = to_device(labels != IGNORED, device)
            labels = labels[labels != IGNORED]
        labels = to_device(labels, device)
        outputs = model(**inputs, **({"labels": labels} if kind is Kind.SEQ2SEQ else {}))
        # Learned prompts put positions of their own in front.
        logits = outputs.logits if labels.dim() == 1 else outputs.logits[:, -labels.shape[1] :]
        loss = torch.nn.functional.cross_entropy(
            logits.flatten(0, -2).float(), labels.flatten(), reduction="sum", label_smoothing=label_smoothing
        )
    if model.training and getattr(outputs, "aux_loss", None) is not None:
        config = getattr(model, "module", model).config.get_text_config()
        loss = loss + _balancing_loss(config, outputs, batch) * batch["targets"]
    return loss


def _balancing_loss(config: Any, outputs: Any, batch: Batch) -> Any:
    """Returns the routers' loss of the Switch Transformer paper, times the config's coefficient."""
    coefficient = getattr(config, "router_aux_loss_coef", None)
    if coefficient is None:
        coefficient = config.aux_loss_coef
    if "is_token" not in batch:
        return coefficient * outputs.aux_loss
    # Packed rows come with no attention mask, so the model's own figure counts their padding too.
    is_token, shares, probabilities = batch["is_token"].reshape(-1, 1), [], []
    tokens = is_token.sum().clamp(min=1)
    for logits in outputs.router_logits:
        routed = logits.flatten(0, -2).float().softmax(-1)
        chosen = routed.topk(config.num_experts_per_tok).indices
        shares.append((torch.zeros_like(routed).scatter_(-1, chosen, 1.0) * is_token).sum(0) / tokens)
        probabilities.append((routed * is_token).sum(0) / tokens)
    share, probability = torch.stack(shares).mean(0), torch.stack(probabilities).mean(0)
    return coefficient * len(share) * (share * probability).sum()


@torch.no_grad()
def leaves_experts_unbalanced(model: Any, device: torch.device) -> bool:
    """Returns whether the model routes tokens, but gives no loss that balances its experts. All ranks must call it."""
    if not getattr(model.config.get_text_config(), "num_experts_per_tok", None):
        return False
    outputs = model(input_ids=torch.arange(4, device=device)[None], use_cache=False)
    has_experts = any("experts" in name for name, _ in model.named_parameters())
    return has_experts and getattr(outputs, "aux_loss", None) is None
