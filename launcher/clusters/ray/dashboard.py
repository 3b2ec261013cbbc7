"""Calls the REST API of a Ray dashboard with the standard library. Ray's own client would need all of Ray here."""

import json
import os
import socket
import urllib.error
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from launcher.agent.network import is_loopback
from launcher.clusters.errors import RefusalError
from validations.errors import ClusterError

_TIMEOUT_SECONDS = 60
_TRANSFER_SECONDS = 86400
_TOKEN_CURE = "Export its token as RAY_AUTH_TOKEN; if it has none, export RAY_AUTH_MODE=disabled"


def token() -> str:
    """Returns the cluster's token, from where Ray's own tools take it."""
    if os.environ.get("RAY_AUTH_MODE") == "disabled":
        return ""
    file = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token")
    text = os.environ.get("RAY_AUTH_TOKEN") or (file.read_text() if os.access(file, os.R_OK) else "")
    return "".join(text.split())


@dataclass(frozen=True)
class Dashboard:
    address: str

    @property
    def is_plaintext(self) -> bool:
        """Returns whether requests cross a network unencrypted. It asks no name server."""
        parts = urlsplit(self.address)
        host = parts.hostname or ""
        is_here = is_loopback(host) or host in ("localhost", socket.gethostname().lower())
        return parts.scheme == "http" and not is_here

    def version(self) -> str:
        return str(self._json("GET", "/api/version")["ray_version"])

    def live_nodes(self) -> list[dict[str, Any]]:
        """Returns the nodes that are alive. Each has `node_id`, `node_ip` and `resources_total`."""
        nodes = self._json("GET", "/api/v0/nodes?limit=10000")["data"]["result"]["result"]
        return sorted((node for node in nodes if node["state"] == "ALIVE"), key=lambda node: node["node_id"])

    def upload(self, uri: str, content: bytes) -> None:
        path = "/api/packages/" + uri.replace("://", "/")
        b"".join(self._stream("PUT", path, content))
        # Asking for a package pins it for ten minutes, after which Ray drops it unless a job uses it.
        b"".join(self._stream("GET", path))

    def submit(self, request: dict[str, Any]) -> None:
        self._json("POST", "/api/jobs/", request)

    def job(self, job_id: str) -> dict[str, Any] | None:
        try:
            return dict(self._json("GET", f"/api/jobs/{quote(job_id, safe='')}"))
        except RefusalError as error:
            if error.status != 404:
                raise
            return None

    def jobs(self) -> list[dict[str, Any]]:
        return list(self._json("GET", "/api/jobs/"))

    def stop(self, job_id: str) -> None:
        self._json("POST", f"/api/jobs/{job_id}/stop", {})

    def delete(self, job_id: str) -> None:
        self._json("DELETE", f"/api/jobs/{job_id}")

    def files(self, node_id: str, pattern: str) -> list[str]:
        """Returns the names that match a pattern within a node's log folder."""
        listing = self._json("GET", "/api/v0/logs?" + urlencode({"node_id": node_id, "glob": pattern}))
        return [name for names in listing["data"]["result"].values() for name in names if name[-1] != "/"]

    def read(self, node_id: str, name: str) -> Iterator[bytes]:
        query = {"node_id": node_id, "filename": name, "lines": -1, "timeout": _TRANSFER_SECONDS}
        return self._stream("GET", "/api/v0/logs/file?" + urlencode(query))

    def _json(self, method: str, path: str, body: object = None) -> Any:
        answer = b"".join(self._stream(method, path, None if body is None else json.dumps(body).encode()))
        try:
            return json.loads(answer)
        except ValueError:
            raise ClusterError(f"{self.address} is not a Ray dashboard. Check cluster.address.") from None

    def _stream(self, method: str, path: str, body: bytes | None = None) -> Iterator[bytes]:
        request = urllib.request.Request(self.address + path, body, method=method)
        if bearer := token():
            request.add_unredirected_header("Authorization", f"Bearer {bearer}")
        try:
            with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
                while chunk := response.read(2**20):
                    yield chunk
        except urllib.error.HTTPError as error:
            detail = error.read().decode(errors="replace").strip().rpartition("\n")[2][:300]
            if error.code in (401, 403):
                detail = f"authentication failed. {_TOKEN_CURE}"
            message = f"the Ray cluster at {self.address} answered {error.code}: {detail}."
            raise RefusalError(error.code, message) from None
        except (OSError, HTTPException) as error:
            raise ClusterError(
                f"no Ray dashboard answers at {self.address}: {getattr(error, 'reason', error)}. Set "
                "cluster.address, or forward the head's port 8265 to this machine."
            ) from None
