"""Reads how a model is to be prompted from its tokenizer, for the formats and the card that must say so."""

from typing import Any


def system_prompt(tokenizer: Any) -> str | None:
    """Returns the system prompt that the model was tuned with."""
    prompt = tokenizer.init_kwargs.get("system_prompt")
    return prompt if isinstance(prompt, str) and prompt else None


def adds_bos(tokenizer: Any) -> bool:
    """Returns whether every text starts with the beginning-of-text token."""
    bos = tokenizer.bos_token_id
    return bos is not None and tokenizer("a")["input_ids"][:1] == [bos]
