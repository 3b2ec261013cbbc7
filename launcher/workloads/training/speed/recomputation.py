"""Keeps what is dear to compute, the results of matrix products and attention, and recomputes the rest of a block."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from launcher.settings.speedups import SELECTIVE
from launcher.workloads.training.speed.speedup import Speedup

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
_DEAR = ("scaled_mm", "grouped_mm", "gemm_4bit", "_attention", "flash_attn", "varlen_attn")
"""These are parts of names, since such kernels also come from other packages."""
_THIN = 16
"""A product with this many times more outputs than inputs, such as LoRA's second, is cheap and large."""


@dataclass
class SelectiveRecomputation(Speedup):
    model: Any

    name = SELECTIVE

    def turn_on(self, undo: ExitStack) -> None:
        contexts = partial(create_selective_checkpoint_contexts, _policy)
        undo.callback(self.model.activation_checkpointing_disable)
        self.model.activation_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})


def _policy(_context: Any, operator: Any, *args: Any, **_: Any) -> CheckpointPolicy:
    if operator in _PRODUCTS:
        inputs, outputs = args[-1].shape
        is_dear = outputs < _THIN * inputs
    else:
        is_dear = any(part in str(operator) for part in _DEAR)
    return CheckpointPolicy.MUST_SAVE if is_dear else CheckpointPolicy.PREFER_RECOMPUTE
