"""Talks to the API server in plain JSON, over the official client's connection and credentials."""

import json
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from typing import Any
from urllib.parse import urlencode

from launcher.bootstrap.k8s.turns import Object
from launcher.clusters.errors import RefusalError
from launcher.clusters.k8s.names import CONFIG_MAP, EVENT, POD, Resource
from validations.errors import ClusterError, suggest

_TRANSIENT = (429, 500, 502, 503, 504)
_FRAME_BYTES = 2**15
_OWN_NAMESPACE = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"


class Api:
    retry_pauses: Sequence[float] = (0.5, 1, 2, 4, 8)
    """These seconds pass between retries while the API is unreachable."""

    def __init__(self, context: str | None, namespace: str | None) -> None:
        from kubernetes import client

        self._configuration = client.Configuration()
        self.context, own_namespace = _load(self._configuration, context)
        self.namespace = namespace or own_namespace
        self._pool = client.ApiClient(self._configuration).rest_client.pool_manager

    def _headers(self) -> dict[str, str]:
        """Returns the credentials. Asking for them each time lets the client renew a token."""
        entries = self._configuration.auth_settings().values()
        return {entry["key"].lower(): entry["value"] for entry in entries if entry["value"]}

    def send(self, method: str, path: str, body: Object | None = None, **query: object) -> bytes:
        from urllib3.exceptions import HTTPError

        url = f"{self._configuration.host}{path}?{urlencode(query)}"
        for pause in (*self.retry_pauses, None):
            try:
                headers = self._headers() | {"Content-Type": "application/json"}
                data = json.dumps(body).encode() if body else None
                response = self._pool.request(
                    method, url, body=data, headers=headers, timeout=30, retries=False
                )
            except HTTPError as error:
                problem = str(error).rpartition(">: ")[2]
            else:
                if response.status < 300:
                    return bytes(response.data)
                problem = _message(response.status, response.data)
                if response.status not in _TRANSIENT:
                    raise RefusalError(response.status, problem)
            if pause is not None:
                time.sleep(pause)
        raise ClusterError(
            f"the Kubernetes API at {self._configuration.host} does not answer: {problem}. "
            "Check the network and cluster.context; `kubectl version` should work."
        )

    def call(self, method: str, path: str, body: Object | None = None, **query: object) -> Object:
        return dict(json.loads(self.send(method, path, body, **query)))

    @cached_property
    def identity(self) -> str:
        """Returns what tells this namespace from one of the same name in another cluster, if it may be read."""
        with suppress(RefusalError):
            # Kubernetes puts this ConfigMap into every namespace.
            found = self.get(CONFIG_MAP, "kube-root-ca.crt")
            return str(found["metadata"]["uid"]) if found else ""
        return ""

    def get(self, resource: Resource, name: str) -> Object | None:
        with _unless_status(404):
            return self.call("GET", resource.path(name, self.namespace))
        return None

    def find(self, resource: Resource, **query: object) -> list[Object]:
        """Returns the objects that match, oldest first. A kind that the server does not know has none."""
        with _unless_status(404):
            items = self.call("GET", resource.path("", self.namespace), None, **query)["items"]
            return sorted(items, key=lambda item: item["metadata"]["creationTimestamp"])
        return []

    def warnings(self, item: Object | None = None) -> list[Object]:
        """Returns the warning events of one object or of all, and none to a user who may not list events."""
        about = f"involvedObject.uid={item['metadata']['uid']}," if item else ""
        with suppress(RefusalError):
            return self.find(EVENT, fieldSelector=f"{about}type=Warning")
        return []

    def create(self, item: Object, *, dry_run: bool = False) -> Object:
        query = {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
        return self.call("POST", Resource.of(item).path("", self.namespace), item, **query)

    def delete(self, resource: Resource, name: str, grace: int | None = None, uid: str | None = None) -> None:
        """With a `uid`, another object of that name is left alone."""
        options = {
            "propagationPolicy": "Background",
            "gracePeriodSeconds": grace,
            "preconditions": {"uid": uid},
        }
        with _unless_status(404, 409):
            self.send("DELETE", resource.path(name, self.namespace), options)

    def pod_log(self, pod: Object) -> bytes:
        path = POD.path(pod["metadata"]["name"], self.namespace) + "/log"
        with _unless_status(400, 404):  # not started yet, or just gone
            return self.send("GET", path, container=pod["spec"]["containers"][0]["name"])
        return b""

    def execute(self, pod: Object, command: Sequence[str], stdin: bytes = b"") -> Iterator[bytes]:
        """Yields the command's output as it comes. The client's own wrapper would gather it all in memory.

        The command must read `stdin` before it writes much, and gets no end of input.
        """
        from kubernetes.stream.ws_client import create_websocket
        from websocket import ABNF, WebSocketException

        name, container = pod["metadata"]["name"], pod["spec"]["containers"][0]["name"]
        channels = {"stdin": int(bool(stdin)), "stdout": 1, "stderr": 1}
        query = urlencode({"command": command, "container": container, **channels}, doseq=True)
        url = (
            f"ws{self._configuration.host.removeprefix('http')}{POD.path(name, self.namespace)}/exec?{query}"
        )
        streams = {2: b"", 3: b""}  # standard error, and the outcome
        try:
            with closing(create_websocket(self._configuration, url, self._headers())) as socket:
                socket.settimeout(120)
                for start in range(0, len(stdin), _FRAME_BYTES):
                    socket.send_binary(b"\0" + stdin[start : start + _FRAME_BYTES])
                while (frame := socket.recv_data())[0] != ABNF.OPCODE_CLOSE:
                    channel, data = frame[1][0], frame[1][1:]
                    if channel == 1:
                        yield data
                    elif channel in streams:
                        streams[channel] += data
        except (OSError, WebSocketException) as error:
            if status := getattr(error, "status_code", None):
                message = _message(status, getattr(error, "resp_body", None) or b"")
                raise RefusalError(status, f"cannot exec in the pod {name}: {message}") from error
            streams[2] += str(error).encode()
        if b'"Success"' not in streams[3]:
            problem = (streams[2] or streams[3]).decode(errors="replace").strip().rpartition("\n")[2]
            raise ClusterError(f"reading through the pod {name} failed: {problem}")


@contextmanager
def _unless_status(*statuses: int) -> Iterator[None]:
    """Ends the block quietly if the server answers with one of these statuses."""
    try:
        yield
    except RefusalError as refusal:
        if refusal.status not in statuses:
            raise


def _message(status: int, body: bytes) -> str:
    if status == 401:
        return "the cluster does not accept your credentials. Log in again; `kubectl auth whoami` should work"
    try:
        return str(json.loads(body)["message"])
    except (ValueError, LookupError, TypeError):
        return f"HTTP {status} {body[:200].decode(errors='replace').strip()}"


def _load(configuration: Any, context: str | None) -> tuple[str | None, str]:
    """Loads the kubeconfig into `configuration`, and returns the context's name and its namespace."""
    import yaml
    from kubernetes import config

    files = os.environ.get("KUBECONFIG") or "~/.kube/config"
    has_file = any(os.path.exists(os.path.expanduser(file)) for file in files.split(os.pathsep))
    try:
        if not has_file and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(client_configuration=configuration)
            with open(_OWN_NAMESPACE, encoding="utf-8") as file:
                return None, file.read().strip()
        merger = config.kube_config.KubeConfigMerger(files)
        contexts = (
            {entry["name"]: entry["context"] for entry in merger.config["contexts"]} if has_file else {}
        )
        if context and contexts and context not in contexts:
            raise ClusterError(
                f"cluster.context: {files} has no context {context}. {suggest(context, contexts)}"
            )
        config.load_kube_config(files, context, configuration)
        context = context or merger.config["current-context"]
        return context, contexts[context].safe_get("namespace") or "default"
    except (config.ConfigException, yaml.YAMLError, OSError, TypeError) as error:
        # YAML's own message would quote the file, which holds credentials.
        problem = "it is not valid YAML" if isinstance(error, yaml.YAMLError) else error
        raise ClusterError(
            f"no cluster to talk to in {files}: {problem if has_file else 'there is no such file'}. "
            "Set KUBECONFIG or cluster.context; dry_run=true needs no cluster."
        ) from error
