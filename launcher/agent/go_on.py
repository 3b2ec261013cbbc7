"""Tells a back end that can requeue whether to follow this job with another. contract.py describes the files."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from launcher.agent import contract
from launcher.agent.files import write_atomically


def ask(wanted: bool, unless_cancelled: bool = False) -> None:
    if path := os.environ.get(contract.GO_ON_FILE):
        with suppress(OSError):
            if wanted:
                write_atomically(Path(path), "if-preempted\n" if unless_cancelled else "always\n")
            else:
                os.unlink(path)


def expected(is_terminated: bool) -> bool | None:
    """Returns whether an interrupted stage will go on. After SIGTERM, only the scheduler may know."""
    if not (path := os.environ.get(contract.GO_ON_FILE)):
        return None if is_terminated else True
    with suppress(OSError):
        return Path(path).read_bytes().strip() == b"always" or None
    return False


def name_faulty_node(faulty: int) -> bool:
    """Asks for a job without that node, and returns whether the back end takes such a request."""
    if path := os.environ.get(contract.FAULTY_NODE_FILE):
        with suppress(OSError):
            write_atomically(Path(path), f"{faulty}\n")
            return True
    return False


def faulty_node(file: Path) -> int | None:
    """Returns the rank that the agents have asked to do without, if they have."""
    with suppress(OSError, ValueError):
        return int(file.read_text(encoding="utf-8"))
    return None
