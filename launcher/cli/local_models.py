"""Lets a verb use the workloads' code on this machine."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from launcher.workloads.imports import hide_unused_deepspeed
from launcher.workloads.stage_run import WorkloadError
from validations.errors import UsageError


@contextmanager
def with_model_libraries(verb: str) -> Iterator[None]:
    """Keeps the libraries quiet, and reports a missing one, or a workload's error, as a fault of the call."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    hide_unused_deepspeed()
    try:
        yield
    except ModuleNotFoundError as error:
        raise UsageError(f"{verb} needs {error.name} here: pip install 'recipe-launcher[train]'") from None
    except WorkloadError as error:
        raise UsageError(str(error)) from None
