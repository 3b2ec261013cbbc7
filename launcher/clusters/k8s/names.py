"""Names and labels a run's objects, and says where the API keeps each kind."""

import hashlib
import re
from dataclasses import dataclass

from launcher.bootstrap.k8s.turns import Object
from launcher.clusters.k8s.settings import QUEUE_LABEL, KubernetesSettings
from launcher.runs.names import dns_label

RUN_LABEL = "recipe-launcher/run"
STAGE_LABEL = "recipe-launcher/stage"

_KUEUE = "kueue.x-k8s.io/"

STAGE_FILE = "manifest.yaml"
REFUSAL_FILE = "k8s/refusal.txt"
"""This file says why the run must not be submitted as it is, and is empty if it may be."""
SWEEP_FILE = "k8s/chains.json"
"""This file in a sweep's folder is what its sequencer is told."""
OWN_PARTS = ("runtime", "files", "secrets")
"""These manifests in k8s/ are submitted before the stages'."""
ACCESS_PARTS = ("role", "binding")
"""These give the sequencer its rights."""
SHARED_PARTS = (*OWN_PARTS, *ACCESS_PARTS)
SEQUENCER, READER, PREFETCH = "sequencer", "reader", "prefetch"
PLACEHOLDER = "faulty-node-placeholder"
"""This is longer than any stage's label."""
HELPERS = (SEQUENCER, READER, PREFETCH, PLACEHOLDER)
"""These labels mark our pods that are no stage's."""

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
CLAIM = Resource("v1", "PersistentVolumeClaim")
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

    def of(self, stage: str) -> str:
        return self.of_part(stage_label(stage))

    def of_part(self, label: str) -> str:
        """Returns the object name of `sequencer`, `runtime`, `files` or `secrets`, or of a stage by its label."""
        return f"{self.run}-{label}"

    def marks(self, settings: KubernetesSettings, label: str) -> Object:
        """Returns labels and annotations. A site may refuse any Job or pod that names no queue."""
        labels, annotations = dict(settings.custom_labels), dict(settings.annotations)
        if label in HELPERS:
            # A time limit or a topology that is meant for the stages would leave these suspended.
            labels.pop(f"{_KUEUE}max-exec-time-seconds", None)
            annotations = {key: value for key, value in annotations.items() if not key.startswith(_KUEUE)}
        labels |= without_empty({QUEUE_LABEL: settings.queue, RUN_LABEL: self.run, STAGE_LABEL: label})
        return without_empty({"labels": labels, "annotations": annotations})

    def metadata(self, settings: KubernetesSettings, label: str) -> Object:
        return without_empty(
            {"name": self.of_part(label), "namespace": settings.namespace, **self.marks(settings, label)}
        )


def stage_label(stage: str) -> str:
    """Returns the stage's part of its objects' names. One that another stage or our own pods could have gets a hash."""
    label = re.sub(r"[^a-z0-9]+", "-", stage.lower()).strip("-")
    is_ambiguous = "__" in stage or stage.endswith("_") or label in HELPERS
    if is_ambiguous or not 0 < len(label) <= _LONGEST_STAGE:
        return label[: _LONGEST_STAGE - 4] + hashlib.sha256(stage.encode()).hexdigest()[:4]
    return label


def is_sequencer(item: Object) -> bool:
    return bool(item["metadata"].get("labels", {}).get(STAGE_LABEL) == SEQUENCER)


def is_prefetch(item: Object) -> bool:
    return bool(item["metadata"].get("labels", {}).get(STAGE_LABEL) == PREFETCH)


def is_placeholder(item: Object) -> bool:
    return bool(item["metadata"].get("labels", {}).get(STAGE_LABEL) == PLACEHOLDER)


def without_empty(fields: Object) -> Object:
    return {key: value for key, value in fields.items() if value not in (None, [], {})}
