"""Finds the parts of a model, whether or not it has an adapter."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel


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


def has_towers(config: Any) -> bool:
    """Returns whether this is the config of a causal model with further parts, which read images or sound."""
    return getattr(config, "text_config", None) is not None and not getattr(
        config, "is_encoder_decoder", False
    )


def towers(model: Any) -> list[str]:
    """Names the outermost modules and tensors that belong to neither the language model nor its head."""
    model = unwrap_peft(model)
    if not has_towers(model.config):
        return []
    own = (model.get_decoder(), model.get_output_embeddings(), getattr(model, "score", None))
    language = [f"{name}." for name, module in model.named_modules() if any(module is one for one in own)]
    if "." in language:
        return []
    found = []
    for name in model.state_dict():
        starts = [name[: place + 1] for place, letter in enumerate(f"{name}.") if letter == "."]
        if not name.startswith(tuple(language)):
            found.append(next(one for one in starts if not any(part.startswith(one) for part in language)))
    return [name.removesuffix(".") for name in dict.fromkeys(found)]


def tower_names(model: Any) -> set[str]:
    """Returns the names of the towers' tensors, as in the state of the model without its adapter's wrapper."""
    if not (starts := tuple(f"{name}." for name in towers(model))):
        return set()
    return {name for name in unwrap_peft(model).state_dict() if f"{name}.".startswith(starts)}


def for_the_language_model(config: Any, attention: str) -> str | dict[str, str]:
    """Spells a choice of attention so that it leaves out the towers, which never run and may lack that kind."""
    return {"text_config": attention} if has_towers(config) else attention


def name_the_body(model: Any) -> None:
    """Makes `base_model` the model without its head, as TRL expects. Llama 4 names a part that it does not have."""
    parts = [one for one in model.modules() if isinstance(one, PreTrainedModel) and one is not model]
    if model.base_model is model and parts:
        for part in parts:
            if model.get_input_embeddings() in part.children():
                # Assigning it would list its weights a second time.
                vars(model)[model.base_model_prefix] = part
