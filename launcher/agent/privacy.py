"""Keeps a run no more open than the code and data that it is made from. The launcher and the agent both use it.

The run's folder is the gate: nobody who may not read every source may enter it. The files in it follow that
folder, so that a copy of one stays as private. Nothing here ever opens a folder further.
"""

from __future__ import annotations

import glob
import json
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from launcher.agent.spec import JobSpec

SOURCES_FILE = "sources.json"
QUICK_LOOK = 2000
"""Only this many files of each source are checked where another process checks all of them."""


class PrivacyError(OSError):
    """A folder that must be closed to others stays open."""


@dataclass(frozen=True)
class Readers:
    """Says who may read something besides its owner: everyone, one group, or nobody."""

    everyone: bool = False
    group: int | None = None
    because: str = field(default="", compare=False)
    """This is the path that keeps the others out."""

    def __and__(self, other: Readers) -> Readers:
        if other.everyone or self in (other, OWNER):
            return self
        return other if self.everyone else Readers(because=other.because)

    @property
    def umask(self) -> int:
        if self.everyone:
            return 0
        return 0o077 if self.group is None else 0o007


EVERYONE = Readers(everyone=True)
OWNER = Readers()


@dataclass(frozen=True)
class Sources:
    """`sources.json` holds what the launcher found, and what the job is to check for itself."""

    paths: list[str]
    """The run reads these files, folders and patterns, as a job sees them."""
    named: list[str]
    """A script is given these paths. What lies in them is not checked, since one may be `/data`."""
    here: Readers
    """These may read the folder that the launcher writes."""
    storage: Readers
    """These may read the run's folder under `exp_dir`."""
    elsewhere: Readers
    """These may read a copy in any other place, which the folders above the launcher's do not protect."""
    shares_files: bool
    """This says whether the jobs run in the launcher's own folder."""

    @classmethod
    def parse(cls, text: str) -> Sources:
        data = json.loads(text)
        readers = {place: Readers(**data[place]) for place in ("here", "storage", "elsewhere")}
        return cls(paths=data["paths"], named=data["named"], shares_files=data["shares_files"], **readers)

    @property
    def matters(self) -> bool:
        return bool(self.paths or self.named) or not self.elsewhere.everyone

    @classmethod
    def read(cls, stage_dir: Path) -> Sources | None:
        file = stage_dir / SOURCES_FILE
        return cls.parse(file.read_text(encoding="utf-8")) if file.exists() else None


def own_readers(path: str | Path) -> Readers:
    """Returns who may read a path by its own mode, whatever lies above it. An unseen path restricts nothing."""
    try:
        facts = os.stat(path)
    except (OSError, ValueError):
        return EVERYONE
    allowed = facts.st_mode if stat.S_ISDIR(facts.st_mode) else facts.st_mode >> 2
    if allowed & stat.S_IXGRP and allowed & stat.S_IXOTH:
        return EVERYONE
    # With an access list, the group's bits stand for whomever the list names.
    if allowed & stat.S_IXGRP and not _has_access_list(path):
        return Readers(group=facts.st_gid, because=str(path))
    return Readers(because=str(path))


def _has_access_list(path: str | Path) -> bool:
    with suppress(OSError, AttributeError):
        return "system.posix_acl_access" in os.listxattr(path)
    return False


def readers_of(paths: Iterable[str | Path], destination: Path | None = None) -> Readers:
    """Returns who may read all these paths, counting the folders above them except those above `destination`."""
    counted = set(map(str, Path(os.path.realpath(destination)).parents)) if destination else set()
    readers = EVERYONE
    for given in paths:
        path = os.path.realpath(given) if os.path.exists(given) else None
        while path and path not in counted:
            counted.add(path)
            readers &= own_readers(path)
            path = os.path.dirname(path)
        if readers == OWNER:
            break
    return readers


def expanded(sources: Iterable[str], most: int | None = None) -> Iterator[str]:
    """Yields each source and what it holds or matches, up to `most` paths for each."""
    for source in sources:
        tops = [source] if os.path.exists(source) else glob.iglob(source, recursive=True)
        yield from islice((path for top in tops for path in _under(top)), most)


