"""Reads the fields of a Hugging Face config, which may be a composite of a language model's and its towers'."""

from collections.abc import Mapping
from typing import Any

TEXT = "text_config"


def with_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Applies overrides as a job does. In a composite, a plain field is the language model's, and a part is updated."""
    changed = {**config, **overrides}
    if isinstance(config.get(TEXT), Mapping):
        parts = {name: value for name, value in overrides.items() if name.endswith("_config")}
        for name, value in parts.items():
            if isinstance(value, Mapping) and isinstance(config.get(name), Mapping):
                changed[name] = {**config[name], **value}
        if isinstance(changed[TEXT], Mapping):
            plain = {name: value for name, value in overrides.items() if name not in parts}
            changed[TEXT] = {**config[TEXT], **plain, **overrides.get(TEXT, {})}
    return changed
