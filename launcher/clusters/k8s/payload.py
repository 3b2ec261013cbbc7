"""Packs a run's own ConfigMap: the stages' files, the code and small inputs. The runtime travels in another."""

import io
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from launcher.agent.adoption import HUB_COMMITS
from launcher.agent.spec import SPEC_FILE
from launcher.bootstrap.k8s.start import ARCHIVE
from launcher.clusters.k8s.storage import MOST_BYTES, Storage
from launcher.clusters.lent import lent_files
from launcher.plan import LocalCode
from launcher.runs.run import RECORD_FILE
from validations.errors import Fault, UsageError

_LIST, _INPUTS = "k8s/files.txt", "k8s/inputs"
_FOR_OUR_FILES = 2**14
_WAYS_OUT = (
    "Keep the script in a folder of its own, or narrow code_dir; fetch the code with git.*; "
    "or put code or data on a volume or in the image, and give its absolute path there"
)


def rendered(storage: Storage, others: Iterable[str]) -> dict[str, str]:
    """Returns the list of what to pack, and copies of the small inputs."""
    members = [RECORD_FILE, "config.yaml", "launcher_cmd.log", *others]
    for job in storage.plan.jobs:
        own = ["run.sh", "config.yaml", SPEC_FILE, *job.files]
        if isinstance(job.code, LocalCode):
            own.append("code")
        members += [f"{job.name}/{name}" for name in dict.fromkeys(own)]
    inputs = {
        f"{_INPUTS}/{key}": file.read_bytes().decode(errors="surrogateescape")
        for file, key in storage.shipped_keys.items()
    }
    return {_LIST: "".join(f"{member}\n" for member in members), **inputs}


def packed(folder: Path) -> dict[str, bytes]:
    """Returns the ConfigMap's contents by key, from a written run."""
    buffer = io.BytesIO()
    lent, listed = lent_files(folder), (folder / _LIST).read_text(encoding="utf-8").splitlines()
    own = (member for member in listed if member.partition("/")[0] not in lent)
    commits = [HUB_COMMITS] if (folder / HUB_COMMITS).is_dir() else []
    with tarfile.open(fileobj=buffer, mode="w:gz", dereference=True) as archive:
        for member in chain(own, commits, *lent.values()):
            archive.add(folder / member, member)
    data = {
        ARCHIVE: buffer.getvalue(),
        **{file.name: file.read_bytes() for file in (folder / _INPUTS).glob("*")},
    }
    if (size := sum(map(len, data.values()))) > MOST_BYTES:
        raise UsageError(
            f"the run's code and inputs pack to {size >> 10} KiB, and a ConfigMap holds 1024. {_WAYS_OUT}."
        )
    return data


def too_large(storage: Storage) -> Iterator[Fault]:
    from launcher.runs.snapshot import Snapshot  # submit.sh imports this module, and has no need of that one

    room = MOST_BYTES - _FOR_OUR_FILES - sum(file.stat().st_size for file in storage.shipped_keys)
    snapshots = [Snapshot.of(job.code) for job in storage.plan.to_run if isinstance(job.code, LocalCode)]
    files = [snapshot.folder / file for snapshot in snapshots for file in snapshot.files]
    if sum(file.stat().st_size for file in files) > room and not _packs_into(files, room):
        sizes = {file: file.stat().st_size for file in (*files, *storage.shipped_keys)}
        largest = ", ".join(
            f"{file} ({sizes[file] >> 10} KiB)" for file in sorted(sizes, key=lambda f: -sizes[f])[:3]
        )
        problem = f"the code and the local inputs do not fit a ConfigMap's 1 MiB. The largest: {largest}"
        yield Fault("cluster", problem, _WAYS_OUT, "k8s")


def _packs_into(files: Iterable[Path], room: int) -> bool:
    packer = zlib.compressobj()
    for file in files:
        room -= len(packer.compress(bytes(file) + file.read_bytes()))
        if room < 0:
            return False
    return len(packer.flush()) <= room
