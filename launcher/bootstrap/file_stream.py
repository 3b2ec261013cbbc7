"""Copies files from another machine in one stream, which goes on from its offset after a cut.

Both ends are here, and need only the standard library of Python 3.9. The far end runs this very text with the
arguments `list FOLDER TOP...` or `send FOLDER`. How it gets there is the caller's business.

`list` prints a JSON object a line: an Entry, or {"name", "problem"}. `send` reads one line, a JSON list of
[Entry, offset]. For each it writes [Entry as it is now, offset], then blocks, each after a line with its size,
and last the line `0`. In place of any of these lines, a JSON text says why the file cannot be sent.
Names are bytes, which travel as UTF-8 with surrogate escapes.
"""

from __future__ import annotations

import errno
import hashlib
import io
import json
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

DRAFTS = ".fetching"
"""This folder at the near end holds the files that have not arrived whole."""
_BLOCK_BYTES = 2**20
_IDLE_TRIES = 3

Remote = Callable[[Sequence[str], bytes], Iterable[bytes]]
"""This runs the far end with these arguments and this input, and yields its output. It raises CutError on a cut."""


class CutError(Exception):
    """The stream ended early."""


class Entry(NamedTuple):
    name: str
    size: int
    changed: float


def _text(name: str) -> str:
    return os.fsencode(name).decode(errors="surrogateescape")


def _path(folder: Path, name: str) -> Path:
    return folder / os.fsdecode(name.encode(errors="surrogateescape"))


# The far end.


def _listing(folder: Path, tops: Sequence[str]) -> Iterator[dict[str, object]]:
    """A link to a folder is followed only within `folder` and its entries, since it might lead to a whole disk."""
    own = [Path(os.path.realpath(path)) for path in (folder, *folder.glob("*"))]

    def visit(path: Path, above: tuple[Path, ...]) -> Iterator[dict[str, object]]:
        name, real = _text(str(path.relative_to(folder))), Path(os.path.realpath(path))
        link = f"a link to {_text(os.readlink(path))}, " if path.is_symlink() else ""
        try:
            facts = path.stat()
            if stat.S_ISREG(facts.st_mode):
                yield Entry(name, facts.st_size, facts.st_mtime)._asdict()
            elif not stat.S_ISDIR(facts.st_mode):
                yield {"name": name, "problem": f"{link}neither a file nor a folder"}
            elif any(outer.is_relative_to(real) for outer in above):
                yield {"name": name, "problem": f"{link}which holds the link itself"}
            elif link and not any(map(real.is_relative_to, own)):
                yield {"name": name, "problem": f"{link}a folder elsewhere"}
            else:
                for child in sorted(path.iterdir()):
                    yield from visit(child, (*above, real))
        except OSError as error:
            if link or error.errno != errno.ENOENT:
                yield {"name": name, "problem": f"{link}{error.strerror}"}

    for top in tops:
        yield from visit(folder / top, (own[0],))


def _send(folder: Path, known: Entry, offset: int, out: IO[bytes]) -> None:
    try:
        with _path(folder, known.name).open("rb") as file:
            facts = os.fstat(file.fileno())
            entry = Entry(known.name, facts.st_size, facts.st_mtime)
            left = entry.size - file.seek(offset if entry == known else 0)
            out.write(_line([entry, file.tell()]))
            while block := file.read(min(left, _BLOCK_BYTES)):
                out.write(_line(len(block)) + block)
                left -= len(block)
        out.write(_line("it shrank on the way; fetch again" if left else 0))
    except OSError as error:
        out.write(_line(str(error.strerror)))


def _line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


def serve(verb: str, folder: str, *tops: str) -> None:
    out = sys.stdout.buffer
    if verb == "list":
        out.writelines(map(_line, _listing(Path(folder), tops)))
    else:
        for known, offset in json.loads(sys.stdin.buffer.readline()):
            _send(Path(folder), Entry(*known), offset, out)
    out.flush()


# The near end.


class Download:
    """Copies the files under `tops` of the far end's `source` into `target`. Only one may run for a target."""

    def __init__(self, remote: Remote, source: str, tops: Sequence[str], target: Path) -> None:
        self._remote, self._source, self._tops, self._target = remote, source, tops, target
        self._left_out: dict[str, str] = {}
        self._reached: dict[str, int] = {}

    def run(self) -> dict[str, str]:
        """Returns the names that were left out, each with why. Raises CutError if several tries bring little."""
        idle = 0
        while True:
            before = sum(self._reached.values())
            try:
                self._transfer()
            except CutError:
                # A log that grows brings a few new bytes in every try.
                idle = 0 if sum(self._reached.values()) - before >= _BLOCK_BYTES else idle + 1
                if idle == _IDLE_TRIES:
                    raise
            else:
                shutil.rmtree(self._target / DRAFTS, ignore_errors=True)
                return self._left_out

    def _transfer(self) -> None:
        self._left_out = {}
        missing = {entry: self._draft(entry) for entry in self._entries() if self._is_missing(entry)}
        for stale in set(self._target.glob(f"{DRAFTS}/*")) - set(missing.values()):
            stale.unlink()
        if missing:
            (self._target / DRAFTS).mkdir(parents=True, exist_ok=True)
            wanted = [
                (entry, draft.stat().st_size if draft.exists() else 0) for entry, draft in missing.items()
            ]
            stream = io.BufferedReader(_Chunks(self._remote(["send", self._source], _line(wanted))))
            for entry in missing:
                self._receive(stream, entry)
            stream.read()

    def _entries(self) -> Iterator[Entry]:
        for line in b"".join(self._remote(["list", self._source, *self._tops], b"")).splitlines():
            found = _parsed(line)
            if os.path.isabs(found["name"]) or ".." in found["name"].split("/"):
                self._left_out[found["name"]] = "it lies outside the folder"
            elif "problem" in found:
                self._left_out[found["name"]] = found["problem"]
            else:
                yield Entry(**found)

    def _is_missing(self, entry: Entry) -> bool:
        with suppress(OSError):
            facts = _path(self._target, entry.name).stat()
            return facts.st_size != entry.size or abs(facts.st_mtime - entry.changed) > 1e-3
        return True

    def _draft(self, entry: Entry) -> Path:
        """A file that has changed since gets another draft, so that no copy joins two versions."""
        return self._target / DRAFTS / hashlib.sha256(_line(entry)).hexdigest()[:32]

    def _receive(self, stream: IO[bytes], listed: Entry) -> None:
        if isinstance(answer := _parsed(stream.readline()), str):
            self._left_out[listed.name] = answer
            return
        entry, offset = Entry(listed.name, *answer[0][1:]), answer[1]
        draft = self._draft(entry)
        with draft.open("ab" if offset else "wb") as file:
            while isinstance(size := _parsed(stream.readline()), int) and size:
                if file.write(stream.read(size)) < size:
                    raise CutError("the stream ended within a file")
                self._reached[entry.name] = max(file.tell(), self._reached.get(entry.name, 0))
            file.flush()
            os.fsync(file.fileno())
        if problem := size or self._place(draft, entry):
            self._left_out[entry.name] = problem

    def _place(self, draft: Path, entry: Entry) -> str | None:
        """Returns why the file cannot have its name here, as one that is not UTF-8 cannot on macOS."""
        path = _path(self._target, entry.name)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            os.utime(draft, (entry.changed, entry.changed))
            draft.replace(path)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            return f"it cannot be written here: {error.strerror}"
        return None


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        raise CutError("the stream ended early") from None


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks, self._rest = filter(None, chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


if __name__ == "__main__":
    serve(*sys.argv[1:])
