"""Reads and writes a folder in S3, and keeps a local folder in step with one."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from launcher.agent.checkpoints import describe, is_marker
from launcher.bootstrap.sagemaker.aws import AwsError, client, paged, trying_to

_FILES_AT_ONCE = 8
_WORTH_SKIPPING = 1 << 20
"""S3's times are whole seconds, so a small file that looks unchanged is copied all the same."""


@dataclass(frozen=True)
class S3Folder:
    uri: str
    region: str
    kms_key: str | None = None

    def __truediv__(self, name: str) -> S3Folder:
        return replace(self, uri=f"{self.uri.rstrip('/')}/{name}")

    @property
    def bucket(self) -> str:
        return self.uri.split("/")[2]

    @property
    def _s3(self) -> Any:
        return client("s3", self.region)

    @property
    def _encryption(self) -> dict[str, str]:
        return {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": self.kms_key} if self.kms_key else {}

    def _key(self, name: str) -> str:
        return (self / name).uri.split("/", 3)[3]

    def listing(self) -> dict[str, Any]:
        """Returns S3's description of each file, by its path in the folder. Paths that lead out of it are dropped."""
        prefix = self._key("")
        with trying_to(f"list {self.uri}"):
            found = list(paged(self._s3, "list_objects_v2", "Contents", Bucket=self.bucket, Prefix=prefix))
        named = {entry["Key"][len(prefix) :]: entry for entry in found if not is_marker(entry["Key"])}
        return {name: entry for name, entry in named.items() if not {"", ".."} & set(name.split("/"))}

    def read(self, name: str) -> bytes | None:
        with trying_to(f"read {(self / name).uri}", absent_ok=True):
            return bytes(self._s3.get_object(Bucket=self.bucket, Key=self._key(name))["Body"].read())
        return None

    def write(self, name: str, data: bytes) -> None:
        with trying_to(f"write {(self / name).uri}"):
            self._s3.put_object(Bucket=self.bucket, Key=self._key(name), Body=data, **self._encryption)

    def create(self, name: str) -> bool:
        """Makes an empty file, and returns False if it was there already."""
        target = {"Bucket": self.bucket, "Key": self._key(name), **self._encryption}
        if "IfNoneMatch" in self._s3.meta.service_model.shape_for("PutObjectRequest").members:
            target["IfNoneMatch"] = "*"
        elif self.read(name) is not None:  # an older boto3, with which two jobs can both be the first
            return False
        try:
            with trying_to(f"write {(self / name).uri}"):
                self._s3.put_object(**target)
        except AwsError as error:
            if error.code in ("PreconditionFailed", "ConditionalRequestConflict"):
                return False
            raise
        return True

    def delete(self, name: str) -> None:
        with trying_to(f"delete {(self / name).uri}"):
            self._s3.delete_object(Bucket=self.bucket, Key=self._key(name))

    def upload(self, files: Mapping[str, Path]) -> None:
        """Uploads the files, except large ones that SageMaker has copied there since they were written."""
        sizes = {name: path.stat() for name, path in files.items()}
        there = self.listing() if any(stat.st_size > _WORTH_SKIPPING for stat in sizes.values()) else {}

        def one(name: str) -> None:
            stat, entry = sizes[name], there.get(name)
            same_size = entry and entry["Size"] == stat.st_size > _WORTH_SKIPPING
            if not (same_size and there[name]["LastModified"].timestamp() > stat.st_mtime):
                with trying_to(f"upload {files[name]} to {self.uri}"):
                    s3.upload_file(str(files[name]), self.bucket, self._key(name), self._encryption)

        s3 = self._s3
        _each(one, files)

    def make_equal(self, files: Mapping[str, Path]) -> None:
        """Leaves exactly these files here. A large one is not sent again if its checksum is the one on record."""
        there, s3 = self.listing(), self._s3

        def one(name: str) -> None:
            path, key, checksum = files[name], self._key(name), {}
            with trying_to(f"upload {path} to {self.uri}"):
                if path.stat().st_size > _WORTH_SKIPPING:
                    checksum = {"sha256": describe(path).sha256}
                    if name in there and s3.head_object(Bucket=self.bucket, Key=key)["Metadata"] == checksum:
                        return
                s3.upload_file(str(path), self.bucket, key, {**self._encryption, "Metadata": checksum})

        _each(self.delete, there.keys() - files.keys())
        _each(one, files)

    def download(self, entries: Mapping[str, Any], folder: Path) -> None:
        """Downloads these entries of `listing`. Each file appears whole; one that is gone by now is left out."""

        def one(name: str) -> None:
            path, size, time = folder / name, entries[name]["Size"], entries[name]["LastModified"].timestamp()
            stat = path.stat() if path.exists() else None
            if not (stat and stat.st_size == size > _WORTH_SKIPPING and stat.st_mtime == time):
                path.parent.mkdir(parents=True, exist_ok=True)
                with trying_to(f"download {(self / name).uri}", absent_ok=True):
                    s3.download_file(self.bucket, self._key(name), str(path))
                    os.utime(path, (time, time))

        s3 = self._s3
        _each(one, entries)


class Mirror:
    """Several hosts may mirror one S3 folder: each sends only what it has changed itself."""

    def __init__(self, local: Path, remote: S3Folder, leave_out: Collection[str] = ()) -> None:
        self._local, self._remote, self._leave_out = local, remote, leave_out
        self._stamps = self._scan()
        self._versions: dict[str, str] = {}
        self._just_sent: set[str] = set()

    def assume_in_step(self) -> None:
        self._versions = {name: entry["ETag"] for name, entry in self._remote.listing().items()}

    def pull(self) -> None:
        """Downloads what other hosts have changed. Call it only while nothing here is unsent."""
        entries = {n: e for n, e in self._remote.listing().items() if n.split("/")[0] not in self._leave_out}
        new = {n: e for n, e in entries.items() if e["ETag"] != self._versions.get(n)}
        self._remote.download({n: e for n, e in new.items() if n not in self._just_sent}, self._local)
        self._versions = {name: entry["ETag"] for name, entry in entries.items()}
        self._stamps, self._just_sent = self._scan(), set()

    def push(self) -> None:
        now = self._scan()
        changed = {name for name, stamp in now.items() if stamp != self._stamps.get(name)}
        self._remote.upload({name: self._local / name for name in changed})
        for name in self._stamps.keys() - now.keys():
            self._remote.delete(name)
        self._stamps = now
        self._just_sent |= changed

    def _scan(self) -> dict[str, tuple[int, int]]:
        tops = [path for path in self._local.iterdir() if path.name not in self._leave_out]
        stats = {str(file.relative_to(self._local)): file.stat() for top in tops for file in files_under(top)}
        return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}


def files_under(top: Path) -> Iterable[Path]:
    """Yields the files under a path. It follows links, but not one to a folder that it is in."""
    if top.is_file() and not is_marker(top.name):
        yield top
    for folder, folders, names in os.walk(top, followlinks=True):
        above = {path.resolve() for path in (Path(folder), *Path(folder).parents)}
        folders[:] = [name for name in folders if Path(folder, name).resolve() not in above]
        own = (name for name in names if not is_marker(name))
        yield from (Path(folder, name) for name in own if os.path.isfile(os.path.join(folder, name)))


def _each(work: Callable[[str], None], names: Iterable[str]) -> None:
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        list(pool.map(work, names))
