"""Lists the kinds that `cluster.kind` offers."""

from launcher.clusters.k8s.kinds.base import Kind
from launcher.clusters.k8s.kinds.job import IndexedJob
from launcher.clusters.k8s.kinds.jobset import JobSet
from launcher.clusters.k8s.kinds.pytorchjob import PyTorchJob
from launcher.clusters.k8s.kinds.rayjob import RayJob
from launcher.clusters.k8s.kinds.trainjob import TrainJob
from launcher.clusters.k8s.names import Resource
from launcher.clusters.k8s.settings import is_object_name

KINDS: dict[str, Kind] = {
    kind.resource.kind: kind for kind in (IndexedJob(), PyTorchJob(), TrainJob(), JobSet(), RayJob())
}


def parse_job_id(job_id: str) -> tuple[Resource, str] | None:
    """Parses a Job's name or `kind/name`, and returns None for anything else."""
    prefix, _, name = job_id.rpartition("/")
    kind = next((kind for title, kind in KINDS.items() if title.lower() == (prefix.lower() or "job")), None)
    return (kind.resource, name) if kind and is_object_name(name) else None
