"""Lists, reads and writes the files of a folder on a login node, many in one request."""

import glob
import os
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from launcher.agent.files import write_atomically
from launcher.clusters.ssh.connection import Connection
from validations.errors import ClusterError

_REQUEST_BYTES = 8 << 20
_REQUEST_FILES = 2000
_SETTLED_NS = 3 * 10**9
"""Some disks count whole seconds, so a file that is younger than this may change again and keep its time."""


class Facts(NamedTuple):
    size: int
    mtime: int
    mode: int = 0o666

    @classmethod
    def of(cls, file: Path) -> "Facts":
        found = file.stat()
        return cls(found.st_size, found.st_mtime_ns, found.st_mode & 0o777)


class _Piece(NamedTuple):
    name: str
    offset: int
    length: int


def _requests(sizes: Mapping[str, int]) -> Iterator[list[_Piece]]:
    """Cuts the files into pieces, and groups those into requests."""
    pieces, total = list[_Piece](), 0
    for name, size in sizes.items():
        for offset in range(0, size or 1, _REQUEST_BYTES):
            piece = _Piece(name, offset, min(_REQUEST_BYTES, size - offset))
            if pieces and (total + piece.length > _REQUEST_BYTES or len(pieces) == _REQUEST_FILES):
                yield pieces
                pieces, total = [], 0
            pieces.append(piece)
            total += piece.length
    if pieces:
        yield pieces


@dataclass(frozen=True)
class Folder:
    """This is a folder on the login node. Names are relative to it."""

    connection: Connection
    written: str

    @property
    def path(self) -> str:
        return self.connection.path(self.written).rstrip("/")

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.connection, f"{self.written}/{name}")

    def _patterns(self, patterns: Iterable[str]) -> list[str]:
        return [f"{glob.escape(self.path)}/{pattern}" for pattern in patterns]

    def _name(self, path: str) -> str:
        name = path.removeprefix(f"{self.path}/")
        if name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise ClusterError(f"{self.connection.host} has listed {path}, which is not in {self.path}.")
        return name

    def listing(self, names: Iterable[str]) -> tuple[dict[str, Facts], int]:
        """Returns those of these files that are there, with the files in such folders, and the time there."""
        (found, now), _ = self.connection.call(
            "listing", patterns=self._patterns(map(glob.escape, names)), most=None
        )
        return {self._name(path): Facts(*facts) for path, facts in found.items() if facts}, now

    def sizes(self, patterns: Iterable[str]) -> dict[str, int]:
        found, _ = self.connection.call("sizes", patterns=self._patterns(patterns))
        return {self._name(path): size for path, size in found.items()}

    def make(self, folders: Mapping[str, bool]) -> None:
        """Makes these folders. Each maps to whether it is private."""
        self.connection.call(
            "make", folders=[(f"{self.path}/{name}", flag) for name, flag in folders.items()]
        )

    def remove(self, names: Iterable[str]) -> None:
        self.connection.call("remove", paths=[f"{self.path}/{name}" for name in names])

    def read(self, names: Collection[str], offset: int = 0, most: int = -1) -> dict[str, bytes]:
        """Returns the contents of those of these files that are there."""
        paths, found, start = [f"{self.path}/{name}" for name in names], {}, 0
        lengths, data = (
            self.connection.call("read", paths=paths, offset=offset, most=most) if names else ([], b"")
        )
        for name, length in zip(names, lengths, strict=True):
            if length is not None:
                found[name] = data[start : (start := start + length)]
        return found

    def send(self, files: Mapping[str, Path | tuple[bytes, int]]) -> None:
        """Writes these files in order, each whole or not at all. Each is a local file, or bytes with a mode."""
        facts = {
            name: Facts.of(file) if isinstance(file, Path) else Facts(len(file[0]), time.time_ns(), file[1])
            for name, file in files.items()
        }
        for pieces in _requests({name: known.size for name, known in facts.items()}):
            blocks = [_block(files[piece.name], piece) for piece in pieces]
            described = [
                (f"{self.path}/{name}", offset, length, *facts[name]) for name, offset, length in pieces
            ]
            self.connection.call("write", b"".join(blocks), pieces=described)

    def copy_small(self, files: Mapping[str, tuple[Facts, Path]], now: int) -> None:
        """Copies each listed file to its place here, unless that has its size and time already."""
        sizes = {
            name: facts.size
            for name, (facts, to) in files.items()
            if not to.exists() or Facts.of(to)[:2] != facts[:2]
        }
        for pieces in _requests(sizes):
            for name, data in self.read([piece.name for piece in pieces if not piece.offset]).items():
                facts, target = files[name]
                write_atomically(target, data, parents=True)
                if now - facts.mtime > _SETTLED_NS:
                    os.utime(target, ns=(facts.mtime, facts.mtime))


def _block(file: Path | tuple[bytes, int], piece: _Piece) -> bytes:
    if not isinstance(file, Path):
        return file[0][piece.offset : piece.offset + piece.length]
    with file.open("rb") as stream:
        stream.seek(piece.offset)
        if len(block := stream.read(piece.length)) < piece.length:
            raise OSError(f"{file} has changed while it was being sent")
    return block
