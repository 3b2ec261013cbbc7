"""Counts a training step's arithmetic, and lists how much of it a GPU can do in a second."""

import re

from validations.memory.architecture import Architecture

_PEAK_TERAFLOPS = {
    "T4": 65,
    "V100": 125,
    "A10G": 70,
    "L4": 121,
    "L40S": 362,
    "A100": 312,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "B300": 2250,
}
"""These are the makers' figures for dense 16-bit products. Of an H100 or H200, they are the SXM module's."""


def peak_flops(device_name: str) -> float | None:
    """Returns a GPU's peak, by a name such as `NVIDIA H100 80GB HBM3`. It is unknown for a slower form or a slice."""
    if re.search(r"H[12]00 (PCIe|NVL)|MIG", device_name):
        return None
    known = (_PEAK_TERAFLOPS.get(word) for word in re.split(r"[ -]", device_name))
    return next((1e12 * peak for peak in known if peak), None)


def training_flops(
    model: Architecture, tokens: float, targets: float, length: float, *, is_frozen: bool
) -> float:
    """Returns the FLOPs of a causal model's forward and backward pass, over examples of this `length`.

    As is usual, recomputation is left out, and attention counts every pair of an example's tokens. Only targets
    pass the head. Frozen weights get no gradients, which saves a third; an adapter's own work is left out.
    """
    weights = sum(count * linear.size for count, linear in model.linears()) + sum(
        block.repeats * block.experts.size * block.experts.active / block.experts.count
        for block in model.blocks
        if block.experts
    )
    mixing = sum(
        count * (one.recurrence.products if one.recurrence else one.attended * length)
        for count, one in model.sublayers()
    )
    return (4 if is_frozen else 6) * (weights * tokens + model.embedding * targets) + 6 * mixing * tokens


def wasted_flops(model: Architecture, tokens: float, *, is_frozen: bool) -> float:
    """Returns the FLOPs of experts that compute tokens for which they were not chosen, as Llama 4's do."""
    weights = sum(
        block.repeats * experts.size * (experts.computed - experts.active) / experts.count
        for block in model.blocks
        if (experts := block.experts)
    )
    return (4 if is_frozen else 6) * weights * tokens
