"""A loopback server for a folder. It can break transfers, and answers the hub's API for what it holds.

A model lies in `<root>/<owner>/<name>/`, and a data set in `<root>/datasets/<owner>/<name>/`.
"""

import hashlib
import json
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c0" * 20
_LINKED_FILE = {"X-Repo-Commit": COMMIT, "X-Linked-Etag": '"stored"'}


@dataclass
class Transfer:
    path: str
    start: int
    authorization: str | None


@dataclass
class FileServer:
    root: Path
    url: str = ""
    cuts: list[int] = field(default_factory=list)
    """Each of the next transfers breaks off after this many bytes."""
    honours_ranges: bool = True
    redirects: dict[str, str] = field(default_factory=dict)
    alter: Callable[[bytes], bytes] = bytes
    """Applied to a file on its way out."""
    transfers: list[Transfer] = field(default_factory=list)
    asked: list[str] = field(default_factory=list)
    """Every request's path."""
    limit: Callable[[], dict[str, str] | None] = lambda: None
    """While this returns headers, requests are answered with them and 429."""

    def put(self, path: str, content: bytes | str) -> str:
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return f"{self.url}/{path}"


def _entry(repository: Path, path: Path) -> dict[str, object]:
    name = str(path.relative_to(repository))
    if path.is_dir():
        return {"type": "directory", "path": name, "oid": COMMIT}
    size, checksum = path.stat().st_size, hashlib.sha256(path.read_bytes()).hexdigest()
    lfs = {"size": size, "sha256": checksum, "oid": checksum, "pointerSize": 1}
    return {"type": "file", "path": name, "rfilename": name, "size": size, "oid": COMMIT, "lfs": lfs}


class _Handler(BaseHTTPRequestHandler):
    files: FileServer

    def log_message(self, *arguments: object) -> None:
        pass

    def do_GET(self) -> None:
        path = unquote(urlsplit(self.path).path)
        self.files.asked.append(path)
        if headers := self.files.limit():
            self._send(429, b"", headers)
        elif api := re.fullmatch(r"/api/(model|dataset)s/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?", path):
            self._api(*api.groups())
        else:
            self._file(re.sub(rf"/resolve/(main|{COMMIT})/", "/", path).lstrip("/"))

    do_HEAD = do_POST = do_GET

    def _api(self, kind: str, name: str, verb: str | None, revision: str | None, below: str | None) -> None:
        repository = self.files.root / ("datasets" if kind == "dataset" else "") / name
        folder = repository / (below or "")
        if not repository.is_dir():
            return self._send(404, b"", {"X-Error-Code": "RepoNotFound"})
        if revision not in (None, "main", COMMIT):
            return self._send(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if not folder.is_dir():
            return self._send(404, b"", {"X-Error-Code": "EntryNotFound"})
        answer: object
        if verb == "tree":
            deep = "recursive=true" in self.path.lower()
            answer = [_entry(repository, path) for path in sorted(folder.glob("**/*" if deep else "*"))]
        elif verb == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            answer = [_entry(repository, repository / path) for path in asked if (repository / path).exists()]
        else:
            siblings = [_entry(repository, path) for path in repository.rglob("*") if path.is_file()]
            answer = {"id": name, "sha": COMMIT, "siblings": siblings}
        return self._send(200, json.dumps(answer).encode(), {"Content-Type": "application/json"})

    def _file(self, path: str) -> None:
        files = self.files
        wanted = files.honours_ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start = int(wanted[1]) if wanted else 0
        if self.command == "GET":
            files.transfers.append(Transfer(path, start, self.headers.get("Authorization")))
        if path in files.redirects:
            return self._send(302, b"", {"Location": files.redirects[path], **_LINKED_FILE})
        if not (files.root / path).is_file():
            return self._send(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        content = files.alter((files.root / path).read_bytes())
        headers = {"ETag": f'"{hashlib.sha256(content).hexdigest()}"', "X-Repo-Commit": COMMIT}
        if wanted and start >= len(content):
            return self._send(416, b"", {})
        body = content[start : int(wanted[2]) + 1 if wanted and wanted[2] else None]
        if wanted:
            headers["Content-Range"] = f"bytes {start}-{start + len(body) - 1}/{len(content)}"
        return self._send(206 if wanted else 200, body, headers, files.cuts.pop(0) if files.cuts else None)

    def _send(self, status: int, body: bytes, headers: dict[str, str], cut: int | None = None) -> None:
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            with suppress(ConnectionError):
                self.wfile.write(body[:cut])


@contextmanager
def serve(root: Path) -> Iterator[FileServer]:
    files = FileServer(root)
    with ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (_Handler,), {"files": files})) as server:
        files.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield files
        finally:
            server.shutdown()
