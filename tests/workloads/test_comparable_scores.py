"""A model and its base are scored in one precision."""

from types import SimpleNamespace

import pytest
import torch
import transformers

from launcher.settings.evaluation import LossSettings
from launcher.workloads.evaluation import subjects
from launcher.workloads.evaluation.loss import evaluate
from launcher.workloads.evaluation.results import take_gpus
from launcher.workloads.stage_run import StageRun
from tests.support.finished_models import results, run_stage, write_lines, write_model


@pytest.mark.parametrize("is_small", [True, False])
def test_equal_weights_score_alike_however_they_are_stored(tmp_path, monkeypatch, is_small):
    base, wide = (write_model(tmp_path / name, initializer_range=1.0) for name in ("base", "wide"))
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    model.save_pretrained(base)
    model.float().save_pretrained(wide)
    monkeypatch.setattr(subjects, "MOST_WIDENED_PARAMETERS", 2e9 if is_small else 0)
    data = {"val_dir": write_lines(tmp_path / "a.jsonl", [{"text": "A class is an object."}])}

    def scored(name, source, **more):
        return results(run_stage(evaluate, LossSettings, tmp_path / name, source, data=data, **more))

    both = scored("both", wide, compare_with_base=True, model={"base_model_name_or_path": str(base)})
    assert both["base"]["metrics"]["loss"] == both["metrics"]["loss"]
    assert (scored("alone", base)["metrics"]["loss"] == both["metrics"]["loss"]) == is_small


@pytest.mark.parametrize(("dtype", "uses_tf32"), [("auto", True), ("float32", False)])
def test_a_gpu_multiplies_fp32_weights_in_tf32_unless_float32_is_asked_for(
    tmp_path, monkeypatch, dtype, uses_tf32
):
    switches = SimpleNamespace()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cuda, "matmul", switches)
    take_gpus(StageRun(LossSettings(model={"dtype": dtype}), tmp_path))
    assert switches.allow_tf32 == uses_tf32
