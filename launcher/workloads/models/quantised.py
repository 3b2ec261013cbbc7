"""Reproduces the weights that QLoRA trained its adapter against: the base model's, as quantising rounded them."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from launcher.workloads.models import scratch
from launcher.workloads.stage_run import WorkloadError

_LAYERS = ("Linear4bit", "Linear8bitLt")


def describe(model: Any, method: str | None) -> dict[str, Any] | None:
    """Returns what `round_like_training` needs to know of a QLoRA model in training, and None for other methods."""
    if method not in ("qlora_4bit", "qlora_8bit"):
        return None
    names = (
        name.removesuffix(".base_layer")
        for name, module in model.get_base_model().named_modules()
        if type(module).__name__ in _LAYERS and type(module).__module__.startswith("bitsandbytes")
    )
    return {"method": method, "layers": list(names)}


@torch.no_grad()
def round_like_training(model: Any, quantised: Mapping[str, Any]) -> None:
    """Rounds the weights in place. The layers stay plain ones, so the model can be merged, moved and saved."""
    try:
        from bitsandbytes import functional
    except ImportError:
        raise WorkloadError(
            "this adapter was trained on a quantised base, which only bitsandbytes can repeat. Install it."
        ) from None

    for layer in map(model.get_submodule, quantised["layers"]):
        turn = torch.t if isinstance(layer, Conv1D) else torch.detach
        weight = turn(layer.weight).to("cuda" if torch.cuda.is_available() else "cpu").contiguous()
        weight = weight.to(getattr(torch, quantised["dtype"]))
        if quantised["method"] == "qlora_4bit":
            packed = functional.quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
            rounded = functional.dequantize_4bit(*packed)
        else:
            rounded = functional.int8_vectorwise_dequant(*functional.int8_vectorwise_quant(weight.half())[:2])
        layer.weight.data = turn(rounded).to(layer.weight).contiguous()
        scratch.put_away(layer.weight)