def _under(top: str) -> Iterator[str]:
    """Hidden files are left out, as the readers of data and models leave them out."""
    yield top
    walked = {os.path.realpath(top)}
    for folder, folders, names in os.walk(top, followlinks=True):
        real = {name: os.path.realpath(os.path.join(folder, name)) for name in folders}
        folders[:] = [name for name in folders if not name.startswith(".") and real[name] not in walked]
        walked.update(real.values())
        yield from (os.path.join(folder, name) for name in names if not name.startswith("."))


def close(folder: Path, readers: Readers) -> None:
    """Lets nobody but `readers` into the folder."""
    wanted = own_readers(folder) & readers
    if wanted != own_readers(folder):
        with suppress(OSError):
            _restrict(folder, wanted)
            if own_readers(folder) != wanted:
                _restrict(folder, OWNER)
        if (effective := readers_of([folder])) & wanted != effective:
            raise PrivacyError(
                f"{readers.because} is private, and user {os.geteuid()} cannot close {folder} to others. Run as "
                "that folder's owner, on a disk that keeps permissions; or accept this with permissions=umask"
            )
        close_contents(folder)


def close_contents(folder: Path) -> None:
    """Makes the owner's files as private as the folder. Links are spared: they share their mode with another file."""
    readers, owner = own_readers(folder), folder.stat().st_uid
    for parent, folders, names in () if readers.everyone else os.walk(folder):
        for path in (Path(parent, name) for name in (*folders, *names)):
            with suppress(OSError):
                facts = path.lstat()
                is_own_file = stat.S_ISREG(facts.st_mode) and facts.st_nlink == 1
                if facts.st_uid == owner and (is_own_file or stat.S_ISDIR(facts.st_mode)):
                    _restrict(path, readers)


def _restrict(path: Path, readers: Readers) -> None:
    facts = path.stat()
    mode = stat.S_IMODE(facts.st_mode) & ~readers.umask
    if readers.group not in (None, facts.st_gid):
        try:
            os.chown(path, -1, readers.group or 0)
            if stat.S_ISDIR(facts.st_mode):
                mode |= stat.S_ISGID
        except OSError:
            mode &= ~OWNER.umask
    if mode != stat.S_IMODE(facts.st_mode):
        path.chmod(mode)


def protect(stage_dir: Path, thorough: bool = True) -> bool:
    """Closes the run's folders by the sources as the job sees them now, and has new files made to match.

    Returns whether the job sees a private source, which a launcher that shares no files with it cannot know.
    One node is to be `thorough`, and look at every file. Raises PrivacyError.
    """
    sources, spec, run_dir = Sources.read(stage_dir), JobSpec.read(stage_dir), stage_dir.parent
    if sources is None or not sources.matters:
        return False
    named = (path for path in sources.named if os.path.isfile(path) or os.path.isdir(path))
    paths = [*expanded(sources.paths, None if thorough else QUICK_LOOK), *named]
    known = sources.here if sources.shares_files else sources.elsewhere
    close(run_dir, known & readers_of(paths, run_dir))
    readers = own_readers(run_dir)
    if thorough and sources.shares_files:
        close_contents(run_dir)
    owner = run_dir.stat().st_uid
    if spec.storage:
        storage = Path(spec.storage).parent
        storage.mkdir(parents=True, exist_ok=True)
        if not (wanted := readers & sources.storage & readers_of(paths, storage)).everyone:
            with suppress(OSError):  # a job that runs as root must not lock the run's owner out
                os.chown(storage, owner, -1)
            close(storage, wanted)
    # Files that another user makes must stay readable for the run's owner. The closed folder protects them.
    if sources.shares_files and owner == os.geteuid():
        os.umask(os.umask(0o077) | readers.umask)
    return not sources.shares_files and not readers_of(paths).everyone


@contextmanager
def as_private_as(folders: Iterable[Path], target: Path) -> Iterator[None]:
    """Makes the file `target`, which the block writes from these runs, no more open than they are."""
    readers = EVERYONE
    for folder in folders:
        readers &= own_readers(folder)
    if readers.everyone:
        yield
        return
    before = os.umask(OWNER.umask)
    try:
        yield
    finally:
        os.umask(before)
    if readers.group is not None:
        with suppress(OSError):
            os.chown(target, -1, readers.group)
            target.chmod(0o666 & ~before & ~readers.umask)
