"""Reads `job.json`, which holds what the agent needs to know about its stage."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from validations.errors import UsageError

SPEC_FILE = "job.json"


@dataclass(frozen=True)
class JobSpec:
    run_id: str
    stage: str
    inputs: list[dict[str, str]] = field(default_factory=list)
    """Each has `stage`, `kind` and `folder`."""
    requires: list[str] = field(default_factory=list)
    """These stages must have succeeded, though none of their folders is an input."""
    secrets: list[str] = field(default_factory=list)
    optional_secrets: list[str] = field(default_factory=list)
    storage: str | None = None
    git: dict[str, str | None] | None = None
    """This holds `url`, `branch` and `commit`."""
    install: list[str] | None = None
    """These packages are installed before the first attempt."""
    time_limit: int | None = None
    max_restarts: int = 0
    borrowed: dict[str, str] = field(default_factory=dict)
    """These stages of other runs count as this run's. Each maps to the name of its run's folder."""
    taken: dict[str, dict[str, Any]] = field(default_factory=dict)
    """These folders of the run get their files from other runs. Each has `run`, `folder`, `stage` and `part`."""
    hang_timeout: int | None = None
    round: int = 0
    """This counts how often `resume` has started the stage anew."""
    sweep: str | None = None
    """This names the folder of the run's sweep, which lies beside the run's."""
    dollars_per_hour: float | None = None
    budget: dict[str, Any] | None = None
    """This has `hours`, `dollars`, the `grace` for a last checkpoint, the run's `highest_price`, and as `unmetered`
    what was spent before there was a budget."""
    notify: dict[str, Any] | None = None
    """This has the `variables` that hold the URLs, `proxies`, and each stage's `edges` and `needs` among those that
    run. `sweep` has a `name`, the number of `points` that were submitted under it, and whether this run `is_point`."""
    format: int = 1

    @classmethod
    def read(cls, stage_dir: Path) -> JobSpec:
        file = stage_dir / SPEC_FILE
        try:
            return cls(**json.loads(file.read_text(encoding="utf-8")))
        except (ValueError, TypeError) as error:
            raise UsageError(f"{file} is damaged ({error}). Restore it, or launch the run anew.") from error
