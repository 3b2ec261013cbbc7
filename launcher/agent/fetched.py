"""Says what the hub's cache was given before the job: models at their commits, and whole data sets."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

from launcher.agent import contract
from launcher.agent.adoption import HUB_COMMITS
from launcher.agent.files import read_json

FILE = "fetched.json"
"""This file in the run's folder has `datasets`: by `name@revision`, each one's `commit`, `folder` and `files`."""


def key_of(name: str, revision: str | None) -> str:
    return f"{name}@{revision or 'main'}"


def commit_note(run_dir: Path, model: str, revision: str | None) -> Path:
    """Returns the file that holds the commit at which a run reads a hub model."""
    return run_dir / HUB_COMMITS / quote(key_of(model, revision), safe="@")


def data_set(name: str, revision: str | None) -> dict[str, Any] | None:
    """Returns the entry of a hub data set that this job's run has fetched, if all its files are still there."""
    run_dir = os.environ.get(contract.RUN_DIR)
    for key, entry in read_json(Path(run_dir, FILE)).get("datasets", {}).items() if run_dir else ():
        is_meant = key == key_of(name, revision) or (
            key.startswith(f"{name}@") and entry["commit"] == revision
        )
        if is_meant and all(os.path.isfile(os.path.join(entry["folder"], file)) for file in entry["files"]):
            return dict(entry)
    return None
