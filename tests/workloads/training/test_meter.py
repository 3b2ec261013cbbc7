"""The figures on speed, against PyTorch's own count of FLOPs and a trace that it wrote."""

import gzip
import json
from unittest import mock

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from launcher.settings.training import TrainingSettings
from launcher.workloads.stage_run import run_workload
from tests.support.training_runs import CHECKPOINTS, attempt, stage_config
from validations.flops import peak_flops, training_flops
from validations.memory.model_types import read_architecture

SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
SHAPE |= {"num_key_value_heads": 4, "head_dim": 16, "vocab_size": 1024, "tie_word_embeddings": False}


def counted_by_torch(config, rows, length, is_frozen=False):
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.requires_grad_(not is_frozen).enable_input_require_grads()
    ids = torch.zeros(rows, length, dtype=torch.long)
    with FlopCounterMode(display=False) as counter:
        model(ids, labels=ids).loss.backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize(
    ("model_type", "more"), [("llama", {}), ("qwen3", {"num_key_value_heads": 2, "head_dim": 48})]
)
def test_the_flops_are_pytorchs(model_type, more, is_frozen):
    config = transformers.AutoConfig.for_model(model_type, **SHAPE | more)
    ours = training_flops(read_architecture(config.to_dict()), 300, 300, 100, is_frozen=is_frozen)
    assert ours == pytest.approx(counted_by_torch(config, 3, 100, is_frozen), rel=0.002)


def test_a_peak_is_known_only_for_the_very_device():
    names = (
        "NVIDIA H100 80GB HBM3",
        "NVIDIA A100-SXM4-40GB",
        "NVIDIA L40S",
        "NVIDIA L40",
        "NVIDIA H100 PCIe",
    )
    assert list(map(peak_flops, names)) == [989e12, 312e12, 362e12, None, None]


def with_a_known_peak():
    from launcher.workloads.training.__main__ import main

    with mock.patch("launcher.workloads.training.strategies.Strategy.peak_flops", 1e12):
        run_workload(TrainingSettings, main)


@pytest.mark.slow
def test_a_run_logs_its_utilisation_and_waits_and_traces_three_steps(tmp_path):
    settings = {"trainer.max_steps": 7, "trainer.devices": 2, "trainer.profile": True}
    run = attempt(
        tmp_path, stage_config(settings | {f"{CHECKPOINTS}.every_n_train_steps": 6}), with_a_known_peak
    )

    config = transformers.AutoConfig.from_pretrained(run.output)
    flops_a_token = run.figures("mfu")[-1] * 2e12 / run.figures("tokens_per_second")[-1]
    assert flops_a_token == pytest.approx(counted_by_torch(config, 1, 64) / 64, rel=0.03)
    assert [share > 0 for share in run.figures("checkpoint_share")] == [False, False, True]
    assert 0 < run.figures("data_wait_share")[-1] < 1 and 0.1 < run.figures("peak_memory_gib")[-1] < 4
    events = json.loads(gzip.decompress((tmp_path / "logs/trace.json.gz").read_bytes()))["traceEvents"]
    assert sum(event.get("name", "").startswith("Optimizer.step") for event in events) == 3
