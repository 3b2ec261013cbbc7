"""Takes a GPU for this process, and proves that the driver and PyTorch's build can compute on it."""

import re

import torch

from launcher.agent.causes import UNSUITED_GPU
from launcher.agent.deadlines import deadline
from validations.errors import LauncherError

_OLDEST_DRIVERS = {"12": 525, "13": 580}
"""Maps CUDA's major version to the driver that it needs."""


def take_gpu(index: int) -> torch.device:
    """Makes that GPU the current one, and runs a kernel on it. Counting GPUs asks NVML, which any driver passes."""
    with deadline():
        try:
            torch.cuda.init()
            if index >= (count := torch.cuda.device_count()):
                raise LauncherError(
                    f"the GPU did not start: the job needs GPU {index}, and sees {count} GPUs"
                )
            torch.cuda.set_device(index)
            torch.ones(1, device=torch.device("cuda", index)).item()
        # A build without CUDA fails an assertion.
        except (RuntimeError, AssertionError) as error:
            raise LauncherError(_explained(str(error).strip().partition("\n")[0], index)) from None
    return torch.device("cuda", index)


def _explained(error: str, index: int) -> str:
    if not re.search(UNSUITED_GPU, error, re.I):
        return f"the GPU did not start: {error}"
    cuda, detail = torch.version.cuda, ""
    if "no kernel image" in error:
        major, minor = torch.cuda.get_device_capability(index)
        built_for = " ".join(torch.cuda.get_arch_list())
        detail = (
            f" The {torch.cuda.get_device_name(index)} is sm_{major}{minor}, and the build has {built_for}."
        )
    elif cuda and (driver := _OLDEST_DRIVERS.get(cuda.partition(".")[0])):
        detail = f" Its CUDA {cuda} needs driver {driver} or newer."
    return f"torch {torch.__version__} cannot use this node's GPUs: {error.partition('. ')[0].rstrip('.')}.{detail}"
