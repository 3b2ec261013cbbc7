"""Holds the folders of all runs of a sweep in one zip. A file that several have, such as the code, is in it once."""

from __future__ import annotations

import hashlib
import io
import json
import tarfile
import zipfile
from collections.abc import Iterable
from pathlib import Path

_FACTS = ("mode", "mtime", "linkname")


def pack(run_archives: Iterable[tuple[str, bytes]]) -> bytes:
    """Takes each run's tar with its job's id."""
    buffer, stored = io.BytesIO(), set[str]()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as sweep:
        for job_id, run_archive in run_archives:
            entries = []
            with tarfile.open(fileobj=io.BytesIO(run_archive)) as run:
                for member in run:
                    file = run.extractfile(member) if member.isfile() else None
                    content = file.read() if file else b""
                    if (digest := hashlib.sha256(content).hexdigest()) not in stored:
                        stored.add(digest)
                        sweep.writestr(digest, content)
                    facts = {name: getattr(member, name) for name in _FACTS}
                    entries.append([member.name, member.type.decode(), digest, facts])
            sweep.writestr(job_id, json.dumps(entries))
    return buffer.getvalue()


def run_archive(file: Path, job_id: str) -> bytes:
    """Returns the tar of one run."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(file) as sweep, tarfile.open(fileobj=buffer, mode="w") as run:
        for name, kind, digest, facts in json.loads(sweep.read(job_id)):
            member, content = tarfile.TarInfo(name), sweep.read(digest)
            member.type, member.size = kind.encode(), len(content)
            for fact, value in facts.items():
                setattr(member, fact, value)
            run.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
