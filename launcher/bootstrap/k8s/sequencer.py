"""The sequencer's pod talks to the API with its own account, and releases the stages as chains.py says.

Its argument is a run's chain as JSON, or the path of a sweep's file:
{"name", "cap", "shared": chain, "points": [chain], "succeeded": [path], "prefetch"}, gzipped.
Either may have "placeholders", as placeholders.py takes them.
"""

from __future__ import annotations

import gzip
import http.client
import json
import os
import signal
import ssl
import sys
import time
from pathlib import Path

from launcher.bootstrap.k8s import chains, turns
from launcher.bootstrap.k8s.chains import POLL_SECONDS, SWEEP_KEY, RefusedError
from launcher.bootstrap.k8s.placeholders import Placeholders
from launcher.bootstrap.k8s.turns import Object

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_REFUSAL_SECONDS = 30
"""A new Role takes a moment to hold."""
_PATCHES = {"PATCH": "application/merge-patch+json", "APPLY": "application/apply-patch+yaml"}


class Api:
    def __init__(self) -> None:
        self._namespace = (_ACCOUNT / "namespace").read_text().strip()
        self._connection = http.client.HTTPSConnection(
            os.environ["KUBERNETES_SERVICE_HOST"],
            int(os.environ["KUBERNETES_SERVICE_PORT"]),
            timeout=30,
            context=ssl.create_default_context(cafile=str(_ACCOUNT / "ca.crt")),
        )

    def call(self, target: Object, patch: Object | None = None) -> Object | None:
        """Returns the object, or None if it is gone. While the API is unreachable, it retries without limit."""
        return self.request("PATCH" if patch else "GET", target["path"], patch, _REFUSAL_SECONDS)

    def delete(self, target: Object) -> None:
        """Deletes the object with the target's uid. The stages must go on although that is refused."""
        try:
            self.request("DELETE", target["path"], {"preconditions": {"uid": target["uid"]}})
        except RefusedError as error:
            print(f"{target['name']} stays: {error}", flush=True)

    def request(self, method: str, path: str, content: Object | None, patience: int = 0) -> Object | None:
        """Raises RefusedError once the API has refused for `patience` seconds."""
        refusals = 0
        while True:
            try:
                status, body = self._send(method, path.format(self._namespace), content)
            except (OSError, http.client.HTTPException) as error:
                self._connection.close()
                status, body = 503, str(error)
            if status == 404 or (status == 409 and method == "DELETE"):
                return None
            if status < 300:
                return dict(json.loads(body))
            refusals += status < 500 and status not in (409, 429)
            if refusals > patience / POLL_SECONDS:
                raise RefusedError(json.loads(body).get("message", body))
            print(f"{path.rpartition('/')[2]}: {body.strip()}; trying again", flush=True)
            time.sleep(POLL_SECONDS)

    def _send(self, method: str, path: str, content: Object | None) -> tuple[int, str]:
        # The token is renewed on disk, and a chain may outlast many.
        headers = {
            "Authorization": f"Bearer {(_ACCOUNT / 'token').read_text().strip()}",
            "Content-Type": _PATCHES.get(method, "application/json"),
        }
        verb = "PATCH" if method in _PATCHES else method
        self._connection.request(verb, path, json.dumps(content) if content else None, headers)
        response = self._connection.getresponse()
        return response.status, response.read().decode(errors="replace")


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(turns.EXIT_REPLACE_ME))
    api, is_sweep = Api(), sys.argv[1].endswith(SWEEP_KEY)
    told = json.loads(gzip.decompress(Path(sys.argv[1]).read_bytes()) if is_sweep else sys.argv[1])
    placeholders = Placeholders(api.request, told.get("placeholders", {}))
    try:
        (chains.sequence_sweep if is_sweep else chains.sequence)(
            api.call, api.delete, told, placeholders.watch
        )
        placeholders.release()
    except RefusedError as error:
        turns.leave_message(str(error))
        sys.exit(f"error: {error}")
