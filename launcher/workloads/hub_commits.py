"""Resolves a hub model's branch or tag to a commit, once for a whole run."""

import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from launcher.agent.files import write_atomically
from launcher.workloads.models import model_files

FOLDER = "hub_commits"


def pinned(run_dir: Path, source: str, revision: str | None) -> str | None:
    """Returns the commit that the first stage of the run to ask has found, or None for a local folder."""
    if os.path.isabs(source):
        return None
    note = run_dir / FOLDER / quote(f"{source}@{revision or 'main'}", safe="@")
    if note.exists():
        return note.read_text(encoding="utf-8").strip()
    commit = model_files.folder_of(source, revision).name
    with suppress(OSError):  # A stage may see the run's folder read-only.
        note.parent.mkdir(exist_ok=True)
        write_atomically(note, commit + "\n")
    return commit
