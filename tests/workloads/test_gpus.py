"""A GPU that PyTorch cannot use ends the job with its own cause. The driver's part is played by typed errors."""

from contextlib import nullcontext

import pytest
import torch
import transformers
from transformers.modeling_flash_attention_utils import FLASH_ATTN_KERNEL_FALLBACK

from launcher.agent.causes import cause_of
from launcher.clusters.k8s.merging import merged
from launcher.settings.training import TrainerSettings
from launcher.workloads import transformers_internals
from launcher.workloads.gpus import take_gpu
from launcher.workloads.training.world import set_numerics
from tests.support import trained_here
from tests.support.finished_models import write_model
from validations.errors import LauncherError

OLD_DRIVER = (
    "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver"
)
NO_KERNEL = (
    "CUDA error: no kernel image is available for execution on the device\nCUDA kernel errors might be"
)


@pytest.mark.parametrize(
    ("error", "said", "cause", "tries"),
    [
        (OLD_DRIVER, "(found version 12040). Its CUDA 13.0 needs driver 580", "gpu_driver", 1),
        (NO_KERNEL, "The Tesla V100 is sm_70, and the build has sm_75 sm_80", "gpu_driver", 1),
        ("CUDA unknown error - this may be due to", "did not start: CUDA unknown", "gpu_unavailable", 2),
        ("CUDA error: uncorrectable ECC error encountered", "ECC", "hardware", None),
    ],
)
def test_a_gpu_that_is_counted_but_cannot_compute(monkeypatch, error, said, cause, tries):
    def fail(*_, **__):
        raise RuntimeError(error)

    answers = {"init": None, "set_device": None, "device_count": 8, "get_device_capability": (7, 0)}
    answers |= {"get_device_name": "Tesla V100", "get_arch_list": ["sm_75", "sm_80"]}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch, "ones", fail)
    with pytest.raises(LauncherError) as refusal:
        take_gpu(0)
    found = cause_of(str(refusal.value))
    assert said in str(refusal.value)
    assert found.name == cause and tries in (None, found.tries)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a PyTorch that finds no GPU")
@pytest.mark.parametrize("stage", ["training", "evaluation"])
def test_a_job_that_is_planned_for_gpus_does_not_go_on_without_them(launcher, stage):
    launcher.write("bin/nvidia-smi", "#!/bin/sh\necho '0, GPU-a, NVIDIA A10G, 23028'\n").chmod(0o755)
    model = ["evaluation.model.hf_model_name_or_path=team/model"] if stage == "evaluation" else []
    path = {"PATH": f"{launcher.folder}/bin:/usr/bin:/bin"}
    found = launcher.stages(launcher.launch(f"stages=[{stage}]", *model, expect=1, env=path))[stage]
    assert (found["cause"], found["attempts"]) == ("gpu_driver", 1)


@pytest.mark.parametrize(("can_scale_loss", "precision"), [(True, "fp16"), (False, "fp32")])
def test_without_bf16_only_a_trainer_that_scales_its_loss_gets_fp16(monkeypatch, can_scale_loss, precision):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    monkeypatch.setattr(torch, "set_float32_matmul_precision", lambda _: None)
    assert set_numerics(TrainerSettings(), torch.device("cuda"), can_scale_loss=can_scale_loss) == precision


@pytest.mark.slow
@pytest.mark.parametrize("running", [FLASH_ATTN_KERNEL_FALLBACK["flash_attention_2"], "eager"])
def test_only_transformers_own_substitute_passes_for_flash_attention(tmp_path, monkeypatch, running):
    load = transformers.PreTrainedModel.from_pretrained.__func__

    def substitute(cls, *arguments, **options):
        return load(cls, *arguments, **options | {"attn_implementation": "eager"})

    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", classmethod(substitute))
    monkeypatch.setattr(transformers_internals, "attention_implementation", lambda _: running)
    # A launch for CPUs refuses the key, so it goes in afterwards.
    config = trained_here.stage_config
    asked = {"model": {"attn_implementation": "flash_attention_2"}}
    monkeypatch.setattr(trained_here, "stage_config", lambda keys: merged(dict(config(keys)), asked))
    base = write_model(tmp_path / "base")
    with pytest.raises(LauncherError, match="runs as eager") if running == "eager" else nullcontext():
        assert (trained_here.tune(tmp_path / "run/training", base).output / "config.json").exists()
