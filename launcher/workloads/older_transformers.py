"""Adds the spellings that transformers 4.57 reads to a folder that a later release wrote.

Servers and converters lag behind. Without these, 4.57 takes defaults in silence, or cannot load the tokenizer.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

Fields = dict[str, Any]


def add_older_spellings(folder: Path) -> None:
    _edit(folder / "config.json", _config)
    _edit(folder / "tokenizer_config.json", _tokenizer_config)


def _edit(file: Path, change: Callable[[Fields], None]) -> None:
    fields = json.loads(file.read_bytes())
    change(fields)
    file.write_text(json.dumps(fields, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _config(fields: Fields) -> None:
    for inner in fields.values():
        if isinstance(inner, dict) and "model_type" in inner:
            _config(inner)
    rope = dict(fields.get("rope_parameters") or {})
    if "full_attention" in rope:
        if local := rope.get("sliding_attention"):
            fields["rope_local_base_freq"] = local["rope_theta"]
        rope = dict(rope["full_attention"])
    if "rope_theta" not in rope:
        return
    fields["rope_theta"] = rope["rope_theta"]
    if share := rope.get("partial_rotary_factor"):
        fields["partial_rotary_factor"] = share
    if fields["model_type"].startswith("gpt_neox"):
        fields |= {"rotary_emb_base": rope["rope_theta"], "rotary_pct": share or 1.0}
    if rope.get("rope_type", "default") != "default":
        fields["rope_scaling"] = {
            k: v for k, v in rope.items() if k not in ("rope_theta", "partial_rotary_factor")
        }


def _tokenizer_config(fields: Fields) -> None:
    if fields.get("tokenizer_class") == "TokenizersBackend":
        fields["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(fields.get("extra_special_tokens"), list):
        fields["additional_special_tokens"] = fields.pop("extra_special_tokens")
