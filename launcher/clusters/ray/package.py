"""Packs run folders as the working directory of a Ray job."""

from __future__ import annotations

import io
import tarfile
import zipfile
from collections.abc import Mapping
from pathlib import Path

from launcher.agent import records
from launcher.clusters.lent import lent_files
from validations.errors import UsageError

_RESULTS = ("output", "checkpoints", "metrics.jsonl", records.SAMPLES_FILE, records.RECORD_FILE)
_LARGEST_UPLOAD = 100 * 2**20


def run_archive(folder: Path) -> bytes:
    """Returns a tar, in which files keep their modes and empty folders, however Ray unpacks the zip."""
    lent = lent_files(folder)

    def if_it_travels(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        parts = Path(member.name).parts
        if len(parts) > 1 and parts[0] in lent:
            return member if "/".join(parts) in lent[parts[0]] else None
        # A resumed run has results here, and the cluster's own are no older.
        is_result = (len(parts) > 1 and parts[1] in _RESULTS) or (len(parts) > 2 and parts[1] == "logs")
        return None if is_result else member

    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.add(folder, ".", filter=if_it_travels)
    return buffer.getvalue()


def package(folder: Path, files: Mapping[str, bytes], other_way_out: str = "") -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as outer:
        for name, content in files.items():
            outer.writestr(name, content)
    if buffer.tell() > _LARGEST_UPLOAD:
        raise UsageError(
            f"{folder.name} packs to {buffer.tell() >> 20} MiB, and Ray takes {_LARGEST_UPLOAD >> 20}. "
            f"Move data out of the script's folder, or use git.*.{other_way_out}"
        )
    return buffer.getvalue()
