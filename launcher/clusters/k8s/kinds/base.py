"""What a kind of Kubernetes object must say to serve as a stage."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from launcher.bootstrap.k8s.start import POD_INDEX
from launcher.bootstrap.k8s.turns import Object
from launcher.clusters.k8s.merging import merged
from launcher.clusters.k8s.names import Resource
from launcher.clusters.k8s.settings import KubernetesSettings
from launcher.clusters.k8s.storage import Storage
from launcher.plan import Job
from validations.errors import Fault

COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"
_KEPT_SECONDS = 300
"""With cleanPodPolicy=All. Whoever waits for the object must get to see how it ended."""


@dataclass(frozen=True)
class Workload:
    """One stage, ready to be wrapped."""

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
        """The pod, told where node 0 is and which field holds its own index."""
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

    @abstractmethod
    def objects(self, workload: Workload) -> list[Object]:
        """The stage's own object comes last."""

    @abstractmethod
    def pod_template(self, stage: Object) -> Object:
        """Node 0's, from what `objects` made."""

    def suspension(self, suspended: bool) -> Object:
        return {"spec": {"suspend": suspended}}

    def node_of(self, pod: Object) -> int:
        return int(pod["metadata"].get("annotations", {}).get(COMPLETION_INDEX, 0))

    def check(self, settings: KubernetesSettings) -> Iterable[Fault]:
        return ()

    def check_storage(self, storage: Storage) -> Iterable[Fault]:
        return ()

    def job_id(self, name: str) -> str:
        """As kubectl takes it."""
        return f"{self.resource.kind.lower()}/{name}"
