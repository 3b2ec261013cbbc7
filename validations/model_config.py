"""Reads the fields of a Hugging Face config, which may be a composite of a language model's and its towers'."""

from collections.abc import Mapping
from typing import Any

TEXT = "text_config"


def text_fields(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the language model's part of a composite config, and any other config as it is."""
    text = config.get(TEXT)
    return text if isinstance(text, Mapping) else config


def with_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Applies overrides as transformers does: a part such as `text_config` is updated, and all else replaced."""
    changed = {**config, **overrides}
    for name, value in overrides.items():
        if name.endswith("_config") and isinstance(value, Mapping) and isinstance(config.get(name), Mapping):
            changed[name] = {**config[name], **value}
    return changed
