"""Finds the parts of a model, whether or not it has an adapter."""

from collections.abc import Iterator
from typing import Any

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
