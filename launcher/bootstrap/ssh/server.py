"""Answers the launcher on a login node. This file is sent over the connection, and needs only Python 3.9.

A message is a line of JSON, then as many bytes as its `bytes` says. Every request is safe to repeat.
"""

from __future__ import annotations

import glob
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import IO, Any

_BLOCK_BYTES = 1 << 20


def send(stream: IO[bytes], message: Mapping[str, Any], data: bytes = b"") -> None:
    stream.write(json.dumps({**message, "bytes": len(data)}).encode() + b"\n" + data)
    stream.flush()


def receive(stream: IO[bytes]) -> tuple[dict[str, Any], bytes]:
    """Returns the next message, or raises EOFError if the connection ends before it is whole."""
    if (line := stream.readline()).endswith(b"\n"):
        message = json.loads(line)
        if len(data := stream.read(count := message.pop("bytes"))) == count:
            return message, data
    raise EOFError


def _draft_of(path: str, version: object) -> str:
    """Names the hidden file that grows until `path` is whole."""
    digest = hashlib.sha256(ascii([os.path.basename(path), version]).encode()).hexdigest()[:16]
    return os.path.join(os.path.dirname(path), f".{digest}.partial")


def run(command: Sequence[str], env: Mapping[str, str], say: Callable[[str], object] | None) -> list[Any]:
    """Returns a command's exit status, output and errors. `say` gets the errors too, line by line."""
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(
                command,
                env={**os.environ, **env},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.PIPE,
            )
        except OSError as error:
            return [127, "", f"{command[0]}: {error.strerror}"]
        errors = []
        with process:
            for line in process.stderr or ():
                errors.append(line.decode(errors="replace"))
                if say:
                    say(errors[-1])
        output.seek(0)
        return [process.returncode, output.read().decode(errors="replace"), "".join(errors)]


def _matches(pattern: str) -> Iterator[str]:
    return iter([pattern]) if os.path.lexists(pattern) else glob.iglob(pattern, recursive=True)


def _files(pattern: str) -> Iterator[str]:
    """Yields the files that match, and those in the folders that do, less hidden ones."""

    def fail(error: OSError) -> None:
        raise error

    for top in _matches(pattern):
        if not os.path.isdir(top):
            yield top
            continue
        for folder, folders, names in os.walk(top, onerror=fail, followlinks=True):
            folders[:] = [name for name in folders if not name.startswith(".")]
            yield from (os.path.join(folder, name) for name in names if not name.startswith("."))


class Server:
    """Each public method is a request. It may take the request's bytes, and give those of the answer, in `data`."""

    def __init__(self, output: IO[bytes]) -> None:
        self._output = output
        self.data = b""

    def home(self) -> str:
        return os.path.expanduser("~")

    def python(self) -> str:
        return sys.executable

    def run(self, command: Sequence[str], env: Mapping[str, str], relays: bool) -> list[Any]:
        return run(command, env, self._say if relays else None)

    def _say(self, line: str) -> None:
        with suppress(OSError):  # The command goes on to its end, also without a listener.
            send(self._output, {"say": line})

    def pipe(self, program: str, arguments: Sequence[str]) -> None:
        """Runs a Python program on the request's bytes, and sends its output in blocks, ahead of the answer."""
        with tempfile.TemporaryFile() as given:
            given.write(self.data)
            given.seek(0)
            command, self.data = [sys.executable, "-I", "-X", "utf8", "-c", program, *arguments], b""
            with subprocess.Popen(command, stdin=given, stdout=subprocess.PIPE) as process:
                while process.stdout and (block := process.stdout.read(_BLOCK_BYTES)):
                    send(self._output, {"block": True}, block)

    def has(self, program: str) -> bool:
        return bool(shutil.which(program))

    def exists(self, pattern: str) -> bool:
        return any(map(os.path.exists, _matches(pattern)))

    def can_make(self, folder: str) -> bool:
        while not os.path.exists(folder):
            folder = os.path.dirname(folder)
        return os.path.isdir(folder) and os.access(folder, os.W_OK)

    def listing(self, patterns: Sequence[str], most: int | None) -> list[Any]:
        """Returns each file's size and time, or None for one that cannot be seen; and the time now."""
        found: dict[str, list[int] | None] = {}
        for pattern in patterns:
            try:
                for file in islice(_files(pattern), most):
                    found[file] = [(facts := os.stat(file)).st_size, facts.st_mtime_ns]
            except OSError:
                found[pattern] = None
        return [found, time.time_ns()]

    def sizes(self, patterns: Sequence[str]) -> dict[str, int]:
        """Returns the bytes beneath each match, apart from links and from files that have other hard links."""
        found = {}
        for top in (top for pattern in patterns for top in glob.iglob(pattern)):
            walked = () if os.path.islink(top) else os.walk(top)
            paths = [top, *(os.path.join(folder, name) for folder, _, names in walked for name in names)]
            files = (os.stat(path) for path in paths if os.path.isfile(path) and not os.path.islink(path))
            found[top] = sum(facts.st_size for facts in files if facts.st_nlink == 1)
        return found

    def read(self, paths: Sequence[str], offset: int, most: int) -> list[int | None]:
        """Reads each file from the offset. Returns the number of bytes of each, or None if it is absent."""
        blocks: list[bytes | None] = []
        for path in paths:
            try:
                with open(path, "rb") as file:
                    file.seek(offset)
                    blocks.append(file.read(most))
            except (FileNotFoundError, NotADirectoryError):
                blocks.append(None)
        self.data = b"".join(filter(None, blocks))
        return [None if block is None else len(block) for block in blocks]

    def write(self, pieces: Sequence[tuple[str, int, int, int, int, int]]) -> None:
        """Writes each piece of the request's bytes. A file gets its name with its last piece."""
        data, self.data = memoryview(self.data), b""
        for path, offset, count, size, mtime, mode in pieces:
            block, data, draft = data[:count], data[count:], _draft_of(path, [size, mtime])
            if offset and not os.path.exists(draft) and os.path.getsize(path) == size:
                continue
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT, mode | 0o600), "wb") as file:
                file.seek(offset)
                file.write(block)
            if offset + count == size:
                os.utime(draft, ns=(mtime, mtime))
                os.replace(draft, path)

    def make(self, folders: Sequence[tuple[str, bool]]) -> None:
        """Makes each folder, and closes to others those that are marked as private."""
        for folder, is_private in folders:
            os.makedirs(folder, 0o700 if is_private else 0o777, exist_ok=True)
            if is_private:
                os.chmod(folder, 0o700)

    def remove(self, paths: Sequence[str]) -> None:
        for path in filter(os.path.lexists, paths):
            if os.path.isdir(path) and not os.path.islink(path):
                shutil.rmtree(path)
            else:
                os.unlink(path)


def serve() -> None:
    server = Server(sys.stdout.buffer)
    with suppress(EOFError, BrokenPipeError):
        while True:
            request, server.data = receive(sys.stdin.buffer)
            try:
                answer = {"result": getattr(server, request.pop("do"))(**request)}
            except OSError as error:
                answer = {"error": str(error)}
            send(sys.stdout.buffer, answer, server.data)


if __name__ == "__main__":
    serve()
