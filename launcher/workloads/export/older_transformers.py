"""Writes a model's folder with the spellings that transformers 4.57 reads, beside those of later releases.

Servers and converters lag behind. Without these, 4.57 takes defaults in silence, or cannot load the tokenizer.
"""

import dataclasses
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError

from launcher.workloads.models import Loaded
from launcher.workloads.training import input_model

Fields = dict[str, Any]
_T5_FAMILIES = ("t5", "mt5", "umt5", "longt5")


def save(loaded: Loaded, folder: Path) -> None:
    model, config = loaded.model, loaded.model.config
    # Fields that are now saved under another name, such as Qwen's `num_experts`.
    older = {
        f.name: getattr(config, f.name) for f in dataclasses.fields(config) if f.name in config.attribute_map
    }
    if config.model_type in _T5_FAMILIES and not getattr(config, "scale_decoder_outputs", False):
        # 4.57 scales the decoder's output exactly if the head is tied, so this head needs weights of its own.
        older["tie_word_embeddings"] = False
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    if getattr(config, "attn_logit_softcapping", None):
        # Its default attention would leave the capping out.
        older["_attn_implementation"] = "eager"
    input_model.save(loaded, folder)
    _edit(folder / "config.json", lambda fields: fields.update(older))
    _add_rope_spellings(folder / "config.json", type(config))
    _edit(folder / "tokenizer_config.json", _tokenizer_config)


def _add_rope_spellings(file: Path, kind: Any) -> None:
    """Adds them unless they would mislead the present release, as with families that 4.57 does not have."""

    def ropes() -> list[object]:
        config = kind.from_json_file(file)
        parts = (config, *(getattr(config, name) for name in config.sub_configs))
        return [getattr(part, "rope_parameters", None) for part in parts]

    plain, meant = file.read_bytes(), ropes()
    _edit(file, _config)
    with suppress(LookupError, ValueError, TypeError, StrictDataclassError):
        if ropes() == meant:
            return
    file.write_bytes(plain)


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
