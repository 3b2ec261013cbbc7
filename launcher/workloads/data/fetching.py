"""Brings a remote file or archive to disk, going on from where an earlier attempt stopped."""

import hashlib
import json
import os
import shutil
import tarfile
import zipfile
import zlib
from functools import partial
from pathlib import Path
from typing import Any

from launcher.agent.files import write_json
from launcher.workloads.data.hub import RemotePath
from launcher.workloads.data.sharing import beating
from launcher.workloads.data.transfer import ChangedError, RemoteFile
from launcher.workloads.stage_run import StageRun, WorkloadError

_BLOCK = 1 << 20


def fetch(run: StageRun[Any], remote: RemotePath, target: Path) -> None:
    part, note = (target.with_name(f".{target.name}.{suffix}") for suffix in ("part", "version"))
    target.parent.mkdir(parents=True, exist_ok=True)
    version = json.loads(note.read_bytes())["version"] if note.exists() and part.exists() else None
    try:
        _transfer(run, RemoteFile(remote.url, part.stat().st_size if version else 0, version), part, note)
    except ChangedError:
        print(f"{remote.path} has changed on the server; starting it again", flush=True)
        part.unlink(missing_ok=True)
        _transfer(run, RemoteFile(remote.url), part, note)
    if remote.sha256 and _sha256(run, part) != remote.sha256:
        part.unlink()
        raise WorkloadError(f"{remote.path} arrived damaged: its checksum is not the hub's. Resume the run.")
    run.require_newest_attempt()
    part.replace(target)
    note.unlink(missing_ok=True)


def _transfer(run: StageRun[Any], source: RemoteFile, part: Path, note: Path) -> None:
    if source.position:
        print(f"going on with {part.stem[1:]} from byte {source.position}", flush=True)
    noted = source.version
    with source, part.open("r+b" if source.position else "wb") as file:
        file.seek(source.position)
        for block in beating(run, iter(partial(source.read, _BLOCK), b"")):
            if source.version != noted:
                noted = source.version
                write_json(note, {"version": noted})
            file.write(block)
        file.flush()
        os.fsync(file.fileno())


def _sha256(run: StageRun[Any], path: Path) -> str:
    checksum = hashlib.sha256()
    with path.open("rb") as file:
        for block in beating(run, iter(partial(file.read, _BLOCK), b"")):
            checksum.update(block)
    return checksum.hexdigest()


def unpack(run: StageRun[Any], archive: Path, folder: Path) -> dict[Path, Path]:
    """The files, now under `folder`, by their paths in the archive less a top folder that all share."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        if zipfile.is_zipfile(archive) and not tarfile.is_tarfile(archive):
            with zipfile.ZipFile(archive) as zipped:
                zipped.extractall(folder, beating(run, zipped.infolist()))
        else:
            with tarfile.open(archive) as tar:
                # The filter refuses paths and links that lead out of the folder.
                tar.extractall(folder, beating(run, tar), filter="data")
    except (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error) as error:
        reason = str(error).splitlines()[0].rstrip(":")
        raise WorkloadError(f"{archive.name} cannot be unpacked ({reason}). Check its address.") from None
    shutil.rmtree(folder / "__MACOSX", ignore_errors=True)
    top = list(folder.iterdir())
    root = top[0] if len(top) == 1 and top[0].is_dir() else folder
    return {path.relative_to(root): path for path in sorted(root.rglob("*")) if path.is_file()}
