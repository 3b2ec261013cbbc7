"""Copies files to and from a login node, many small ones in a request, and a large one in pieces."""

import glob
import os
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from launcher.bootstrap.ssh.server import draft_of
from launcher.clusters.ssh.connection import Connection
from validations.errors import ClusterError

_REQUEST_BYTES = 8 << 20
_REQUEST_FILES = 2000
_SETTLED_NS = 3 * 10**9
"""Some disks count whole seconds, so a file that is younger than this may change again and keep its time."""
_GROWING = (".log", ".jsonl")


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


def _requests(spans: Iterable[tuple[str, int, int]]) -> Iterator[list[_Piece]]:
    """Cuts each file, from its offset to its size, into pieces, and groups those into requests."""
    pieces, total = list[_Piece](), 0
    for name, start, size in spans:
        for offset in range(start, max(size, start + 1), _REQUEST_BYTES):
            piece = _Piece(name, offset, min(_REQUEST_BYTES, size - offset))
            if pieces and (total + piece.length > _REQUEST_BYTES or len(pieces) == _REQUEST_FILES):
                yield pieces
                pieces, total = [], 0
            pieces.append(piece)
            total += piece.length
    if pieces:
        yield pieces


@dataclass(frozen=True)
class Listing:
    files: dict[str, Facts]
    unreadable: dict[str, str]
    """This has the reason for each name that is no file to copy."""
    now: int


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

    def listing(self, patterns: Iterable[str]) -> Listing:
        (found, now), _ = self.connection.call(
            "listing", patterns=self._patterns(patterns), hidden=True, most=None
        )
        named = {self._name(path): facts for path, facts in found.items()}
        return Listing(
            {name: Facts(*facts) for name, facts in named.items() if not isinstance(facts, str)},
            {name: reason for name, reason in named.items() if isinstance(reason, str)},
            now,
        )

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

    def read(
        self, names: Collection[str], offset: int = 0, most: int = _REQUEST_BYTES * 8
    ) -> dict[str, bytes]:
        """Returns the contents of those of these files that are there."""
        found = {}
        for piece, block, facts in self._read([_Piece(name, offset, most) for name in names]):
            if isinstance(facts, str):
                raise ClusterError(f"cannot read {self.path}/{piece.name} {self.connection.where}: {facts}.")
            if facts:
                found[piece.name] = block
        return found

    def _read(self, pieces: Collection[_Piece]) -> Iterator[tuple[_Piece, bytes, Facts | str | None]]:
        asked = [(f"{self.path}/{name}", offset, length) for name, offset, length in pieces]
        (answers, data), start = self.connection.call("read", pieces=asked) if pieces else ([], b""), 0
        for piece, answer in zip(pieces, answers, strict=True):
            if isinstance(answer, list):
                yield piece, data[start : (start := start + answer[0])], Facts(*answer[1:])
            else:
                yield piece, b"", answer

    def send(self, files: Mapping[str, Path | tuple[bytes, int]]) -> None:
        """Writes these files in order, each whole or not at all. Each is a local file, or bytes with a mode."""
        facts = {
            name: Facts.of(file) if isinstance(file, Path) else Facts(len(file[0]), time.time_ns(), file[1])
            for name, file in files.items()
        }
        for pieces in _requests((name, 0, known.size) for name, known in facts.items()):
            blocks = [_block(files[piece.name], piece) for piece in pieces]
            described = [
                (f"{self.path}/{name}", offset, length, *facts[name]) for name, offset, length in pieces
            ]
            self.connection.call("write", b"".join(blocks), pieces=described)

    def bring(self, listing: Listing, targets: Mapping[str, Path]) -> dict[str, str]:
        """Copies those of the listed files that differ here. Returns the reason for each that did not come.

        A file that was cut short goes on from its offset.
        """
        wanted = {
            name: listing.files[name] for name, to in targets.items() if _differs(to, listing.files[name])
        }
        drafts = {name: Path(draft_of(str(targets[name]), facts[:2])) for name, facts in wanted.items()}
        spans = (
            (
                name,
                drafts[name].stat().st_size if facts.size > _REQUEST_BYTES and drafts[name].exists() else 0,
                facts.size,
            )
            for name, facts in wanted.items()
        )
        missed: dict[str, str] = {}
        for pieces in _requests(spans):
            # A small file comes in one piece, as it is by now.
            whole = {piece.name for piece in pieces if piece.length == wanted[piece.name].size}
            asked = [
                piece._replace(length=2 * _REQUEST_BYTES) if piece.name in whole else piece
                for piece in pieces
            ]
            for (name, offset, _), block, found in self._read([p for p in asked if p.name not in missed]):
                listed = wanted[name]
                if isinstance(found, Facts) and name in whole and len(block) == found.size:
                    listed = found._replace(mode=listed.mode)
                if not isinstance(found, Facts) or not _continues(name, listed, found):
                    missed[name] = found if isinstance(found, str) else "it changed meanwhile"
                    drafts[name].unlink(missing_ok=True)
                    continue
                _append(drafts[name], offset, block, listed.mode)
                if offset + len(block) == listed.size:
                    mtime = listed.mtime - (_SETTLED_NS if listing.now - listed.mtime < _SETTLED_NS else 0)
                    os.utime(drafts[name], ns=(mtime, mtime))
                    drafts[name].replace(targets[name])
        return missed


def _block(file: Path | tuple[bytes, int], piece: _Piece) -> bytes:
    if not isinstance(file, Path):
        return file[0][piece.offset : piece.offset + piece.length]
    with file.open("rb") as stream:
        stream.seek(piece.offset)
        if len(block := stream.read(piece.length)) < piece.length:
            raise OSError(f"{file} has changed while it was being sent")
    return block


def _differs(target: Path, facts: Facts) -> bool:
    return not target.is_file() or Facts.of(target)[:2] != facts[:2]


def _continues(name: str, listed: Facts, found: Facts) -> bool:
    return found[:2] == listed[:2] or (name.endswith(_GROWING) and found.size > listed.size)


def _append(draft: Path, offset: int, block: bytes, mode: int) -> None:
    draft.parent.mkdir(parents=True, exist_ok=True)
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT, mode | 0o600), "wb") as file:
        file.seek(offset)
        file.write(block)
