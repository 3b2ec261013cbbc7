"""Packs the launcher's own code that travels with each run."""

import hashlib
import io
import os
import re
import sys
import zipfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from launcher.agent.files import write_atomically
from launcher.bundle import CONSTRAINTS, PACKAGE

_JOB_FOLDERS = (
    "launcher/agent",
    "launcher/bootstrap",
    "launcher/settings",
    "launcher/workloads",
    "validations",
)
_SUBMITTING_MODULES = ("submit_script", "k8s.submission", "ray.submission", "sagemaker.submission")
"""The back ends' `submit.sh` run these modules of launcher.clusters."""
_IMPORT = re.compile(r"^from (launcher[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


@cache
def runtime_archive() -> bytes:
    """Returns runtime.zip: what runs in a job, and what `submit.sh` imports.

    `python runtime.zip STAGE_DIR` starts the agent. The archive also serves on PYTHONPATH.
    """
    root, files = PACKAGE.parent, set[str]()
    for top in _JOB_FOLDERS:
        for folder, folders, names in os.walk(root / top):
            folders[:] = [name for name in folders if name != "__pycache__"]
            files.update(f"{os.path.relpath(folder, root)}/{name}" for name in names)
    for module in _SUBMITTING_MODULES:
        _add_with_imports(f"launcher.clusters.{module}", files)
    stamps = [
        (path, (s := os.stat(path)).st_size, s.st_ctime_ns)
        for path in (__file__, str(CONSTRAINTS), *(f"{root}/{n}" for n in sorted(files)))
    ]
    # Packing is a tenth of a launch's time, so the result is kept where Python keeps bytecode.
    kept = (
        Path(__file__).with_name("__pycache__")
        / f"runtime-{hashlib.sha256(ascii(stamps).encode()).hexdigest()[:16]}.zip"
    )
    with suppress(OSError):
        return kept.read_bytes()
    packed = _packed(root, files)
    if not sys.dont_write_bytecode:
        with suppress(OSError):
            for stale in kept.parent.glob("runtime-*.zip"):
                stale.unlink()
            write_atomically(kept, packed)
    return packed


def _packed(root: Path, files: set[str]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("__main__.py", "from launcher.agent.main import main\n\nraise SystemExit(main())\n")
        archive.writestr("constraints.txt", CONSTRAINTS.read_bytes())
        for name in sorted(files):
            archive.writestr(name, (root / name).read_bytes())
    return buffer.getvalue()


def _add_with_imports(module: str, files: set[str]) -> None:
    """Adds a module's file, its packages, and the modules of ours that it imports at its top level."""
    stem = module.replace(".", "/")
    for name in (f"{stem}.py", f"{stem}/__init__.py"):
        if name not in files and os.path.isfile(path := f"{PACKAGE.parent}/{name}"):
            files.add(name)
            _add_with_imports(module.rpartition(".")[0] or module, files)
            for source, imported in _IMPORT.findall(Path(path).read_text(encoding="utf-8")):
                for candidate in (source, *(f"{source}.{word}" for word in re.findall(r"\w+", imported))):
                    _add_with_imports(candidate, files)
