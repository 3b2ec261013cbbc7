"""Gives new special tokens their embeddings, and makes a model stop where it is trained to."""

from collections.abc import Collection
from typing import Any

import torch

from launcher.workloads import models
from launcher.workloads.tokens.vocabulary import template_tokens


@torch.no_grad()
def grow(loaded: models.Loaded, tokenizer: Any) -> None:
    """Adds rows for the tokens beyond the model's vocabulary. Each starts as the mean of the pieces that spelled it."""
    model, size = loaded.model, loaded.model.config.get_text_config().vocab_size
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    layers = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    weights = {weight.data_ptr(): weight for layer in layers for weight in layer.parameters()}
    for number in range(size, len(tokenizer)):
        text = tokenizer.convert_ids_to_tokens(number)
        pieces = [one for one in loaded.tokenizer(text, add_special_tokens=False)["input_ids"] if one < size]
        for weight in weights.values():
            weight[number] = (weight[pieces] if pieces else weight[:size]).float().mean(0)


def untrained_tokens(model: Any, tokenizer: Any, new: Collection[int]) -> list[int]:
    """Returns the tokens whose embeddings an adapter must train too. Call it before `name_stop_tokens`.

    A base model that does not stop where its template does has never seen the template's tokens.
    """
    stops = tokenizer.convert_tokens_to_ids(tokenizer.init_kwargs.get(models.STOP_TOKENS, []))
    is_new_to_chats = stops and stops[0] not in _own_stops(model)
    return sorted({*new, *((*stops, *template_tokens(tokenizer)) if is_new_to_chats else ())})


def name_stop_tokens(model: Any, tokenizer: Any) -> None:
    stops = tokenizer.convert_tokens_to_ids(tokenizer.init_kwargs.get(models.STOP_TOKENS, []))
    if getattr(model, "generation_config", None) is not None and not set(stops) <= set(_own_stops(model)):
        model.generation_config.eos_token_id = list(dict.fromkeys([*stops, *_own_stops(model)]))
        model.config.get_text_config().eos_token_id = tokenizer.eos_token_id


def _own_stops(model: Any) -> list[int]:
    own = getattr(getattr(model, "generation_config", None) or model.config, "eos_token_id", None)
    return own if isinstance(own, list) else [] if own is None else [own]
