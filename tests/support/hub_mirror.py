"""A loopback server that hands out folders as the Hugging Face hub hands out repositories."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

COMMIT = "c1" * 20
APPROVED = "hf_approved0123456789"
FROM_THE_HUB = (
    *("stages=[peft]", "peft=tiny/default", "peft.model.hf_model_name_or_path=lab/gated"),
    *("instance_type=h100x8", "peft.trainer.devices=1", "max_restarts=0"),
)
"""These overrides tune a model from the mirror on one GPU."""
BOTH_MODELS = "peft.model.hf_model_name_or_path=lab/gated,lab/open"


@dataclass
class Mirror:
    repositories: dict[str, Path]
    """A data set's name has `datasets/` in front."""
    gated: tuple[str, ...] = ()
    url: str = ""
    requests: int = 0
    downloads: list[str] = field(default_factory=list)

    def answer(self, method, path, token):
        """Returns the status, the headers and the body."""
        self.requests += 1
        api = re.fullmatch(r"/api/(?:models/|(?=datasets/))((?:datasets/)?[^/]+/[^/]+)/?(\w*).*", path)
        file = re.fullmatch(r"/(.+?)/resolve/[^/]+/(.+)", path)
        name = (api or file or "  ")[1]
        if name not in self.repositories:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        folder = self.repositories[name]
        files = {str(f.relative_to(folder)): f.read_bytes() for f in sorted(folder.rglob("*")) if f.is_file()}
        if api and api[2] == "tree":
            entries = [
                {"type": "file", "path": n, "size": len(data), "oid": oid(data)} for n, data in files.items()
            ]
            return 200, {}, json.dumps(entries).encode()
        if api:
            about = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
            return 200, {}, json.dumps(about).encode()
        if name in self.gated and token != APPROVED:
            return 403, {"X-Error-Code": "GatedRepo"}, b""
        if file[2] not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}, b""
        self.downloads += [f"{name}/{file[2]}"] if method == "GET" else []
        return 200, {"ETag": f'"{oid(files[file[2]])}"', "X-Repo-Commit": COMMIT}, files[file[2]]


def oid(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


@contextmanager
def mirroring(repositories, gated=(), host="127.0.0.1"):
    mirror = Mirror(repositories, gated)

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            token = self.headers.get("Authorization", "").removeprefix("Bearer ")
            status, headers, body = mirror.answer(self.command, unquote(urlsplit(self.path).path), token)
            self.send_response(status)
            for name, value in {**headers, "Content-Length": str(len(body))}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_GET = do_HEAD = respond

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((host, 0), Handler) as server:
        mirror.url = f"http://{host}:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield mirror
        finally:
            server.shutdown()
