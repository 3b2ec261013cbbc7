"""Downloads files from the hub and from URLs, and unpacks archives."""

import hashlib
import json
import os
import shutil
import threading
import zipfile
import zlib
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from launcher.agent.files import write_json
from launcher.workloads.data.hub import HubFile, RemotePath
from launcher.workloads.data.tasks import raise_if_stop_requested, with_heartbeat
from launcher.workloads.data.transfer import ChangedError, RemoteFile
from launcher.workloads.heartbeats import while_growing
from launcher.workloads.stage_run import StageRun, WorkloadError

_BLOCK = 1 << 20
_POLL_SECONDS = 1.0


def fetch(run: StageRun[Any], remote: RemotePath, target: Path) -> None:
    """Downloads a file, which gets the name `target` only once it is complete."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(remote, HubFile):
        _fetch_from_hub(run, remote, target)
    else:
        _fetch_url(run, remote, target)


def _fetch_from_hub(run: StageRun[Any], remote: HubFile, target: Path) -> None:
    scratch = target.with_name(f".{target.name}.download")
    # The client cannot resume what a killed attempt left.
    shutil.rmtree(scratch, ignore_errors=True)
    path = _download_with_heartbeat(run, remote, scratch)
    with path.open("r+b") as file:
        # The client checks only the size.
        if remote.sha256 and _sha256(run, file) != remote.sha256:
            shutil.rmtree(scratch)
            raise WorkloadError(
                f"{remote.path} arrived damaged: its checksum is not the hub's. Resume the run."
            )
        os.fsync(file.fileno())
    run.require_newest_attempt()
    path.replace(target)
    shutil.rmtree(scratch)


def _download_with_heartbeat(run: StageRun[Any], remote: HubFile, folder: Path) -> Path:
    """The client blocks until the file is whole, so it runs in a thread that a stop request need not wait for."""
    outcome = Future[Path]()

    def download() -> None:
        try:
            outcome.set_result(remote.download(folder))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=download, daemon=True).start()
    with while_growing(run, folder):
        while not wait([outcome], _POLL_SECONDS).done:
            raise_if_stop_requested(run)
    return outcome.result()


def _fetch_url(run: StageRun[Any], remote: RemotePath, target: Path) -> None:
    """Resumes at the byte where an earlier attempt stopped, unless the file has changed."""
    part, note = (target.with_name(f".{target.name}.{suffix}") for suffix in ("part", "version"))
    version = json.loads(note.read_bytes())["version"] if note.exists() and part.exists() else None
    try:
        _transfer(run, RemoteFile(remote.url, part.stat().st_size if version else 0, version), part, note)
    except ChangedError:
        print(f"{remote.path} has changed on the server; starting it again", flush=True)
        part.unlink(missing_ok=True)
        _transfer(run, RemoteFile(remote.url), part, note)
    run.require_newest_attempt()
    part.replace(target)
    note.unlink(missing_ok=True)


def _transfer(run: StageRun[Any], source: RemoteFile, part: Path, note: Path) -> None:
    if source.position:
        print(f"going on with {part.stem[1:]} from byte {source.position}", flush=True)
    noted = source.version
    with source, part.open("r+b" if source.position else "wb") as file:
        file.seek(source.position)
        for block in with_heartbeat(run, iter(partial(source.read, _BLOCK), b"")):
            if source.version != noted:
                noted = source.version
                write_json(note, {"version": noted})
            file.write(block)
        file.flush()
        os.fsync(file.fileno())


def _sha256(run: StageRun[Any], file: BinaryIO) -> str:
    checksum = hashlib.sha256()
    for block in with_heartbeat(run, iter(partial(file.read, _BLOCK), b"")):
        checksum.update(block)
    return checksum.hexdigest()


def unpack(run: StageRun[Any], archive: Path, folder: Path) -> dict[Path, Path]:
    """Unpacks into `folder`. Returns the files by their paths in the archive, less a top folder that all share."""
    from backports import tarfile  # Python's own has no filters before 3.11.4, as on Debian 12.

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        if zipfile.is_zipfile(archive) and not tarfile.is_tarfile(archive):
            with zipfile.ZipFile(archive) as zipped:
                zipped.extractall(folder, with_heartbeat(run, zipped.infolist()))
        else:
            with tarfile.open(archive) as tar:
                # The filter refuses paths and links that lead out of the folder.
                tar.extractall(folder, with_heartbeat(run, tar), filter="data")
    except (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error) as error:
        reason = str(error).splitlines()[0].rstrip(":")
        raise WorkloadError(f"{archive.name} cannot be unpacked ({reason}). Check its address.") from None
    shutil.rmtree(folder / "__MACOSX", ignore_errors=True)
    top = list(folder.iterdir())
    root = top[0] if len(top) == 1 and top[0].is_dir() else folder
    return {path.relative_to(root): path for path in sorted(root.rglob("*")) if path.is_file()}
