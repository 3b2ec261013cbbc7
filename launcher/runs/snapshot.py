"""Copies of code that travel with a run, so that editing the checkout afterwards changes nothing."""

import io
import os
import shutil
import subprocess
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path

from launcher.bundle import CONSTRAINTS, PACKAGE
from launcher.plan import LocalCode
from launcher.runs.run import RECORD_FILE

RUNTIME_FILE = "runtime.zip"
LARGEST_FILE = 10 * 2**20
MOST_FILES = 5000
MOST_BYTES = 200 * 2**20

_SUBMITTING_SIDE = (
    "launcher/bundled",
    "launcher/cli",
    "launcher/config",
    "launcher/reference",
    "launcher/report",
    "launcher/runs",
    "launcher/sweeps",
)
_NOT_CODE = {
    ".git",
    ".hg",
    "__pycache__",
    "node_modules",
    ".mypy_cache",
    ".pytest_cache",
    ".ruff_cache",
    "wandb",
}
_CREDENTIALS = {".env", ".netrc", ".git-credentials", ".pypirc", ".ssh", ".aws", ".kube", ".docker", ".cache"}


@cache
def runtime_archive() -> bytes:
    """The agent and the workloads. `python runtime.zip STAGE_DIR` starts the agent; it also serves on PYTHONPATH."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("__main__.py", "from launcher.agent.main import main\n\nraise SystemExit(main())\n")
        archive.writestr("constraints.txt", CONSTRAINTS.read_bytes())
        for package in ("launcher", "validations"):
            for folder, folders, names in os.walk(PACKAGE.parent / package):
                inside = os.path.relpath(folder, PACKAGE.parent)
                folders[:] = sorted(
                    f for f in folders if f != "__pycache__" and f"{inside}/{f}" not in _SUBMITTING_SIDE
                )
                for name in sorted(names):
                    archive.writestr(f"{inside}/{name}", Path(folder, name).read_bytes())
    return buffer.getvalue()


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    files: Sequence[Path]
    """Relative to `folder`."""
    warning: str | None

    @classmethod
    def of(cls, code: LocalCode) -> "Snapshot":
        folder = code.folder
        entry = [path.relative_to(folder) for path in _files_under(code.entry)] if code.entry else []
        listed = _known_to_git(folder) or [
            p.relative_to(folder) for p in islice(_files_under(folder), MOST_FILES + 1)
        ]
        sizes = {path: (folder / path).stat().st_size for path in listed if os.path.isfile(folder / path)}
        large = [str(path) for path, size in sizes.items() if size > LARGEST_FILE and path not in entry]
        kept = [path for path, size in sizes.items() if size <= LARGEST_FILE]
        warning = None
        if len(listed) > MOST_FILES or sum(sizes[path] for path in kept) > MOST_BYTES:
            kept = [path.relative_to(folder) for path in folder.glob("*.py") if path.is_file()]
            warning = (
                f"{folder} holds over {MOST_FILES} files or {MOST_BYTES >> 20} MiB, so only its top-level Python "
                "files are in the snapshot. Move the code to a folder of its own, or use git.*."
            )
        elif large:
            warning = (
                f"files over {LARGEST_FILE >> 20} MiB are not in the snapshot of {folder}; "
                f"give the script absolute paths to them: {', '.join(large[:5])}."
            )
        return cls(folder, sorted({*kept, *entry}), warning)

    def copy_to(self, target: Path) -> None:
        target.mkdir()
        for path in self.files:
            (target / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(self.folder / path, target / path)


def _is_code(folder: Path) -> bool:
    """False for a run folder or a virtual environment."""
    return not any(os.path.exists(folder / marker) for marker in (RECORD_FILE, "pyvenv.cfg", "conda-meta"))


def _is_wanted(name: str) -> bool:
    return name not in _NOT_CODE | _CREDENTIALS and not name.startswith(".env.")


def _files_under(top: Path) -> Iterator[Path]:
    if top.is_file():
        yield top
    for folder, folders, names in os.walk(top, followlinks=True):
        here = Path(folder).resolve()
        # A link to a folder above would never end.
        folders[:] = [
            name
            for name in folders
            if _is_wanted(name) and _is_code(here / name) and not here.is_relative_to((here / name).resolve())
        ]
        yield from (Path(folder, name) for name in names if _is_wanted(name) and os.path.isfile(here / name))


def _known_to_git(folder: Path) -> list[Path]:
    """Tracked files, and new ones that are not ignored. Empty outside a repository."""
    if not shutil.which("git") or not any((parent / ".git").exists() for parent in (folder, *folder.parents)):
        return []
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(command, cwd=folder, capture_output=True, check=False).stdout.split(b"\0")
    is_code = cache(lambda parent: _is_code(folder / parent))
    paths = [Path(os.fsdecode(name)) for name in names if name]
    wanted = [
        path for path in paths if all(map(_is_wanted, path.parts)) and all(map(is_code, path.parents[:-1]))
    ]
    # Git lists a submodule or a link to a folder as one entry.
    return [file.relative_to(folder) for path in wanted for file in _files_under(folder / path)]
