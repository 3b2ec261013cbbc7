"""Reads a Hugging Face config as an Architecture, for the model types whose tensors are known exactly."""

from collections.abc import Callable, Mapping
from typing import Any

from validations.memory.architecture import Architecture
from validations.memory.readers import hybrid, llama_like, older, shared_experts, towers
from validations.memory.readers.config import Config, UnknownArchitectureError
from validations.memory.readers.gemma4 import gemma4
from validations.memory.readers.llama_like import LlamaLike
from validations.memory.readers.towers import Composite

__all__ = ["READERS", "UnknownArchitectureError", "read_architecture"]

READERS: Mapping[str, Callable[[Config], Architecture]] = {
    "bert": older.bert,
    "bloom": older.bloom,
    "deepseek_v3": shared_experts.deepseek_v3,
    "falcon": older.falcon,
    "gemma": llama_like.gemma,
    "gemma2": llama_like.gemma,
    "gemma3": Composite("gemma3_text", llama_like.gemma3, towers.of_gemma3, tied=True),
    "gemma3_text": llama_like.gemma3,
    "gemma4": Composite("gemma4_text", gemma4, towers.of_gemma4, tied=True),
    "gemma4_text": gemma4,
    "glm": llama_like.glm4,
    "glm4": llama_like.glm4,
    "glm4_moe": shared_experts.glm4_moe,
    "glm4_moe_lite": shared_experts.glm4_moe_lite,
    "glm_moe_dsa": shared_experts.glm_moe_dsa,
    "gpt2": older.gpt2,
    "gpt_neox": older.gpt_neox,
    "gpt_oss": llama_like.gpt_oss,
    "granite": LlamaLike(mlp_bias=True),
    "llama": LlamaLike(mlp_bias=True),
    "llama4": Composite("llama4_text", llama_like.llama4, towers.of_llama4, tied=None),
    "llama4_text": llama_like.llama4,
    "mistral": LlamaLike(key_value_heads=8, bias="none"),
    "mixtral": llama_like.mixtral,
    "mt5": older.t5,
    "nemotron": llama_like.nemotron,
    "nemotron_h": hybrid.nemotron_h,
    "olmo3": llama_like.olmo3,
    "phi3": LlamaLike(bias="none", fused=("qkv_proj", "gate_up_proj")),
    "qwen2": LlamaLike(key_value_heads=32, bias="qkv"),
    "qwen3": LlamaLike(key_value_heads=32, head_dim=128, head_norms=True),
    "qwen3_5": Composite("qwen3_5_text", hybrid.qwen3_5, towers.of_qwen3_5, tied=False),
    "qwen3_5_moe": Composite("qwen3_5_moe_text", hybrid.qwen3_5, towers.of_qwen3_5, tied=False),
    "qwen3_5_moe_text": hybrid.qwen3_5,
    "qwen3_5_text": hybrid.qwen3_5,
    "qwen3_moe": llama_like.qwen3_moe,
    "rwkv": older.rwkv,
    "smollm3": LlamaLike(tied=True, key_value_heads=4, mlp_bias=True),
    "t5": older.t5,
}


def read_architecture(config: Mapping[str, Any]) -> Architecture:
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in READERS:
        raise UnknownArchitectureError(f"the estimate does not know the model_type {kind}")
    return READERS[kind](Config(config))
