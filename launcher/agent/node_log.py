"""Writes this node's log: everything that the job prints, with the values of secrets taken out."""

from __future__ import annotations

import os
import re
import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_SHORTEST_SECRET = 4
_LONGEST_LINE = 1 << 20


class NodeLog:
    def __init__(self, path: Path, secrets: Iterable[str], echo: bool) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._targets = [os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666), *([1] if echo else [])]
        # Output is cleaned a line at a time, so a secret of several lines is hidden line by line.
        pieces = {os.fsencode(line) for secret in secrets for line in secret.splitlines()}
        self._secrets = sorted(
            (piece for piece in pieces if len(piece) >= _SHORTEST_SECRET), key=len, reverse=True
        )
        self._lock = threading.Lock()
        self._recent: deque[str] = deque(maxlen=500)
        self.written = 0
        """This counts the bytes of the program's output so far."""

    def hide(self, secret: str) -> None:
        self._secrets = [os.fsencode(secret), *self._secrets]

    def say(self, message: str) -> None:
        self._write(f"[launcher] {message}\n".encode(errors="replace"), remember=False)

    def copy_from(self, descriptor: int) -> None:
        """Copies a stream into the log, until it ends."""
        pending = b""
        while data := os.read(descriptor, 65536):
            pending += data
            end = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1
            end = len(pending) if len(pending) > _LONGEST_LINE else end
            self._write(pending[:end])
            pending = pending[end:]
        self._write(pending + b"\n" if pending else b"")

    def last_lines(self, count: int) -> list[str]:
        with self._lock:
            return list(self._recent)[-count:]

    def take_recent(self) -> list[str]:
        """Returns the program's last lines since this was last called."""
        with self._lock:
            lines = list(self._recent)
            self._recent.clear()
        return lines

    def _write(self, data: bytes, remember: bool = True) -> None:
        for secret in self._secrets:
            data = data.replace(secret, b"***")
        with self._lock:
            if remember:
                self.written += len(data)
                text = re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", data.decode(errors="replace"))
                self._recent.extend(line[:4000] for line in text.splitlines() if line.strip())
            for target in self._targets:
                # A full disk must not stop the job from being heard, or from ending.
                with suppress(OSError):
                    rest = data
                    while rest:
                        rest = rest[os.write(target, rest) :]
