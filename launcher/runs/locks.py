"""Keeps two launcher processes from changing one run or sweep at the same time."""

from pathlib import Path
from typing import IO


def acquire(file: Path, *, blocking: bool = True) -> IO[bytes]:
    """Locks the file and returns it open. Closing it, or the end of the process, releases the lock.

    Unless `blocking`, a lock that another process holds raises BlockingIOError.
    """
    from filelock import lock_descriptor

    # Opened here, the file gets the same permissions as the others in its folder.
    opened = file.open("ab")
    try:
        is_free = lock_descriptor(opened.fileno(), blocking=blocking)
    except OSError:
        # Some network file systems have no locks. A marker file in their place would outlive a killed process.
        is_free = True
    if not is_free:
        opened.close()
        raise BlockingIOError(f"{file} is locked")
    return opened
