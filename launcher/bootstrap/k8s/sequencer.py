"""Releases suspended stages one after another. All its state is in their annotations, so any pod can carry on.

Its argument is JSON: {"dependency", "after": [target], "stages": [target], "release": merge patch}.
A target has a `name` to show and an API `path`, with `{}` for the namespace.
"""

from __future__ import annotations

import http.client
import json
import os
import signal
import ssl
import sys
import time
from pathlib import Path

from launcher.bootstrap.k8s import turns
from launcher.bootstrap.k8s.turns import Object

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_POLL_SECONDS = 1
_REFUSAL_SECONDS = 30
"""A new Role takes a moment to hold."""


class RefusedError(Exception):
    pass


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
        refusals = 0
        while True:
            try:
                status, body = self._send(target["path"].format(self._namespace), patch)
            except (OSError, http.client.HTTPException) as error:
                self._connection.close()
                status, body = 503, str(error)
            if status == 404:
                return None
            if status == 200:
                return dict(json.loads(body))
            refusals += status < 500 and status not in (409, 429)
            if refusals > _REFUSAL_SECONDS / _POLL_SECONDS:
                raise RefusedError(json.loads(body).get("message", body))
            print(f"{target['name']}: {body.strip()}; trying again", flush=True)
            time.sleep(_POLL_SECONDS)

    def _send(self, path: str, patch: Object | None) -> tuple[int, str]:
        # The token is renewed on disk, and a chain may outlast many.
        headers = {
            "Authorization": f"Bearer {(_ACCOUNT / 'token').read_text().strip()}",
            "Content-Type": "application/merge-patch+json",
        }
        self._connection.request(
            "PATCH" if patch else "GET", path, json.dumps(patch) if patch else None, headers
        )
        response = self._connection.getresponse()
        return response.status, response.read().decode(errors="replace")


def _succeeds(api: Api, target: Object) -> bool:
    """Waits for the object to end, and returns whether it succeeded."""
    while (found := api.call(target)) and not turns.is_over(found):
        time.sleep(_POLL_SECONDS)
    return found is not None and turns.succeeded(found)


def sequence(api: Api, chain: Object) -> None:
    awaited, at_fault = chain["after"], None
    for stage in chain["stages"]:
        found = api.call(stage)
        if found and turns.turn(found) == turns.WAITING:
            for earlier in awaited:
                if not _succeeds(api, earlier) and chain["dependency"] == "afterok":
                    at_fault = at_fault or earlier["name"]
            skip = {"metadata": {"annotations": {turns.TURN: turns.SKIPPED, turns.SKIPPED_BECAUSE: at_fault}}}
            api.call(stage, skip if at_fault else chain["release"])
            print(f"{stage['name']}: {turns.SKIPPED if at_fault else turns.RELEASED}", flush=True)
            awaited = []
        elif found:
            # This one has had its turn, so what is gone from before it was cleaned up, and is no failure.
            awaited = [earlier for earlier in awaited if api.call(earlier)]
        awaited = [*awaited, stage]


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(turns.EXIT_REPLACE_ME))
    try:
        sequence(Api(), json.loads(sys.argv[1]))
    except RefusedError as error:
        turns.leave_message(str(error))
        sys.exit(f"error: {error}")
