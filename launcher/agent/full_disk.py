"""Waits for room on a stage's disks. A shared disk that others have filled is often freed again."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from launcher.agent import checkpoints
from launcher.agent.events import add_event
from launcher.agent.ledger import Ledger
from launcher.agent.node_log import NodeLog

_TRIAL_BYTES = 1 << 20
_POLL_SECONDS = 1


class Shortage(NamedTuple):
    reason: str
    has_lasted: bool
    """This is true once the time-out has passed."""


def wait(ledger: Ledger, stage_dir: Path, log: NodeLog, timeout: float) -> Iterator[Shortage]:
    """Yields once a second until there is room. A stage with no checkpoint has little to lose, and does not wait."""
    if not ledger.attempts or (step := ledger.attempts[-1].get("checkpoint")) is None:
        return
    deadline, is_known = time.monotonic() + timeout, False
    while reason := _shortage(stage_dir, ledger.saved_before_full_disk):
        if not is_known:
            is_known, message = True, f"{reason}, so the stage waits up to {timeout} seconds for room"
            with ledger.spare_room(), suppress(OSError):
                log.say(message)
                add_event(stage_dir, "disk_full", message, step)
                ledger.note_reason(message)
        yield Shortage(reason, time.monotonic() >= deadline)
        time.sleep(_POLL_SECONDS)


def _shortage(stage_dir: Path, like_step: int | None) -> str | None:
    """Describes the disk that has no room for the stage's records, or for another checkpoint like that step's."""
    root = stage_dir / "checkpoints"
    if not _takes_a_write(stage_dir):
        return f"the disk under {stage_dir} is full"
    if like_step is not None and not (_has_room_for(root, like_step) and _takes_a_write(root)):
        return f"the disk under {root.resolve()} is full"
    return None


def _takes_a_write(folder: Path) -> bool:
    """A quota does not show in the free space, so this tries."""
    try:
        with tempfile.TemporaryFile(dir=folder, prefix=".") as file:
            file.write(os.urandom(_TRIAL_BYTES))
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        return error.errno not in (errno.ENOSPC, errno.EDQUOT)
    return True


def _has_room_for(root: Path, step: int) -> bool:
    with suppress(OSError):
        size = sum(file.stat().st_size for file in checkpoints.files_in(checkpoints.folder_for(root, step)))
        # A mounted bucket may report no size at all.
        return not (disk := shutil.disk_usage(root)).total or disk.free >= size
    return True
