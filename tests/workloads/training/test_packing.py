"""Rows are packed only for a model that keeps their examples apart."""

import pytest
import torch
import transformers

from launcher.workloads.training import packing
from tests.support.training_runs import train

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "vocab_size": 300, "pad_token_id": 0}
LFM2 = {"model_type": "lfm2", "layer_types": ["conv", "full_attention"], **SIZES}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


def isolates(dtype, **fields):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**fields)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    found = packing.isolates(model, 300, torch.device("cpu"))
    assert all(weight.grad is None for weight in model.parameters())
    return found


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_new_models_convolution_is_found_to_leak_however_little(dtype):
    assert not isolates(dtype, **LFM2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "mistral", "qwen2", "qwen3", "mixtral"])
def test_attention_alone_is_packed(family, dtype):
    assert isolates(dtype, model_type=family, **SIZES, **(EXPERTS if family == "mixtral" else {}))


@pytest.mark.parametrize(
    ("architecture", "layout", "batches"),
    [
        (LFM2, {"model.strategy": "fsdp"}, "padded"),
        (
            {"model_type": "mixtral", **SIZES, **EXPERTS},
            {"model.strategy": "fsdp", "trainer.precision": "bf16"},
            "packed",
        ),
    ],
    ids=["lfm2", "mixtral"],
)
def test_sharded_ranks_find_the_same(tmp_path, architecture, layout, batches):
    brief = {"trainer.devices": 2, "trainer.max_steps": 2, "trainer.limit_val_batches": 0}
    assert (
        f"batches are {batches}"
        in train(tmp_path, {"model.architecture": architecture, **brief, **layout}).log
    )
