"""Keeps the stages off a node with a hardware fault, by placing a small Job there whose pod theirs avoid.

A started Job's pod template cannot change, so it has that anti-affinity from the start.
The faulty pod has left by itself, and its Job waits ten seconds before it makes another.

The spec is {"job", "paths", "pods", "run_label"}: the Job without a name or a node, the API paths that such Jobs
may have, the path of the pods, and the label that names a pod's run.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from urllib.parse import urlencode

from launcher.bootstrap.k8s import turns
from launcher.bootstrap.k8s.chains import RefusedError
from launcher.bootstrap.k8s.turns import Object

_NAMES_A_REQUEST = 200
_PAUSE_SECONDS = 60
"""After a refusal, nothing is asked for this long."""

Request = Callable[[str, str, "Object | None"], "Object | None"]
"""This takes a method, a path and a body. It returns the answer, or None if there is no such object."""


class Placeholders:
    def __init__(self, request: Request, spec: Object) -> None:
        self._request, self._spec = request, spec
        self._heeded: set[str] = set()
        self._paused_until = 0.0

    def watch(self, runs: Sequence[str]) -> None:
        """Holds each node that a pod of these runs has left for a fault. The stages go on although that is refused."""
        if time.monotonic() < self._paused_until:
            return
        try:
            for pod in self._failed_pods(runs):
                if turns.left_a_faulty_node(pod) and pod["metadata"]["uid"] not in self._heeded:
                    self._hold(pod["spec"]["nodeName"])
                    self._heeded.add(pod["metadata"]["uid"])
        except RefusedError as error:
            print(f"faulty nodes are not avoided: {error}", flush=True)
            self._paused_until = time.monotonic() + _PAUSE_SECONDS

    def release(self) -> None:
        """Removes the Jobs. One that stays ends by its deadline."""
        try:
            for path in self._spec["paths"] if self._heeded else ():
                self._request("DELETE", path, {"propagationPolicy": "Background"})
        except RefusedError as error:
            print(f"a placeholder stays: {error}", flush=True)

    def _failed_pods(self, runs: Sequence[str]) -> Iterator[Object]:
        for start in range(0, len(runs), _NAMES_A_REQUEST):
            query = {
                "labelSelector": f"{self._spec['run_label']} in ({','.join(runs[start : start + _NAMES_A_REQUEST])})",
                "fieldSelector": "status.phase=Failed",
                "resourceVersion": "0",  # The server may answer from its cache.
            }
            found = self._request("GET", f"{self._spec['pods']}?{urlencode(query)}", None)
            yield from found["items"] if found else ()

    def _hold(self, node: str) -> None:
        jobs = {path: self._request("GET", path, None) for path in self._spec["paths"]}
        going = (job for job in jobs.values() if job and not turns.is_over(job))
        if any(job["spec"]["template"]["spec"]["nodeName"] == node for job in going):
            return
        if not (path := next((path for path, job in jobs.items() if not job), None)):
            print(f"{node} has a hardware fault, but {len(jobs)} nodes are avoided already", flush=True)
            return
        job = deepcopy(self._spec["job"])
        job["metadata"]["name"] = path.rpartition("/")[2]
        job["spec"]["template"]["spec"]["nodeName"] = node
        # A Role can limit `create` to certain names only where the object is made by server-side apply.
        self._request("APPLY", f"{path}?fieldManager=recipe-launcher", job)
        print(
            f"{node} has a hardware fault, so {job['metadata']['name']} keeps the stages off it", flush=True
        )
