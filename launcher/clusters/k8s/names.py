"""Names and labels a run's objects, and says where the API keeps each kind."""

import hashlib
import re
from dataclasses import dataclass

from launcher.bootstrap.k8s.turns import Object
from launcher.clusters.k8s.settings import QUEUE_LABEL, KubernetesSettings
from launcher.runs.names import dns_label

RUN_LABEL = "recipe-launcher/run"
STAGE_LABEL = "recipe-launcher/stage"

STAGE_FILE = "manifest.yaml"
REFUSAL_FILE = "k8s/refusal.txt"
"""This file says why the run must not be submitted as it is, and is empty if it may be."""
SHARED_PARTS = ("runtime", "files", "secrets", "role", "binding")
"""These manifests in k8s/ are submitted before the stages'."""

# A JobSet's pod is <run>-<stage>-node-0-<index>-<5 characters>, and must fit 63 with a four-digit index.
_LONGEST_RUN, _LONGEST_STAGE = 24, 20


@dataclass(frozen=True)
class Resource:
    api_version: str
    kind: str

    @classmethod
    def of(cls, item: Object) -> "Resource":
        return cls(item["apiVersion"], item["kind"])

    @classmethod
    def locate(cls, item: Object) -> tuple["Resource", str]:
        """Returns an object's kind and name, as `Api.get` and `Api.delete` take them."""
        return cls.of(item), item["metadata"]["name"]

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    @property
    def plural(self) -> str:
        return f"{self.kind.lower()}s"

    def path(self, name: str = "", namespace: str = "{}") -> str:
        root = "apis" if self.group else "api"
        return f"/{root}/{self.api_version}/namespaces/{namespace}/{self.plural}/{name}".rstrip("/")

    def new(self, metadata: Object, **fields: object) -> Object:
        return {"apiVersion": self.api_version, "kind": self.kind, "metadata": metadata, **fields}


POD = Resource("v1", "Pod")
EVENT = Resource("v1", "Event")
SERVICE = Resource("v1", "Service")
SECRET = Resource("v1", "Secret")
CONFIG_MAP = Resource("v1", "ConfigMap")
ACCOUNT = Resource("v1", "ServiceAccount")
JOB = Resource("batch/v1", "Job")
ROLE = Resource("rbac.authorization.k8s.io/v1", "Role")
ROLE_BINDING = Resource("rbac.authorization.k8s.io/v1", "RoleBinding")


@dataclass(frozen=True)
class Names:
    run_id: str

    @property
    def run(self) -> str:
        return dns_label(self.run_id, _LONGEST_RUN)

    @property
    def selector(self) -> str:
        return f"{RUN_LABEL}={self.run}"

    def of(self, part: str) -> str:
        """Returns the object name of a stage, or of `sequencer`, `runtime`, `files` or `secrets`."""
        label = re.sub(r"[^a-z0-9]+", "-", part.lower()).strip("-")
        if not 0 < len(label) <= _LONGEST_STAGE:
            label = label[: _LONGEST_STAGE - 4] + hashlib.sha256(part.encode()).hexdigest()[:4]
        return f"{self.run}-{label}"

    def stage_label(self, part: str) -> str:
        return self.of(part).removeprefix(f"{self.run}-")

    def marks(self, settings: KubernetesSettings, part: str) -> Object:
        """Returns labels and annotations. The queue's label is given only to a stage whose turn has come."""
        labels = {key: value for key, value in settings.custom_labels.items() if key != QUEUE_LABEL}
        labels |= {RUN_LABEL: self.run, STAGE_LABEL: self.stage_label(part)}
        return without_empty({"labels": labels, "annotations": dict(settings.annotations)})

    def metadata(self, settings: KubernetesSettings, part: str) -> Object:
        return without_empty(
            {"name": self.of(part), "namespace": settings.namespace, **self.marks(settings, part)}
        )


def without_empty(fields: Object) -> Object:
    return {key: value for key, value in fields.items() if value not in (None, [], {})}
