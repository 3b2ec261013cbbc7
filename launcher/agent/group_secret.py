"""Provides the random secret by which a stage's nodes know each other."""

from __future__ import annotations

import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from launcher.agent import contract

_CURE = f"Export a long random value as {contract.GROUP_SECRET}, the same on every node"


class SecretError(Exception):
    """The nodes have no safe way to share a secret."""


def new_secret() -> str:
    return secrets.token_hex(32)


class GroupSecret:
    """The secret comes from the back end, or else from the first node, in a private file that lasts until all join."""

    def __init__(self, stage_dir: Path, group_name: str) -> None:
        # The program has no use for it: it gets a token of its own for each attempt.
        self._given = os.environ.pop(contract.GROUP_SECRET, "")
        self._file = stage_dir / f".secret-{hashlib.sha256(os.fsencode(group_name)).hexdigest()[:8]}"

    @contextmanager
    def offered(self, leads: bool, size: int) -> Iterator[None]:
        """Within this block, `read` finds the secret on every node."""
        if self._given or size == 1:
            yield
            return
        if os.environ.get(contract.SHARED_STORAGE) == "0":
            raise SecretError(f"the nodes share neither a disk nor a secret. {_CURE}")
        if not leads:
            yield
            return
        try:
            self._write()
            yield
        finally:
            self._file.unlink(missing_ok=True)

    def _write(self) -> None:
        self._file.unlink(missing_ok=True)
        with open(os.open(self._file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            if os.fstat(file.fileno()).st_mode & 0o077:
                raise SecretError(f"the file system of {self._file.parent} keeps no file private. {_CURE}")
            file.write(new_secret() + "\n")

    def read(self) -> str:
        """Returns the secret. Raises OSError until the first node has written it."""
        if self._given:
            return self._given
        # NFS remembers that a file is absent until its folder is opened.
        os.close(os.open(self._file.parent, os.O_RDONLY))
        text = self._file.read_text(errors="replace")
        if not text.endswith("\n"):
            raise OSError(f"{self._file} is not whole yet")
        return text.strip()
