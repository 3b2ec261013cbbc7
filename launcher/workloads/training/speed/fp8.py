"""Runs the matrix products of the blocks in FP8 while they train, with torchao. The weights stay as they are."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from launcher.settings.speedups import FP8
from launcher.workloads import torch_internals
from launcher.workloads.models.structure import blocks
from launcher.workloads.training.speed.speedup import Speedup, Unsuitable, replace_forward

_ALIGNMENT = 16


@dataclass
class Fp8Products(Speedup):
    model: Any
    device: torch.device

    name = FP8
    precision = "fp8"

    def turn_on(self, undo: ExitStack) -> None:
        from torchao.float8 import Float8LinearConfig

        parts = (part for block in blocks(self.model) for part in block.named_modules())
        if not (layers := [layer for name, layer in parts if _suits(name, layer)]):
            raise Unsuitable(f"no block has a linear layer whose sizes are multiples of {_ALIGNMENT}")
        # The weight's gradient is a sum over the tokens, whose number is not aligned.
        config = Float8LinearConfig(pad_inner_dim=True, emulate=self.device.type == "cpu")
        for layer in layers:
            replace_forward(layer, _in_training(layer, torch_internals.fp8_forward(layer, config)), undo)


def _suits(name: str, layer: Any) -> bool:
    """Leaves out adapters, which are too small to gain, and routers, whose choices rounding would change."""
    is_delicate = "lora_" in name or "adapter" in name or "router" in name or name.endswith("gate")
    is_plain = type(layer) is nn.Linear and not is_delicate
    return is_plain and not (layer.in_features % _ALIGNMENT or layer.out_features % _ALIGNMENT)


def _in_training(layer: Any, narrow: Callable[[torch.Tensor], torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Keeps validation and the checks in 16 bits, so that they measure the model that is saved."""

    def forward(inputs: torch.Tensor) -> torch.Tensor:
        return narrow(inputs) if layer.training else nn.functional.linear(inputs, layer.weight, layer.bias)

    return forward
