"""Estimates the peak memory of an evaluation on one device, and holds the limits that the workload keeps to."""

from dataclasses import dataclass
from typing import Literal

from validations.memory.architecture import Architecture
from validations.memory.estimate import PARTS, Estimate

USUAL_WIDTH = 2048
"""The loss is measured on this many tokens at once, unless the data or the training says otherwise."""
TOKENS_AN_EXAMPLE = 1024
"""A pass of the loss has at most `batch_size` times this many tokens, or one example."""
MOST_LOGITS = 2**27
"""The loss holds this many logits at a time."""
SHARE_FOR_WEIGHTS = 0.7
"""The rest of a GPU's memory is for activations and logits."""
MOST_WIDENED_PARAMETERS = 2e9
"""On a CPU, a model with fewer is evaluated in float32."""

Measure = Literal["loss", "generation", "harness"]


@dataclass(frozen=True)
class Scoring:
    model: Architecture
    measure: Measure
    batch_size: int
    width: int
    precision: int
    """A weight has this many bytes."""
    gpus: int = 0
    gpu_bytes: int | None = None

    @property
    def weights(self) -> int:
        return self.precision * self.model.parameters

    @property
    def is_partly_on_the_cpu(self) -> bool:
        return bool(self.gpu_bytes and self.weights > SHARE_FOR_WEIGHTS * self.gpu_bytes * self.gpus)

    @property
    def is_causal(self) -> bool:
        return not self.model.has_encoder and self.model.model_type != "bert"

    @property
    def loss_rows(self) -> int:
        most = tokens_a_pass(self.batch_size, self.model.vocabulary, is_causal=self.is_causal)
        return max(1, min(self.batch_size, most // self.width))

    @property
    def tokens(self) -> int:
        return (self.loss_rows if self.measure == "loss" else self.batch_size) * self.width


def tokens_a_pass(batch_size: int, vocabulary: int, *, is_causal: bool) -> int:
    """Returns the loss's budget, padding included. Only a causal model's logits can be made in chunks."""
    most = batch_size * TOKENS_AN_EXAMPLE
    return most if is_causal else min(most, MOST_LOGITS // vocabulary)


def estimate_scoring(scoring: Scoring) -> Estimate:
    model, size, weights = scoring.model, scoring.precision, float(scoring.weights)
    if scoring.gpu_bytes and weights > (room := SHARE_FOR_WEIGHTS * scoring.gpu_bytes):
        weights = min(room, weights / scoring.gpus)
    scored = scoring.tokens if scoring.measure == "harness" else scoring.loss_rows * scoring.width
    logits = scored * model.vocabulary
    if scoring.measure == "harness":
        at_the_head = 2 * size * logits
    else:
        # The logits, their copy in fp32, and its log-softmax.
        at_the_head = (8 + size * model.caps_logits) * (
            min(logits, MOST_LOGITS) if scoring.is_causal else logits
        )
    in_a_block = scoring.tokens * _block_bytes(scoring)
    if scoring.measure != "loss":
        in_a_block += scoring.batch_size * model.cache_bytes(scoring.width, size)
    moments: tuple[dict[str, float], ...] = (
        {"activations": in_a_block},
        {"activations": 2 * size * scored * model.hidden, "logits": at_the_head},
    )
    peak = {"weights": weights, **max(moments, key=lambda moment: sum(moment.values()))}
    return Estimate(
        model.parameters, 0, {part: round(peak.get(part, 0)) for part in PARTS}, round(weights), 0
    )


def _block_bytes(scoring: Scoring) -> float:
    """Returns the bytes a token at the widest point of a block. Without gradients, nothing else is kept."""
    model, size = scoring.model, scoring.precision
    widest = max(linear.outputs for _, linear in model.linears())
    experts = (block.experts for block in model.blocks if block.experts)
    widest = max([widest, *(one.computed * max(one.width, one.inputs) for one in experts)])
    heads = max(sublayer.heads for block in model.blocks for sublayer in block.sublayers)
    # On a GPU, no fused kernel takes fp32 with shared keys and no mask.
    keeps_scores = bool(model.eager_scores or model.has_encoder or (scoring.gpus and size == 4))
    return max(3 * size * widest, 12 * heads * scoring.width * keeps_scores) + 4 * size * model.hidden
