"""Training fails where it would otherwise succeed with no result, or with a wrong one."""

import json
import shutil

import pytest
import torch
import transformers

from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.training import saved_model
from tests.support.finished_models import write_lines, write_model
from tests.support.trained_here import distance, tune

pytestmark = pytest.mark.slow


@pytest.fixture
def base(tmp_path):
    return write_model(tmp_path / "base", initializer_range=0.1)


def test_a_run_of_one_step_learns(base, tmp_path):
    data = write_lines(tmp_path / "three.jsonl", [{"text": f"record number {n}"} for n in range(3)])
    settings = {"model.data.train_dir": data, "trainer.max_steps": None, "model.global_batch_size": 32}
    live = tune(tmp_path / "training", base, None, settings)

    assert live.checkpoint.name == "checkpoint-1"
    assert distance(live.before, live.after) > 0.01


def test_a_run_that_changes_no_weight_fails(base, tmp_path):
    with pytest.raises(WorkloadError, match="changed no weight"):
        tune(
            tmp_path / "training", base, "lora", {"trainer.max_steps": 1, "model.optim.sched.warmup_steps": 5}
        )
    assert not list(tmp_path.glob("training/output/*"))


@pytest.mark.parametrize("method", [None, "lora"])
def test_a_last_step_that_diverges_fails(base, tmp_path, method):
    settings = {"trainer.max_steps": 1, "model.optim.lr": 1e30, "model.optim.sched.warmup_steps": 0}
    with pytest.raises(WorkloadError, match="diverged"):
        tune(tmp_path / "training", base, method, settings)
    assert not list(tmp_path.glob("training/output/*"))
    assert not list(tmp_path.glob("training/checkpoints/*"))


def test_a_weight_that_is_not_finite_fails_though_no_output_shows_it(base, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model.model.embed_tokens.weight.data[3] = torch.nan  # the mask token
    model.save_pretrained(write_model(tmp_path / "holed"))
    with pytest.raises(WorkloadError, match=r"embed_tokens\.weight is not finite"):
        tune(tmp_path / "training", tmp_path / "holed")


def test_a_generation_config_that_cannot_be_saved_is_settled(base, tmp_path):
    (base / "generation_config.json").write_text(
        json.dumps({"temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1, "eos_token_id": 7})
    )
    saved = transformers.GenerationConfig.from_pretrained(tune(tmp_path / "training", base).output)

    assert (bool(saved.do_sample), saved.repetition_penalty, set(saved.eos_token_id)) == (False, 1.1, {1, 7})


def test_a_disk_without_room_fails_before_the_first_step(base, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=(base / "model.safetensors").stat().st_size * 2)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    with pytest.raises(WorkloadError, match="is full: training will write"):
        tune(tmp_path / "training", base)
    assert not (tmp_path / "training/metrics.jsonl").exists()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_output_that_is_not_the_trained_model_fails_and_stays(base, tmp_path, monkeypatch, precision):
    save = saved_model.save

    def lose_a_layer(model, tokenizer, weights, folder):
        save(
            model,
            tokenizer,
            ((name, weight * ("o_proj" not in name)) for name, weight in weights),
            folder,
        )

    monkeypatch.setattr(saved_model, "save", lose_a_layer)
    with pytest.raises(WorkloadError, match="not the model that was trained"):
        tune(tmp_path / "training", base, "lora", {"trainer.precision": precision})
    assert (tmp_path / "training/output/adapter_model.safetensors").exists()


def test_a_resume_with_another_config_is_refused(base, tmp_path):
    tune(tmp_path / "training", base)
    with pytest.raises(WorkloadError, match="the config's hidden_act is relu, but was silu"):
        tune(
            tmp_path / "training",
            base,
            None,
            {"trainer.max_steps": 6, "model.config_overrides.hidden_act": "relu"},
        )
