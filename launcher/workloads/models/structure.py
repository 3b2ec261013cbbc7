"""Finds the parts of a model, whether or not it has an adapter."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn


def unwrap_peft(model: Any) -> Any:
    """Returns the transformers model within a PEFT model, and any other model as it is."""
    return model.get_base_model() if hasattr(model, "peft_config") else model


def blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the members of the outermost lists of modules, which are a transformer's blocks."""
    for child in module.children():
        if isinstance(child, nn.ModuleList):
            yield from child
        else:
            yield from blocks(child)


def replace_parameters(model: nn.Module, replace: Callable[[nn.Parameter], torch.Tensor]) -> None:
    """Gives each parameter other values, of any type and on any device. Tied parameters stay tied."""
    made: dict[nn.Parameter, nn.Parameter] = {}
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if old not in made:
                made[old] = nn.Parameter(replace(old).detach(), old.requires_grad)
            module.register_parameter(name, made[old])
