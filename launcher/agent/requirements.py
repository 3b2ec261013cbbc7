"""Installs the packages that a job asks for, beside those of its Python, and prints their folder.

run.sh calls it after `pre_script`: python -m launcher.agent.requirements. Each distinct set is installed once.
"""

from __future__ import annotations

import hashlib
import importlib.metadata
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from launcher.agent import contract
from launcher.agent.files import file_lock, read_json

FILE = "requirements.json"
"""This file in the stage's folder has `lines`, `stack` for the stage's own packages, and `uv`, the launcher's."""
_STUB = "launcher-stub"


class InstallError(Exception):
    pass


def provide(stage_dir: Path) -> Path:
    wanted = read_json(stage_dir / FILE)
    with zipfile.ZipFile(stage_dir.parent / contract.RUNTIME_FILE) as archive:
        constraints = archive.read("constraints.txt").decode() if wanted["stack"] else ""
    # A package with a pin of its own, as optimum-neuron has, brings the versions that go with it.
    if any("==" in name for name in wanted["stack"]):
        constraints = ""
    return install_once(
        [*wanted["lines"], *wanted["stack"]], stage_dir.parent.parent, constraints, wanted["uv"]
    )


def install_once(lines: list[str], results_dir: Path, constraints: str = "", uv: str = "uv") -> Path:
    """Returns the folder that has these requirements for this Python."""
    present = _present()
    versions = {name: found.version for name, found in present.items()}
    identity = [sorted(lines), constraints, sys.version, platform.machine(), platform.libc_ver(), versions]
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    folder = _cache(results_dir) / digest[:16]
    if not folder.exists():
        with file_lock(folder.with_suffix(".lock"), required=False):
            if not folder.exists():
                _install(lines, constraints, present, folder, uv)
    return folder


def _present() -> dict[str, importlib.metadata.Distribution]:
    """Returns what this Python can import already. Of two with one name, the first on its path counts."""
    found = reversed(list(importlib.metadata.distributions()))
    return {
        re.sub(r"[-_.]+", "_", one.metadata["Name"]).lower(): one for one in found if one.metadata["Name"]
    }


def _cache(results_dir: Path) -> Path:
    """Each user has a folder of their own, since what lies in it is run."""
    folder = results_dir / ".cache" / f"packages-{os.getuid()}"
    folder.mkdir(mode=0o755, parents=True, exist_ok=True)
    if folder.stat().st_uid != os.getuid() and os.getuid():
        raise InstallError(f"{folder} belongs to someone else. Remove it")
    return folder


def _install(
    lines: list[str],
    constraints: str,
    present: dict[str, importlib.metadata.Distribution],
    folder: Path,
    hint: str,
) -> None:
    print(f"installing the requirements into {folder}", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".draft-") as name:
        scratch, target = Path(name), Path(name, "packages")
        target.mkdir()
        stubs = [_stub(target, name, found) for name, found in present.items()]
        (scratch / "requirements.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
        (scratch / "constraints.txt").write_text(constraints, encoding="utf-8")
        command = [_uv(hint, scratch), "pip", "install", "--no-cache", "--no-progress", "--compile-bytecode"]
        command += [
            "--link-mode=copy",
            "--python",
            sys.executable,
            "--target",
            str(target),
            "-r",
            "requirements.txt",
        ]
        command += ["--constraints", "constraints.txt"] if constraints else []
        if subprocess.run(command, cwd=scratch, stdout=sys.stderr, check=False).returncode:
            raise InstallError(
                "uv has failed, as shown above. Check their names, and that the node reaches the index"
            )
        for stub in stubs:
            if (stub / _STUB).exists():
                shutil.rmtree(stub)
        try:
            target.rename(folder)
        except OSError:
            if not folder.exists():  # where there are no locks, another node may have been quicker
                raise


def _stub(target: Path, name: str, found: importlib.metadata.Distribution) -> Path:
    """Makes uv take a package for installed. It looks only into its target, and would bring a second torch."""
    stub = target / f"{name}-{found.version}.dist-info"
    stub.mkdir()
    (stub / "METADATA").write_text(found.read_text("METADATA") or found.read_text("PKG-INFO") or "", "utf-8")
    (stub / _STUB).touch()
    (stub / "RECORD").write_text("".join(f"{stub.name}/{file},,\n" for file in ("METADATA", "RECORD", _STUB)))
    return stub


def _uv(hint: str, scratch: Path) -> str:
    if found := shutil.which(hint) or shutil.which("uv"):
        return found
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-cache-dir",
        "--target",
        str(scratch / "uv"),
        "uv",
    ]
    if subprocess.run(pip, stdout=sys.stderr, check=False).returncode:
        raise InstallError("the job has no uv, and pip cannot fetch it. Put uv on its PATH")
    return str(scratch / "uv" / "bin" / "uv")


if __name__ == "__main__":
    try:
        print(provide(Path(os.environ[contract.STAGE_DIR])))
    except (InstallError, OSError) as error:
        sys.exit(f"error: the requirements could not be installed: {error}.")
