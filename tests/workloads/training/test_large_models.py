"""What only large models and GPU machines bring about, provoked on small ones."""

import dataclasses
import json
import os
from types import SimpleNamespace
from unittest import mock

import pytest

from launcher.agent import contract
from launcher.settings.training import TrainingSettings
from launcher.workloads.stage_run import StageRun, run_workload
from tests.support.training_runs import attempt, stage_config, train, tuning
from tests.support.waiting import until

pytestmark = pytest.mark.slow

BRIEF = {"trainer.max_steps": 2, "trainer.limit_val_batches": 1, "trainer.deterministic": True}
EXPERTS = {"model.architecture.num_local_experts": 2, "model.architecture.num_experts_per_tok": 1}


def on_a_cramped_node():
    from launcher.workloads.training.__main__ import main

    with (
        mock.patch("psutil.virtual_memory", lambda: SimpleNamespace(available=1)),
        mock.patch("launcher.workloads.training.tensor_files.FILE_BYTES", 2**16),
    ):
        run_workload(TrainingSettings, main)


def test_ranks_load_experts_in_turns_and_save_small_files_with_the_same_result(tmp_path):
    sharded = {"model.architecture.model_type": "mixtral", "trainer.devices": 2, "model.shard_degree": 2}
    settings = BRIEF | EXPERTS | sharded
    roomy = train(tmp_path / "roomy", settings)
    paused = attempt(tmp_path / "cramped", stage_config(settings), on_a_cramped_node, warn_at=1)
    files = list(paused.folder.glob("checkpoints/checkpoint-1/optimizer/shard-00002-*"))
    cramped = attempt(tmp_path / "cramped", stage_config(settings), on_a_cramped_node)

    assert "in 2 turns" in cramped.log and "turns" not in roomy.log
    assert len(files) > 2 and "after step 1" in cramped.log
    assert all(value.equal(roomy.weights()[name]) for name, value in cramped.weights().items())


def as_on_a_gpu():
    """There transformers finds what it needs to keep MXFP4."""
    from launcher.workloads.training.__main__ import main

    with mock.patch("transformers.quantizers.quantizer_mxfp4.is_triton_available", lambda *_: True):
        run_workload(TrainingSettings, main)


def test_a_model_stored_in_mxfp4_is_widened_and_trained(tmp_path):
    import torch
    from safetensors.torch import save_file

    shape = {"model_type": "gpt_oss", "hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
    base = train(
        tmp_path / "base", BRIEF | EXPERTS | {f"model.architecture.{k}": v for k, v in shape.items()}
    )
    weights = {name: value.bfloat16() for name, value in base.weights().items()}
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        groups = (experts, outputs, inputs // 32)
        weights[f"{name}_blocks"] = torch.full((*groups, 16), 0x91, dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full(groups, 122, dtype=torch.uint8)
    save_file(weights, base.output / "model.safetensors", {"format": "pt"})
    config = json.loads((base.output / "config.json").read_text())
    stored = {"dtype": "bfloat16", "quantization_config": {"quant_method": "mxfp4"}}
    (base.output / "config.json").write_text(json.dumps(config | stored))
    (base.output / "provenance.json").unlink()

    settings = tuning(base) | BRIEF | {"model.optim.sched.warmup_steps": 0}
    tuned = attempt(tmp_path / "tuned", stage_config(settings), as_on_a_gpu, env={"HF_HUB_OFFLINE": "1"})
    experts = tuned.weights()["model.layers.0.mlp.experts.down_proj"]
    # Each byte stood for 0.5 and -0.5, and each scale for 2 ** -5.
    assert 0 < (experts.abs() - 2**-6).abs().max() < 0.005
    assert "quantization_config" not in (tuned.output / "config.json").read_text()


def test_a_lone_process_that_sees_four_gpus_takes_one(tmp_path):
    from transformers import TrainingArguments

    from launcher.workloads.training.managed_trainer import trainer_arguments
    from launcher.workloads.training.session import Session

    @dataclasses.dataclass
    class SeesFour(TrainingArguments):
        def __post_init__(self):
            super().__post_init__()
            self._n_gpu = 4

    settings = TrainingSettings.model_validate(stage_config({"model.train_batch_size": 3}))
    with mock.patch.dict(os.environ):
        arguments = trainer_arguments(
            Session.start(StageRun(settings, tmp_path)), SeesFour, validates=False, max_steps=2
        )
    assert (arguments.n_gpu, arguments.train_batch_size) == (1, 3)


def test_a_slow_write_counts_as_progress(tmp_path, monkeypatch):
    from launcher.workloads import heartbeats

    beat, folder = tmp_path / "beat", tmp_path / "draft"
    monkeypatch.setenv(contract.HEARTBEAT_FILE, str(beat))
    monkeypatch.setattr(heartbeats, "_INTERVAL", 0.01)
    folder.mkdir()
    run = StageRun(TrainingSettings(), tmp_path)
    with heartbeats.while_growing(run, folder), (folder / "weights").open("wb", buffering=0) as file:
        beat.unlink()
        assert until(lambda: file.write(b"x") and beat.exists())
