"""Reads unquoted values without losing how they were spelled, and carries the spelling through OmegaConf."""

import re
from typing import Any

from launcher.settings.dotted import map_leaves
from validations.types import Spelled, spell

_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = re.compile(r"[-+]?[0-9]+(_[0-9]+)*")
_FLOAT = re.compile(r"[-+]?([0-9]+(_[0-9]+)*\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_CARRIED = re.compile(r"\$\{spelled:'([^']*)'\}")
EMPTY = "${spelled:''}"
"""Carries a key with nothing after it through OmegaConf, apart from `null`. It comes out as None."""
_MOST_DIGITS = 4000  # Python refuses to convert more


def read_scalar(text: str) -> Any:
    """Reads an unquoted value. Unlike in YAML 1.1, `4:00:00` is text, `010` is ten, and `1e-5` is a number."""
    value: bool | int | float
    if text in ("", "~", "null", "Null", "NULL"):
        return None
    if text.lower() in _FLAGS:
        value = _FLAGS[text.lower()]
    elif len(text) > _MOST_DIGITS:
        return text
    elif _INTEGER.fullmatch(text):
        value = int(text)
    elif _FLOAT.fullmatch(text):
        value = float(text)
    else:
        return text
    return value if spell(value) == text else Spelled(text, value)


def to_omegaconf(tree: Any) -> Any:
    """Wraps each spelled value in a call to the resolver `spelled`, since OmegaConf holds only built-in types."""
    return map_leaves(tree, lambda leaf: f"${{spelled:'{leaf}'}}" if isinstance(leaf, Spelled) else leaf)


def from_omegaconf(tree: Any) -> Any:
    def restore(leaf: Any) -> Any:
        match = isinstance(leaf, str) and _CARRIED.fullmatch(leaf)
        return read_scalar(match[1]) if match else leaf

    return map_leaves(tree, restore)
