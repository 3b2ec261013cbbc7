"""Lets a verb use the workloads' code on this machine."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from launcher.config.site import read_site
from launcher.settings.dotted import get
from launcher.workloads.imports import hide_unused_deepspeed
from launcher.workloads.stage_run import WorkloadError
from validations.errors import UsageError


def _use_the_sites_hub() -> None:
    """Takes a mirror from the site's defaults. That of a run is never used: its author would get the user's token."""
    site = read_site()
    endpoint = site and get(site.sections, "env_vars.HF_ENDPOINT")
    if isinstance(endpoint, str) and endpoint and "${" not in endpoint and not os.environ.get("HF_ENDPOINT"):
        os.environ["HF_ENDPOINT"] = endpoint


@contextmanager
def with_model_libraries(verb: str) -> Iterator[None]:
    """Keeps the libraries quiet, and reports a missing one, or a workload's error, as a fault of the call."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    _use_the_sites_hub()
    hide_unused_deepspeed()
    try:
        yield
    except ModuleNotFoundError as error:
        raise UsageError(f"{verb} needs {error.name} here: pip install 'recipe-launcher[train]'") from None
    except WorkloadError as error:
        raise UsageError(str(error)) from None
