"""Reads `fetched.json`, which says what the hub's cache was given before the job.

As a program, it exits with 0 if this node reaches the hub: python -m launcher.agent.fetched
"""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any
from urllib.parse import quote

from launcher.agent import contract
from launcher.agent.adoption import HUB_COMMITS
from launcher.agent.files import read_json

FILE = "fetched.json"
"""This file in the run's folder has `datasets`: by `name@revision`, each one's `commit`, `folder` and `files`."""
_SECONDS = 5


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


def _reaches_the_hub() -> bool:
    import urllib.error
    import urllib.request
    from http.client import HTTPException

    address = os.environ.get("HF_ENDPOINT") or "https://huggingface.co"
    try:
        urllib.request.urlopen(urllib.request.Request(address, method="HEAD"), timeout=_SECONDS).close()
    except urllib.error.HTTPError:
        return True
    except (OSError, HTTPException) as error:
        # The hub's own client brings its certificates, where a bare image has none.
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return True
        print(f"[launcher] this node does not reach the hub, so it uses what was fetched for it ({error})")
        return False
    return True


if __name__ == "__main__":
    sys.exit(0 if os.environ.get("HF_HUB_OFFLINE") or _reaches_the_hub() else 1)
