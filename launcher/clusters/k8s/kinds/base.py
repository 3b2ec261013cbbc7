"""Defines what a kind of Kubernetes object must provide to serve as a stage."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from launcher.bootstrap.k8s.start import POD_INDEX
from launcher.bootstrap.k8s.turns import TURN, WAITING, Object
from launcher.clusters.k8s.kueue import NO_SUCH_QUEUE
from launcher.clusters.k8s.merging import merged
from launcher.clusters.k8s.names import Resource
from launcher.clusters.k8s.settings import QUEUE_LABEL, KubernetesSettings
from launcher.clusters.k8s.storage import Storage
from launcher.plan import Job
from validations.errors import Fault

COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"
_KEPT_SECONDS = 300
"""With cleanPodPolicy=All an object stays this long, so that whoever waits for it can see how it ended."""


@dataclass(frozen=True)
class Workload:
    """Holds one stage's pod and metadata, which a kind wraps in its own object."""

    settings: KubernetesSettings
    job: Job
    max_restarts: int
    metadata: Object
    pod_metadata: Object
    pod_spec: Object

    @property
    def name(self) -> str:
        return str(self.metadata["name"])

    def template(self, first_host: str, index: str = f"metadata.annotations['{COMPLETION_INDEX}']") -> Object:
        """Returns the pod template, with node 0's address and the field that holds the pod's own index."""
        env = [
            {"name": "MASTER_ADDR", "value": first_host if self.job.nodes > 1 else "127.0.0.1"},
            {"name": POD_INDEX, "valueFrom": {"fieldRef": {"fieldPath": index}}},
        ]
        spec = merged(self.pod_spec, {"containers": [{"name": "main", "env": env}]})
        return {"metadata": self.pod_metadata, "spec": spec}


def seconds_to_live(settings: KubernetesSettings) -> int | None:
    return _KEPT_SECONDS if settings.cleanPodPolicy == "All" else None


class Kind(ABC):
    resource: ClassVar[Resource]
    knows_ranks: ClassVar[bool] = True
    """This says whether `node_of` is exact."""
    pauses_before_replacing: ClassVar[bool] = False
    """This says whether a pod that leaves is kept, and replaced for free after a pause, as by a Job of our own spec."""

    @abstractmethod
    def objects(self, workload: Workload) -> list[Object]:
        """Returns the objects that a stage needs. Its own comes last."""

    @abstractmethod
    def pod_template(self, stage: Object) -> Object:
        """Returns node 0's pod template, from what `objects` made."""

    def suspension(self, suspended: bool) -> Object:
        return {"spec": {"suspend": suspended}}

    def held(self, stage: Object) -> Object:
        """Returns the stage's object as it waits for its turn."""
        metadata: Object = {"annotations": {TURN: WAITING}}
        if QUEUE_LABEL in stage["metadata"]["labels"]:
            metadata["labels"] = {QUEUE_LABEL: NO_SUCH_QUEUE}
        return dict(merged(stage, self.suspension(True) | {"metadata": metadata}))

    def node_of(self, pod: Object) -> int:
        return int(pod["metadata"].get("annotations", {}).get(COMPLETION_INDEX, 0))

    def check(self, settings: KubernetesSettings) -> Iterable[Fault]:
        return ()

    def check_storage(self, storage: Storage) -> Iterable[Fault]:
        return ()

    def job_id(self, name: str) -> str:
        """Returns the object's name as kubectl takes it."""
        return f"{self.resource.kind.lower()}/{name}"
