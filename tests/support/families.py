"""Shrunken models of the current families, stored as their makers publish them, and plain transformers on them."""

import json
import random

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.finished_models import logits, tokenizer, write_lines
from tests.support.shrunken import shrunken_config

_GEMMA4 = {
    "model_type": "gemma4",
    "vision_config": {"use_clipped_linears": True},
    "image_token_id": 306,
    "video_token_id": 307,
    "audio_token_id": 308,
}
_PLAIN_GEMMA4 = {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
_TIED = {"tie_word_embeddings": True}
_CAPPED = {"final_logit_softcapping": 2.0}
_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
FAMILIES = {
    "qwen3_5": {"model_type": "qwen3_5", **_TIED, "text_config": _TIED},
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
        for name in (
            "nemotron",
            "nemotron_h",
            "olmo3",
            "glm4",
            "glm4_moe",
            "glm4_moe_lite",
            "glm_moe_dsa",
            "deepseek_v3",
            "phi3",
        )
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
    return (
        transformers.AutoModelForImageTextToText
        if hasattr(config, "text_config")
        else transformers.AutoModelForCausalLM
    )


def load_plainly(folder, **options):
    """Loads a folder with transformers alone, and insists that no weight is missing or strange."""
    kind = plain_class(transformers.AutoConfig.from_pretrained(folder))
    model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def stored(folder):
    return {
        name: value for file in folder.glob("model*.safetensors") for name, value in load_file(file).items()
    }


def untuned(folder):
    """Returns the type and the bytes of each tensor that is no part of the language model."""
    marks = ("vision", "visual", "audio", "multi_modal", *UNLOADED.values())
    return {
        name: (value.dtype, value.shape, value.reshape(-1).view(torch.uint8).numpy().tobytes())
        for name, value in stored(folder).items()
        if any(mark in name for mark in marks)
    }


def publish(parent, family, **text):
    """Writes a model in bfloat16 whose weights are large enough for every part of it to matter."""
    folder, words = parent / "base", tokenizer()
    ids = {key: getattr(words, key) for key in ("pad_token_id", "bos_token_id", "eos_token_id")}
    config = shrunken_config(
        FAMILIES[family], vocab_size=len(words) + 8, initializer_range=0.1, **ids, **text
    )
    torch.manual_seed(0)
    model = plain_class(config).from_config(config, dtype=torch.bfloat16)
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "layer_scalar")):
            buffer.add_(torch.rand_like(buffer) / 4)
    model.save_pretrained(folder)
    words.save_pretrained(folder)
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
        tensors = {
            name.replace("vision_tower.", "vision_tower.vision_model."): v for name, v in tensors.items()
        }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


_WORDS = ["the", "value", "of", "a", "name", "is", "bound", "to", "an", "object", "in", "this", "block"]
_DRAW = random.Random(0)
RECORDS = [
    {
        "prompt": " ".join(_DRAW.choices(_WORDS, k=_DRAW.randint(1, 4))),
        "completion": " " + " ".join(_DRAW.choices(_WORDS, k=_DRAW.randint(1, 7))),
    }
    for _ in range(8)
]
STRATEGIES = {
    "alone": {},
    "ddp": {"trainer.devices": 2, "model.strategy": "ddp"},
    "fsdp": {"trainer.devices": 2, "model.strategy": "fsdp"},
    "zero3": {"trainer.devices": 2, "model.strategy": "zero3"},
    "tensor": {"trainer.devices": 2, "model.tensor_model_parallel_degree": 2},
    "experts": {"trainer.devices": 2, "model.expert_model_parallel_degree": 2},
}


def cases(every, *in_ci):
    """All but the representatives are left to the campaign."""
    rows = [one if isinstance(one, tuple) else (one,) for one in every]
    return [
        pytest.param(*row, marks=() if one in in_ci else pytest.mark.campaign)
        for row, one in zip(rows, every, strict=True)
    ]


def pairs(first, second):
    return [(one, other) for one in first for other in second]


def tuning(base, **more):
    return {
        "model.hf_model_name_or_path": str(base),
        "model.data.train_dir": write_lines(base.parent / "data.jsonl", RECORDS),
        "model.data.val_share": 0,
        "model.optim.sched": {"name": "constant", "warmup_steps": 0},
        "trainer.max_steps": 1,
        "trainer.log_every_n_steps": 1,
        **more,
    }


def plain_loss(model):
    """The mean over all answers' tokens, with each example run by itself."""
    words, total, count = tokenizer(), 0, 0
    for record in RECORDS:
        start = len(words(record["prompt"])["input_ids"])
        ids = torch.tensor(
            [[*words(record["prompt"] + record["completion"])["input_ids"], words.eos_token_id]]
        )
        found = model(input_ids=ids, use_cache=False).logits[0, start - 1 : -1]
        total += torch.nn.functional.cross_entropy(found, ids[0, start:], reduction="sum")
        count += len(found)
    return total / count


def assert_whole(output, base):
    assert untuned(output) == untuned(base)
    if (base / "preprocessor_config.json").exists():
        assert json.loads((output / "preprocessor_config.json").read_text()) == PROCESSOR
    model = load_plainly(output)
    assert type(model) is type(load_plainly(base))
    assert not torch.equal(logits(model).float(), logits(load_plainly(base, dtype=model.dtype)).float())
    return model
