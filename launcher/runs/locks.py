"""Keeps two launcher processes from changing one run or sweep at the same time."""

from contextlib import suppress
from pathlib import Path
from typing import IO

from validations.errors import UsageError


class LockHeldError(UsageError):
    """Another process holds the lock."""


def acquire(file: Path, *, blocking: bool = True) -> IO[bytes]:
    """Locks the file and returns it open. Closing it, or the end of the process, releases the lock."""
    from filelock import lock_descriptor

    # Opened here, the file gets the same permissions as the others in its folder.
    opened = file.open("ab")
    # Some network file systems have no locks. A marker file in their place would outlive a killed process.
    with suppress(OSError):
        if not lock_descriptor(opened.fileno(), blocking=blocking):
            opened.close()
            raise LockHeldError(f"another process is submitting {file.parent.name}.")
    return opened
