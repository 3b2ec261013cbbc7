"""Tells which GPUs are too old for a build of PyTorch or for FP8, without importing torch."""

import importlib.util
import re
from contextlib import suppress
from pathlib import Path

from launcher.hardware.instance import Instance

_BEFORE_TURING = re.compile(r"\b(K80|M60|P40|P100|V100S?)\b")
_BEFORE_ADA = re.compile(r"\b(T4g?|A2|A10G?|A16|A[348]0|A[18]00|A[2456][05]00|GTX|RTX [23]0[5-9]0)\b")
FIRST_WITHOUT_THEM = 13
"""This version of CUDA has dropped the GPUs before Turing."""


def is_before_turing(instance: Instance) -> bool:
    return bool(instance.device_count and _BEFORE_TURING.search(instance.device_name))


def lacks_fp8(instance: Instance) -> bool:
    """Returns whether the GPU is known to be too old for FP8. The job looks at any other."""
    return is_before_turing(instance) or bool(_BEFORE_ADA.search(instance.device_name))


def installed_cuda() -> int | None:
    """Returns the major version of CUDA that this Python's torch was built for, if it has such a torch."""
    spec = importlib.util.find_spec("torch")
    with suppress(OSError):
        text = Path(spec.origin).with_name("version.py").read_text() if spec and spec.origin else ""
        if found := re.search(r"^cuda\b.*= ['\"](\d+)\.", text, re.MULTILINE):
            return int(found[1])
    return None
