"""A loopback server that takes uploads as the Hugging Face hub does: repositories, LFS objects and commits."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

WRITER, READER = "hf_writer0123456789", "hf_reader0123456789"
_COMMIT = "c0" * 20


@dataclass
class Repository:
    private: bool
    files: dict[str, bytes] = field(default_factory=dict)


@dataclass
class Hub:
    url: str = ""
    repositories: dict[str, Repository] = field(default_factory=dict)
    objects: dict[str, bytes] = field(default_factory=dict)
    refuses_commits: bool = False

    def answer(self, method, path, token, body):
        """Returns the status and the JSON of the response."""
        if method == "PUT":
            self.objects[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        if token not in (WRITER, READER):
            return 401, {"error": f"Invalid credentials: {token}"}
        if token != WRITER and (method == "POST" or path.endswith("/write")):
            return 403, {"error": "This token may only read"}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            return self._create(json.loads(body))
        if path.endswith(".git/info/lfs/objects/batch"):
            actions = {"upload": {"href": f"{self.url}/objects"}}
            return 200, {"objects": [{**one, "actions": actions} for one in json.loads(body)["objects"]]}
        found = re.fullmatch(r"/api/models/([^/]+/[^/]+)/?([^/]*).*", path)
        if not found or found[1] not in self.repositories:
            return 404, {"error": "Repository not found"}
        return self._about(found[1], found[2], body)

    def _create(self, asked):
        name = f"{asked['organization']}/{asked['name']}"
        status = 409 if name in self.repositories else 200
        self.repositories.setdefault(name, Repository(asked.get("visibility") == "private"))
        return status, {"url": f"{self.url}/{name}"}

    def _about(self, name, verb, body):
        repository = self.repositories[name]
        if verb == "tree":
            return 200, [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in repository.files]
        if verb == "preupload":
            modes = {f["path"]: "lfs" if f["size"] > 10_000 else "regular" for f in json.loads(body)["files"]}
            return 200, {
                "files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]
            }
        if verb == "commit":
            if self.refuses_commits:
                return 403, {"error": "Private storage is used up"}
            self._commit(repository.files, body)
            return 200, {"commitUrl": f"{self.url}/{name}/commit/{_COMMIT}", "commitOid": _COMMIT}
        return 200, {"id": name, "private": repository.private, "sha": _COMMIT}

    def _commit(self, files, body):
        for line in body.splitlines():
            match json.loads(line):
                case {"key": "file", "value": {"path": path, "content": content}}:
                    files[path] = base64.b64decode(content)
                case {"key": "lfsFile", "value": {"path": path, "oid": oid}}:
                    files[path] = self.objects[oid]
                case {"key": "deletedFile", "value": {"path": path}}:
                    del files[path]


@contextmanager
def serving():
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            token = self.headers.get("Authorization", "").removeprefix("Bearer ")
            status, answer = hub.answer(self.command, urlsplit(self.path).path, token, body)
            content = json.dumps(answer).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_PUT = respond

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()
