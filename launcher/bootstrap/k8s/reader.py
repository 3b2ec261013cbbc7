"""Reads and tidies a run folder for the launcher, which sends this very text as `python -c`: VERB FOLDER ARGUMENT..."""

from __future__ import annotations

import json
import os
import shutil
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

_IN_USE = Path("/tmp/.launcher-reader")
_IDLE_SECONDS = 120


def idle(folder: Path) -> None:
    """Keeps a reader pod alive while it is used, so that it ends by itself if the launcher dies."""
    while time.time() - _IN_USE.stat().st_mtime < _IDLE_SECONDS:
        time.sleep(1)


def record(folder: Path) -> None:
    print(json.dumps(_record(folder)))


def cancel(folder: Path, grace: str) -> None:
    """Marks the run as cancelled, with this many seconds for a last checkpoint, and prints the stage's record."""
    draft = folder.parent / f".cancelled-{os.urandom(4).hex()}"
    draft.write_text(f"{grace}\n")
    draft.replace(folder.parent / "cancelled")
    record(folder)


def records_in(_: Path, *folders: str) -> None:
    print(json.dumps({folder: _record(Path(folder)) for folder in folders}))


def _record(folder: Path) -> object:
    if not (folder / "status.json").exists():
        return None
    if "launcher" not in sys.modules:
        sys.path.insert(0, str(folder.parent / "runtime.zip"))
    from launcher.agent import records

    found = records.read_record(folder)
    return found and {**found, "metrics": records.latest_metrics(folder)}


def run(folder: Path, size: str, verb: str, *arguments: str) -> None:
    """Runs a program that is too long for a URL. Its text is the first `size` bytes of standard input."""
    sys.argv[1:] = [verb, str(folder), *arguments]
    exec(sys.stdin.buffer.read(int(size)), {"__name__": "__main__"})


def read(folder: Path, name: str, start: str, most: str) -> None:
    left = int(most)
    with suppress(FileNotFoundError), (folder / name).open("rb") as file:
        file.seek(int(start))
        while data := file.read(min(left, 2**20)):
            sys.stdout.buffer.write(data)
            left -= len(data)


def sizes(folder: Path, *patterns: str) -> None:
    """Prints the bytes that removing each match would free. A file that another run links to frees none."""
    found = {}
    for path in (path for pattern in patterns for path in sorted(folder.glob(pattern))):
        if _is_the_runs_own(folder, path):
            inside = [Path(parent, name) for parent, _, names in os.walk(path) for name in names]
            facts = [file.lstat() for file in (inside if path.is_dir() and not path.is_symlink() else [path])]
            found[str(path.relative_to(folder))] = sum(each.st_size for each in facts if each.st_nlink == 1)
    print(json.dumps(found))


def remove(folder: Path, *names: str) -> None:
    for path in (folder / name for name in names if _is_the_runs_own(folder, folder / name)):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def _is_the_runs_own(folder: Path, path: Path) -> bool:
    """A stage's folder that is a link belongs to a sweep's shared run."""
    parts = path.relative_to(folder).parts
    return bool(parts) and not (folder / parts[0]).is_symlink()


def _stay_awake() -> None:
    while True:
        _mark_use()
        time.sleep(_IDLE_SECONDS / 4)


def _mark_use() -> None:
    with suppress(OSError):
        _IN_USE.touch()


if __name__ == "__main__":
    _mark_use()
    if sys.argv[1] != "idle":
        threading.Thread(target=_stay_awake, daemon=True).start()
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
