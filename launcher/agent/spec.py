"""`job.json`: what the agent needs to know about its stage."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path

SPEC_FILE = "job.json"


@dataclass(frozen=True)
class JobSpec:
    run_id: str
    stage: str
    inputs: list[dict[str, str]] = field(default_factory=list)
    """Each has `stage`, `kind` and `folder`."""
    requires: list[str] = field(default_factory=list)
    """Stages that must have succeeded, though none of their folders is an input."""
    secrets: list[str] = field(default_factory=list)
    optional_secrets: list[str] = field(default_factory=list)
    storage: str | None = None
    git: dict[str, str | None] | None = None
    """`url`, `branch` and `commit`."""
    install: list[str] | None = None
    """Packages to install before the first attempt."""
    time_limit: int | None = None
    max_restarts: int = 0
    borrowed: dict[str, str] = field(default_factory=dict)
    """Stages of other runs that count as this run's: the folder's name of each one's run."""
    hang_timeout: int | None = None
    round: int = 0
    """How often `resume` has started the stage anew."""
    format: int = 1

    @classmethod
    def read(cls, stage_dir: Path) -> JobSpec:
        return cls(**json.loads((stage_dir / SPEC_FILE).read_text(encoding="utf-8")))
