"""A GPU that PyTorch cannot use ends the job with its own cause. The driver's part is played by typed errors."""

import pytest
import torch

from launcher.agent.causes import cause_of
from launcher.workloads.gpus import take_gpu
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
