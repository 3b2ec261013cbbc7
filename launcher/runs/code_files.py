"""Lists the files of a folder of code, and what is left out of it: credentials, and what is to be ignored."""

import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.runs import credentials
from launcher.runs.run import RECORD_FILE

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

IGNORE_FILE = ".launcherignore"
"""This file lies at the top of the folder, in the syntax of `.gitignore`. It has the last word: `!name` includes."""

_CACHES = (".cache", ".mypy_cache", ".pytest_cache", ".ruff_cache", "__pycache__", "neuron-compile-cache")
_NOT_CODE = frozenset({".git", ".hg", "node_modules", "wandb", *_CACHES})
_MARKS_OF_NO_CODE = (RECORD_FILE, "sweep.json", "pyvenv.cfg", "conda-meta")

_Rules = Sequence[tuple[Path, "GitIgnoreSpec"]]
"""These are the `.gitignore` files with their folders, the innermost first."""


@dataclass
class CodeFiles:
    """Lists a folder of code, by relative paths. `credentials` and `ignored` fill up as `walk` is consumed."""

    folder: Path
    credentials: list[Path] = field(default_factory=list)
    ignored: list[Path] = field(default_factory=list)
    in_git: bool = field(init=False)

    def __post_init__(self) -> None:
        own = _patterns(self.folder / IGNORE_FILE)
        self._own = [(Path(), own)] if own else []
        # Inside a repository git decides, since it also knows what is tracked and the user's global rules.
        known = _known_to_git(self.folder)
        self.in_git = bool(known)
        self._known = {*known, *(parent for path in known for parent in path.parents)}
        self._listed_by_git = {parent for path in known for parent in path.parents}
        self._taken_in = [
            Path(line[1:].strip().lstrip("/"))
            for line in _lines(self.folder / IGNORE_FILE)
            if line[:1] == "!"
        ]

    def walk(self) -> Iterator[Path]:
        """Yields the files to copy, and raises OSError for what cannot be read."""
        return self._walk(Path(), (), (self.folder.resolve(),), False)

    def is_taken_in(self, file: Path) -> bool:
        return _is_excluded(self._own, file, False) is False

    def _walk(self, inside: Path, rules: _Rules, above: tuple[Path, ...], ignored: bool) -> Iterator[Path]:
        by_git = inside in self._listed_by_git
        if not by_git and (patterns := _patterns(self.folder / inside / ".gitignore")):
            rules = [(inside, patterns), *rules]
        for entry in sorted(os.scandir(self.folder / inside), key=lambda entry: entry.name):
            path, is_folder = inside / entry.name, os.path.isdir(entry)
            if entry.name in _NOT_CODE or not (_is_code(entry) if is_folder else os.path.isfile(entry)):
                continue
            excluded = _is_excluded(self._own, path, is_folder)
            if excluded:
                continue
            is_ignored = excluded is None and (
                ignored or (path not in self._known if by_git else bool(_is_excluded(rules, path, is_folder)))
            )
            if is_ignored and not (is_folder and any(path in taken.parents for taken in self._taken_in)):
                self.ignored += [path] if not is_folder or _holds_more_than_runs(entry) else []
            elif not {path, Path(entry.name)} & set(self._taken_in) and (
                entry.name in credentials.FOLDERS if is_folder else credentials.is_credential(Path(entry))
            ):
                self.credentials.append(path)
            elif not is_folder:
                yield path
            # A link to a folder above would never end.
            elif not any(folder.is_relative_to(Path(entry).resolve()) for folder in above):
                yield from self._walk(path, rules, (*above, Path(entry).resolve()), is_ignored)


def _is_code(folder: os.DirEntry[str]) -> bool:
    """Returns False for the folder of a run or a sweep, and for a virtual environment."""
    return not any(os.path.exists(os.path.join(folder, mark)) for mark in _MARKS_OF_NO_CODE)


def _holds_more_than_runs(folder: os.DirEntry[str]) -> bool:
    try:
        with os.scandir(folder) as entries:
            return any(entry.name not in _NOT_CODE and _is_code(entry) for entry in entries)
    except OSError:
        return True


def _lines(file: Path) -> list[str]:
    return (
        file.read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines() if file.is_file() else []
    )


def _patterns(file: Path) -> "GitIgnoreSpec | None":
    if not (lines := _lines(file)):
        return None
    from pathspec import GitIgnoreSpec

    return GitIgnoreSpec.from_lines(filter(_is_pattern, lines))


@cache
def _is_pattern(line: str) -> bool:
    """Returns whether the line is a valid pattern. Git ignores one that is not, where pathspec raises."""
    from pathspec import GitIgnoreSpec

    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True


def _is_excluded(rules: _Rules, path: Path, is_folder: bool) -> bool | None:
    """Returns True if the rules exclude the path, False if they include it, and None if none matches."""
    for folder, patterns in rules:
        name = str(path.relative_to(folder)) + ("/" if is_folder else "")
        if (excluded := patterns.check_file(name).include) is not None:
            return excluded
    return None


def _known_to_git(folder: Path) -> list[Path]:
    """Returns the tracked files and the new ones that git does not ignore. Outside a repository there are none."""
    if not shutil.which("git") or not any((parent / ".git").exists() for parent in (folder, *folder.parents)):
        return []
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(command, cwd=folder, capture_output=True, check=False).stdout.split(b"\0")
    return [Path(os.fsdecode(name)) for name in names if name]
