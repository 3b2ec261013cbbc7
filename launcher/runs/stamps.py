"""Tells whether the files at a path have changed, by their names, sizes and times."""

import glob
import hashlib
import itertools
import json
import os
from collections.abc import Iterator

MOST_FILES = 20_000

Stats = list[tuple[str, int, int]]
"""Lists files in order, each with its size and time."""


def stamp_of(path: str) -> str | None:
    """Returns a digest of the files at a path, or None if they cannot all be seen."""
    return stamp(stats_of(path))


def stamp(stats: Stats) -> str | None:
    return digest(stats) if 0 < len(stats) <= MOST_FILES else None


def stats_of(path: str) -> Stats:
    """Lists the files of a path or pattern, less hidden ones, and stops just past `MOST_FILES`."""
    try:
        files = sorted(itertools.islice(_files_at(path), MOST_FILES + 1))
        return [(file, (found := os.stat(file)).st_size, found.st_mtime_ns) for file in files]
    except OSError:
        return []


def _files_at(path: str) -> Iterator[str]:
    def fail(error: OSError) -> None:
        raise error

    for match in [path] if os.path.exists(path) else glob.iglob(path, recursive=True):
        if not os.path.isdir(match):
            yield match
            continue
        for folder, folders, names in os.walk(match, onerror=fail, followlinks=True):
            folders[:] = [name for name in folders if not name.startswith(".")]
            yield from (os.path.join(folder, name) for name in names if not name.startswith("."))


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()[:20]
