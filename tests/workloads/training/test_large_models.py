"""What only large models and GPU machines bring about, provoked on small ones."""

import dataclasses
import json
import os
import shutil
from unittest import mock

import pytest

from launcher.agent import contract
from launcher.settings.training import TrainingSettings
from launcher.workloads.stage_run import StageRun, run_workload
from tests.support.training_runs import attempt, stage_config, train, tuning
from tests.support.waiting import until

pytestmark = pytest.mark.slow

BRIEF = {"trainer.max_steps": 2, "trainer.limit_val_batches": 1, "trainer.deterministic": True}
EXPERTS = {"model.architecture.num_local_experts": 4, "model.architecture.num_experts_per_tok": 2}
STEPS = {
    "trainer.max_steps": 4,
    "trainer.log_every_n_steps": 1,
    "trainer.deterministic": True,
    "model.train_batch_size": 1,
    "model.global_batch_size": 4,
    "model.architecture.vocab_size": 320,
    "model.data.val_share": 0.01,
    "model.max_context_width": 128,
}
# The routers' balancing loss is of each batch alone, so it would differ with the number of ranks.
MIXTURE = (
    STEPS
    | EXPERTS
    | {"model.architecture.model_type": "mixtral", "model.architecture.router_aux_loss_coef": 0.0}
)


def as_if_large():
    """Tensors count as large, and files as full, at a tiny model's sizes."""
    from launcher.workloads.training.__main__ import main

    with (
        mock.patch.multiple("launcher.workloads.training.undrawn", LARGE=2**10, _BLOCK=100),
        mock.patch.multiple("launcher.workloads.models.scratch", IN_MEMORY_BYTES=0, SMALLEST_BYTES=1),
        mock.patch("launcher.workloads.training.tensor_files.FILE_BYTES", 2**16),
    ):
        run_workload(TrainingSettings, main)


def large(folder, settings, **options):
    return attempt(folder, stage_config(settings), as_if_large, **options)


def assert_same_curve(run, alone):
    for name in ("loss", "grad_norm", "eval_loss"):
        assert run.figures(name) == pytest.approx(alone.figures(name), rel=2e-4)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return large(tmp_path_factory.mktemp("mixture"), MIXTURE)


def test_expert_parallelism_draws_and_trains_as_one_process_does_across_a_pause(mixture, tmp_path):
    settings = MIXTURE | {"trainer.devices": 4, "model.expert_model_parallel_degree": 2}
    paused = large(tmp_path, settings, warn_at=2)
    assert len(list(paused.folder.glob("checkpoints/checkpoint-2/optimizer/shard-00002-*"))) > 2
    run = large(tmp_path, settings)

    assert run.ranks["strategy"] == "expert parallel (degree 2, shard degree 4)"
    assert_same_curve(run, mixture)
    assert all((value - mixture.weights()[name]).abs().max() < 1e-3 for name, value in run.weights().items())


def test_ranks_that_do_not_divide_the_experts_draw_the_weights_of_one_process(tmp_path):
    settings = MIXTURE | {"model.architecture.num_local_experts": 3}
    run = large(tmp_path / "run", settings | {"trainer.devices": 2, "model.shard_degree": 2})

    assert_same_curve(run, large(tmp_path / "alone", settings))
    assert run.ranks["ranks"][0]["local_parameters"] < 0.51 * run.ranks["parameters"]


@pytest.mark.parametrize("layout", ["model.shard_degree", "model.expert_model_parallel_degree"])
def test_stored_experts_are_read_in_parts_and_a_resume_needs_no_starting_weights(mixture, tmp_path, layout):
    base = shutil.copytree(mixture.output, tmp_path / "base")
    settings = MIXTURE | tuning(base) | {"model.config_overrides": {"router_aux_loss_coef": 0.0}}
    alone = large(tmp_path / "alone", settings)
    settings |= {"trainer.devices": 2, layout: 2}
    large(tmp_path / "run", settings, warn_at=2)
    (base / "model.safetensors").unlink()
    run = large(tmp_path / "run", settings)

    assert_same_curve(run, alone)
    changes = [json.loads((one.output / "provenance.json").read_text())["change"] for one in (run, alone)]
    assert changes[0] == pytest.approx(changes[1], rel=0.01)


def test_qlora_under_fsdp_holds_half_of_the_packed_weights_and_trains_as_one_process_does(tmp_path):
    base = train(tmp_path / "base", BRIEF)
    settings = STEPS | tuning(base, peft_type="qlora_4bit") | {"model.activation_checkpointing": True}
    alone = train(tmp_path / "alone", settings)
    settings |= {"trainer.devices": 2, "model.shard_degree": 2}
    train(tmp_path / "run", settings, warn_at=2)
    run = train(tmp_path / "run", settings)

    assert run.figures("loss") == pytest.approx(alone.figures("loss"), rel=1e-3)
    assert run.figures("grad_norm") == pytest.approx(alone.figures("grad_norm"), rel=1e-2)
    assert run.ranks["ranks"][0]["local_parameters"] < 0.51 * run.ranks["parameters"]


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
