"""Finds the files that are a run's own, under `exp_dir` too, and adds up their sizes."""

import os
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import yaml

from launcher.agent.files import read_json
from launcher.agent.spec import SPEC_FILE
from launcher.runs.run import Run

LINKED = ("output", "checkpoints")
"""With `exp_dir`, these folders of a stage are links."""

_UNITS = ((2**40, "TiB"), (2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB"))
_ENTRIES_IN_ALL = 200_000
_ENTRIES_OF_A_RUN = (300, 50_000)
"""Each run's share of the entries lies between these two."""


def walk(*folders: str | Path) -> Iterator[os.DirEntry[str]]:
    """Yields all that lies in the folders, the shallowest first. It follows no link, and skips what it cannot read."""
    waiting = deque(folders)
    while waiting:
        with suppress(OSError), os.scandir(waiting.popleft()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)
                yield entry


def original_of(run: Run) -> Path | None:
    """Returns the run that this is a copy of, if it is still there. What lies outside the folder is that run's."""
    with suppress(OSError, ValueError, yaml.YAMLError):
        # Parsing all of each config would take seconds for a thousand runs.
        line = re.search(r"(?m)^base_results_dir:.*(\n .*)*", (run.folder / "config.yaml").read_text("utf-8"))
        home = yaml.safe_load(line[0])["base_results_dir"] if line else run.folder.parent
        for original in (Path(home, run.record.run_id), run.folder.with_name(run.record.run_id)):
            if original.exists() and not original.samefile(run.folder):
                return original
    return None


def own_folder(run: Run, stage: str, name: str) -> Path | None:
    """Returns where a folder of a stage really is, or None if a link leads to something that is not this run's."""
    stage_dir = Path(os.path.realpath(run.folder), stage)
    # A sweep's point has links to the shared stages.
    if stage_dir.is_symlink():
        return None
    if not (stage_dir / name).is_symlink():
        return stage_dir / name
    storage = Path(read_json(stage_dir / SPEC_FILE).get("storage") or "")
    if name not in LINKED or storage.parts[-2:] != (run.record.run_id, stage) or original_of(run):
        return None
    expected = Path(os.path.realpath(storage.parent), stage, name)
    return expected if os.path.realpath(stage_dir / name) == str(expected) else None


@dataclass(frozen=True)
class Size:
    bytes: int
    is_whole: bool
    """If not, the run has too many files to count them all in a listing, and is larger."""


def size_text(size: int) -> str:
    unit, name = next((pair for pair in _UNITS if size >= pair[0]), _UNITS[-1])
    return f"{size / unit:.1f} {name}"


def sizes_of(runs: Sequence[Run]) -> Mapping[Path, Size]:
    """Returns each run's size by its folder. A file with hard links counts for the first run that has it."""
    fewest, most = _ENTRIES_OF_A_RUN
    limit, seen = min(most, max(fewest, _ENTRIES_IN_ALL // max(1, len(runs)))), set[tuple[int, int]]()
    return {run.folder: _size_of(run, limit, seen) for run in runs}


def _size_of(run: Run, limit: int, seen: set[tuple[int, int]]) -> Size:
    links = [
        (s, name) for s in run.stage_names for name in LINKED if os.path.islink(f"{run.folder}/{s}/{name}")
    ]
    entries, total = walk(run.folder, *filter(None, (own_folder(run, *link) for link in links))), 0
    for entry in islice(entries, limit):
        with suppress(OSError):  # a running job deletes files
            if entry.is_file(follow_symlinks=False):
                facts = entry.stat(follow_symlinks=False)
                if (facts.st_dev, facts.st_ino) not in seen:
                    total += facts.st_size
                if facts.st_nlink > 1:
                    seen.add((facts.st_dev, facts.st_ino))
    return Size(total, next(entries, None) is None)
