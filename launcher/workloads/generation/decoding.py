"""Sorts the fields of transformers' `GenerationConfig` by what they ask of an engine."""

from collections.abc import Collection, Mapping
from typing import Any

from transformers import GenerationConfig

Decoding = Mapping[str, Any]

_TRUNCATION_OFF = {"top_k": 0, "top_p": 1, "min_p": 0}
_PLAIN = {"max_new_tokens", "do_sample", "temperature", *_TRUNCATION_OFF}


def is_plain(decoding: Decoding) -> bool:
    """Returns whether a draw depends on the model's probabilities alone. Every engine can do that."""
    return decoding.keys() <= _PLAIN


def truncates(decoding: Decoding) -> bool:
    return any(decoding.get(name, off) != off for name, off in _TRUNCATION_OFF.items())


def config_of(decoding: Decoding, end_ids: Collection[int]) -> Any:
    sampling = {"top_k": 0} if decoding.get("do_sample") else {}
    ends = {"eos_token_id": sorted(end_ids) or None, "pad_token_id": min(end_ids, default=0)}
    return GenerationConfig(**{"use_cache": True, **sampling, **decoding, **ends})
