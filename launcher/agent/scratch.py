"""Gives a program temporary folders that go when its attempt ends, even if it is killed."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path

from launcher.agent import contract

_PREFIX = "launcher-scratch-"


def new_folder() -> Path:
    """Makes a private folder under the program's own TMPDIR, and tells the agent of it by a link."""
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX)).absolute()
    if heartbeat := os.environ.get(contract.HEARTBEAT_FILE):
        Path(heartbeat).with_name(folder.name).symlink_to(folder)
    return folder


def remove_folders(signs: Path) -> None:
    """Removes those of an attempt that has ended. `signs` is the folder of its heartbeat file."""
    for link in signs.glob(f"{_PREFIX}*"):
        if (folder := link.resolve()).name == link.name:
            shutil.rmtree(folder, ignore_errors=True)
