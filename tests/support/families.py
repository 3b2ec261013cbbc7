"""Shrunken models of the current families, stored as their makers publish them. No code of ours touches them."""

import json

from tests.support.shrunken import shrunken_config

_GEMMA4 = {"model_type": "gemma4", "vision_config": {"use_clipped_linears": True}}
_PLAIN_GEMMA4 = {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
_CAPPED = {"final_logit_softcapping": 2.0}
_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
FAMILIES = {
    "qwen3_5": {"model_type": "qwen3_5", "tie_word_embeddings": True},
    "qwen3_5_moe": {"model_type": "qwen3_5_moe"},
    "gemma3": {"model_type": "gemma3", "mm_tokens_per_image": 4},
    "gemma4": {**_GEMMA4, "text_config": _PLAIN_GEMMA4 | _CAPPED},
    "gemma4_shared": {
        **_GEMMA4,
        "text_config": {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, **_CAPPED},
        "audio_config": {"use_clipped_linears": True},
    },
    "gemma4_moe": {**_GEMMA4, "text_config": _PLAIN_GEMMA4 | _CAPPED | _EXPERTS},
    "llama4": {"model_type": "llama4"},
    **{
        name: {"model_type": name}
        for name in ("nemotron", "nemotron_h", "olmo3", "glm4", "glm4_moe", "deepseek_v3", "phi3")
    },
}
WITH_TOWERS = [name for name in FAMILIES if name.startswith(("qwen", "gemma", "llama"))]
UNLOADED = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "nemotron_h"), "mtp.fc.weight"),
    "glm4_moe": "model.layers.46.eh_proj.weight",
    "deepseek_v3": "model.layers.61.eh_proj.weight",
}
PROCESSOR = {"image_processor_type": "Stand-in", "size": 28}


def plain_class(config):
    import transformers

    return (
        transformers.AutoModelForImageTextToText
        if hasattr(config, "text_config")
        else transformers.AutoModelForCausalLM
    )


def load_plainly(folder, **options):
    """Loads a folder with transformers alone, and insists that no weight is missing or strange."""
    import transformers

    kind = plain_class(transformers.AutoConfig.from_pretrained(folder))
    model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def stored(folder):
    from safetensors.torch import load_file

    return {name: value for file in folder.glob("model*.safetensors") for name, value in load_file(file).items()}


def untuned(folder):
    """Returns the type and the bytes of each tensor that is no part of the language model."""
    import torch

    marks = ("vision", "visual", "audio", "multi_modal", *UNLOADED.values())
    return {
        name: (value.dtype, value.shape, value.reshape(-1).view(torch.uint8).numpy().tobytes())
        for name, value in stored(folder).items()
        if any(mark in name for mark in marks)
    }


def publish(folder, family, tokenizer, **text):
    """Writes a model in bfloat16 whose weights are large enough for every part of it to matter."""
    import torch
    from safetensors.torch import save_file

    ids = {key: getattr(tokenizer, key) for key in ("pad_token_id", "bos_token_id", "eos_token_id")}
    config = shrunken_config(FAMILIES[family], vocab_size=len(tokenizer) + 8, initializer_range=0.1, **ids, **text)
    torch.manual_seed(0)
    model = plain_class(config).from_config(config, dtype=torch.bfloat16)
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "layer_scalar")):
            buffer.add_(torch.rand_like(buffer) / 4)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    tensors = stored(folder)
    if family in UNLOADED:
        tensors[UNLOADED[family]] = torch.randn(8, 8, dtype=torch.bfloat16)
    if family in WITH_TOWERS:
        # No strategy's type can hold this one.
        name = next(name for name in sorted(untuned(folder)) if tensors[name].dim() == 2)
        tensors[name] = torch.randn(tensors[name].shape) / 10
        (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    if family == "gemma3":
        # The published files still have a level that transformers has since dropped.
        tensors = {name.replace("vision_tower.", "vision_tower.vision_model."): v for name, v in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
