"""Says which models and quantisations the format `gguf` can hold. The launch and the job ask the same questions."""

from collections.abc import Mapping
from typing import Any

from launcher.settings.export import GgufSettings

ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
"""Maps each `model_type` that needs no converter to llama.cpp's name for its architecture."""
BLOCK = 32
"""A quantised row is stored in blocks of at least this many weights."""

_UNQUANTISED = ("auto", "f32", "f16", "bf16")
_OWN_TYPES = (*_UNQUANTISED, "q8_0", "q5_1", "q5_0", "q4_1", "q4_0")
_CONVERTERS_TYPES = (*_UNQUANTISED, "q8_0")
_NOT_CAUSAL = ("bert", "distilbert", "roberta", "xlm-roberta", "modernbert", "t5", "mt5", "bart")
_PLAIN_YARN = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "partial_rotary_factor": 1}

Config = Mapping[str, Any]


def needs_quantize_program(settings: GgufSettings) -> bool:
    return settings.quantization not in (_CONVERTERS_TYPES if settings.converter else _OWN_TYPES)


def without_quantize_program(key: str) -> str:
    """Returns the cure for a missing `llama-quantize`. `key` is where the stage's settings lie."""
    return (
        f"Install llama.cpp (conda-forge has it), set {key}.gguf.quantize_program to the program's path, "
        f"or use {key}.gguf.quantization=q8_0"
    )


def problem_with(config: Config, settings: GgufSettings, key: str) -> tuple[str, str] | None:
    """Returns why a model with this config.json cannot be written as asked, and the cure."""
    model_type, heads = config.get("model_type"), config.get("architectures") or ()
    without = f"Take gguf out of {key}.formats"
    if any(name.endswith("ForSequenceClassification") for name in heads):
        return "gguf is for models that generate text, and this is a classifier or reward model", without
    is_masked = any(name.endswith("ForMaskedLM") for name in heads)
    if is_masked or config.get("is_encoder_decoder") or model_type in _NOT_CAUSAL:
        return f"gguf is for causal language models, and this {model_type} model has an encoder", without
    width = config.get("hidden_size")
    if settings.quantization not in _UNQUANTISED and isinstance(width, int) and width % BLOCK:
        problem = f"{settings.quantization} needs a hidden_size that {BLOCK} divides, and it is {width}"
        return problem, f"Set {key}.gguf.quantization=auto"
    if model_type and not settings.converter and (feature := _unwritable_feature(config)):
        cure = f"Set {key}.gguf.converter to llama.cpp's convert_hf_to_gguf.py, or take gguf out of {key}.formats"
        return f"gguf cannot be written for {feature} without a converter", cure
    return None


def _unwritable_feature(config: Config) -> str | None:
    model_type = config["model_type"]
    if model_type not in ARCHITECTURES:
        return f"a {model_type} model (only for {', '.join(ARCHITECTURES)})"
    if config.get("quantization_config"):
        return "weights that are stored quantised"
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        return f"the activation {activation}"
    if model_type == "qwen3" and config.get("attention_bias"):
        return "a qwen3 model with attention_bias"
    head, heads = config.get("head_dim"), config.get("num_attention_heads")
    if model_type == "qwen2" and head and heads and head * heads != config.get("hidden_size"):
        return "a qwen2 model with a head_dim of its own"
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if (rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1) != 1:
        return "a partial_rotary_factor"
    scaling = rope.get("rope_type") or rope.get("type") or "default"
    if scaling == "yarn":
        unusual = [
            n for n in sorted(rope.keys() - _PLAIN_YARN) if rope[n] not in (None, _YARN_DEFAULTS.get(n))
        ]
        return f"yarn with its own {unusual[0]}" if unusual else None
    if scaling not in ("default", "linear") and (scaling, ARCHITECTURES[model_type]) != ("llama3", "llama"):
        return f"the rope scaling {scaling}"
    return None
