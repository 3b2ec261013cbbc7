"""A sweep's own Ray job submits the shared run, then the points as the cap allows.

feed.json: {"format": 1, "dependency", "cap", "secrets_uri", "shared": run, "points": [run]}.
A run is {"job_id", "request", "secrets", "secrets_uri"}. One without a request is only waited for.
"""

import json
import signal
import sys
import time
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ray

from launcher.agent import records
from launcher.bootstrap.ray import head
from launcher.bootstrap.ray.layout import ALIVE, FEED_FILE

_POLL_SECONDS = 1
_OUTAGE_SECONDS = 300
"""The dashboard may fail to answer for this long before the sweep gives up."""

FedRun = Mapping[str, Any]


class Feeder:
    def __init__(self, secrets: Mapping[str, str]) -> None:
        self._secrets = secrets
        self._active: list[FedRun] = []

    def feed(self, runs: Sequence[FedRun], cap: int) -> bool:
        """Returns, once all have ended, whether they all succeeded. Until then this job keeps their package alive."""
        queue, succeeded, last_answer = deque(runs), True, time.monotonic()
        while queue or self._active:
            try:
                for run in list(self._active):
                    if (status := head.status_of(run["job_id"])) not in ALIVE:
                        succeeded &= status == "SUCCEEDED"
                        self._drop(run)
                while queue and len(self._active) < cap:
                    self._submit(queue[0])
                    self._active.append(queue.popleft())
                last_answer = time.monotonic()
            except (OSError, RuntimeError) as error:
                if time.monotonic() - last_answer > _OUTAGE_SECONDS:
                    raise
                print(f"{error}; trying again", flush=True)
            time.sleep(_POLL_SECONDS if queue or self._active else 0)
        return succeeded

    def _submit(self, run: FedRun) -> None:
        """Ray takes an id only once. So `cancel` withdraws a point by taking its id first."""
        if not run["request"] or head.status_of(run["job_id"]):
            return
        if secrets := {name: self._secrets[name] for name in run["secrets"] if name in self._secrets}:
            head.leave(run["secrets_uri"], json.dumps(secrets).encode())
        head.jobs().submit_job(**run["request"])
        print(f"submitted {run['job_id']}", flush=True)

    def _drop(self, run: FedRun) -> None:
        """A job that ended before its driver started has left its secrets in the store."""
        self._active.remove(run)
        if run["request"]:
            head.take(run["secrets_uri"])

    def drop_all(self) -> None:
        for run in list(self._active):
            self._drop(run)


def main() -> int:
    spec = json.loads(Path(FEED_FILE).read_bytes())
    ray.init(log_to_driver=False)
    # Ray's own handler would end the process with secrets left in the store.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(records.EXIT_INTERRUPTED))
    feeder = Feeder(json.loads(head.take(spec["secrets_uri"]) or "{}"))
    try:
        if spec["shared"] and not feeder.feed([spec["shared"]], 1) and spec["dependency"] == "afterok":
            print(f"{spec['shared']['job_id']} did not succeed, and dependency=afterok", flush=True)
            return records.EXIT_SKIPPED
        feeder.feed(spec["points"], spec["cap"] or len(spec["points"]))
    finally:
        feeder.drop_all()
    return 0


if __name__ == "__main__":
    sys.exit(main())
