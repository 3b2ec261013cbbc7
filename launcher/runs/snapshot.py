"""Makes the copies of code that travel with a run, so that editing the checkout afterwards changes nothing."""

import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path

from launcher.agent.privacy import Readers, readers_of
from launcher.plan import LocalCode
from launcher.runs.code_files import IGNORE_FILE, CodeFiles
from validations.errors import ConfigError, Fault, abbreviate

LARGEST_FILE = 10 * 2**20
MOST_FILES = 5000
MOST_BYTES = 200 * 2**20

_MOST_NAMED = 12
_MAY_NAME_FILES = frozenset({".py", ".sh", ".yaml", ".yml"})
_WAYS_OUT = (
    f"Name what is not code in a file {IGNORE_FILE} there, as in .gitignore, and give the script absolute paths "
    "to it. Or move the code to a folder of its own, or use git.*"
)


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Lists what is copied from a folder of code, and what is left out. All paths are relative to `folder`."""

    folder: Path
    sizes: Mapping[Path, int]
    """These files are copied."""
    large: Mapping[Path, int]
    """These files are left out for their size."""
    credentials: Sequence[Path]
    ignored: Sequence[Path]
    in_git: bool
    _readers: dict[Path | None, Readers] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, code: LocalCode) -> "Snapshot":
        """Raises ConfigError if the folder holds too much, or something that cannot be read."""
        folder = code.folder
        try:
            listing = CodeFiles(folder)
            listed = list(islice(listing.walk(), MOST_FILES + 1))
            if len(listed) > MOST_FILES:
                raise _too_much(folder, f"{MOST_FILES:,} files", dict.fromkeys(listed, 1))
            entry = [path.relative_to(folder) for path in _program(code.entry)]
            sizes = {path: (folder / path).stat().st_size for path in sorted({*listed, *entry})}
            large = {
                path: size
                for path, size in sizes.items()
                if size > LARGEST_FILE
                and not (code.entry and (folder / path).is_relative_to(code.entry))
                and not listing.is_taken_in(path)
            }
            snapshot = cls(
                folder,
                {path: size for path, size in sizes.items() if path not in large},
                large,
                listing.credentials,
                [path for path in listing.ignored if path not in entry],
                listing.in_git,
            )
            return snapshot.with_files_named(snapshot._paths_in_code() if large else ())
        except OSError as error:
            cure = f"Make it readable, or name it in {folder / IGNORE_FILE}"
            raise ConfigError([Fault(str(folder), f"the code cannot be copied: {error}", cure)]) from error

    def _paths_in_code(self) -> Iterator[str]:
        for path in (path for path in self.sizes if path.suffix in _MAY_NAME_FILES):
            text = (self.folder / path).read_text(encoding="utf-8", errors="replace")
            if path.suffix == ".py":
                yield from re.findall(r"""(?<![\w\])]\[)["']([\w.*][^"'\n]*)(?=["'])""", text)
            else:
                yield from re.findall(r"""[^\s"'=,:\[\]]+""", re.sub(r"(?m)#.*|^\s*\w+:", "", text))

    def with_files_named(self, words: Iterable[str]) -> "Snapshot":
        """Takes in each large file that a relative path among the words may mean: itself, its folder or a pattern.

        Without it, a script that reads a folder would go on with the small files alone, and say nothing.
        """
        paths = {os.path.normpath(word.rpartition("=")[2]) for word in words} if self.large else set()
        patterns = {re.sub(r"\$?\{.*?\}", "*", path) for path in paths if re.search(r"[*{]", path)}
        patterns = {pattern for pattern in patterns if re.search(r"\w", pattern)}
        named = {
            path: size
            for path, size in self.large.items()
            if paths & {str(path), *map(str, path.parents[:-1])}
            or any(fnmatchcase(str(path), pattern) for pattern in patterns)
        }
        sizes = {**self.sizes, **named} if named else self.sizes
        if sum(sizes.values()) > MOST_BYTES:
            raise _too_much(self.folder, f"{MOST_BYTES >> 20} MiB that would be copied", sizes)
        if not named:
            return self
        return replace(self, sizes=sizes, large={p: size for p, size in self.large.items() if p not in named})

    @property
    def files(self) -> Sequence[Path]:
        return list(self.sizes)

    def readers(self, results_dir: Path | None) -> Readers:
        """Returns who may read a copy in that folder, or anywhere. It is cached, since a sweep's points all ask."""
        if results_dir not in self._readers:
            paths = (self.folder, *(self.folder / path for path in self.sizes))
            self._readers[results_dir] = readers_of(paths, results_dir and results_dir / "run")
        return self._readers[results_dir]

    @property
    def warnings(self) -> list[str]:
        found = [
            self._left_out(self.credentials, "credentials", "Pass a secret in env_vars"),
            self._left_out(
                list(self.large), f"files over {LARGEST_FILE >> 20} MiB that no relative path names"
            ),
            "" if self.in_git else self._left_out(self.ignored, "what .gitignore names"),
        ]
        return list(filter(None, found))

    @property
    def notes(self) -> list[str]:
        """In a repository, nobody is surprised that ignored files stay behind."""
        return [self._left_out(self.ignored, "what git ignores")] if self.in_git and self.ignored else []

    def _left_out(self, paths: Sequence[Path], what: str, cure: str = "") -> str:
        if not paths:
            return ""
        return (
            f"The copy of {self.folder} leaves out {what}: {abbreviate(paths, _MOST_NAMED)}. "
            f"{cure or 'The script can read them by absolute paths'}; a line !NAME in {IGNORE_FILE} copies one."
        )

    def copy_to(self, target: Path) -> None:
        target.mkdir()
        for path in self.sizes:
            (target / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(self.folder / path, target / path)


def _program(entry: Path | None) -> list[Path]:
    """Returns the script, or the modules of the package that is run. They are copied even if they are ignored."""
    if entry is None:
        return []
    return [entry] if entry.is_file() else [path for path in entry.rglob("*.py") if path.is_file()]


def _too_much(folder: Path, what: str, weights: Mapping[Path, int]) -> ConfigError:
    by_top: Counter[str] = Counter()
    for path, weight in weights.items():
        by_top[path.parts[0]] += weight
    top, weight = by_top.most_common(1)[0]
    where = f", most of all in {top}" if weight > 1 else ""
    return ConfigError([Fault(str(folder), f"the code's folder holds over {what}{where}", _WAYS_OUT)])
