"""Runs a stage as a PyTorchJob of Kubeflow's Training Operator: one master, and workers."""

from launcher.bootstrap.k8s.start import FIRST_RANK
from launcher.bootstrap.k8s.turns import Object
from launcher.clusters.k8s.kinds.base import Kind, Workload
from launcher.clusters.k8s.merging import merged
from launcher.clusters.k8s.names import Resource, without_empty
from launcher.clusters.k8s.pods import PORT

_INDEX, _TYPE = "training.kubeflow.org/replica-index", "training.kubeflow.org/replica-type"


class PyTorchJob(Kind):
    resource = Resource("kubeflow.org/v1", "PyTorchJob")

    def objects(self, workload: Workload) -> list[Object]:
        job = workload.job
        replicas = {"Master": _replicas(workload, 0, 1)}
        if job.nodes > 1:
            replicas["Worker"] = _replicas(workload, 1, job.nodes - 1)
        policy = {
            "cleanPodPolicy": workload.settings.cleanPodPolicy or "Running",
            "activeDeadlineSeconds": job.time_limit,
            "backoffLimit": (workload.max_restarts + 1) * job.nodes,
        }
        spec = {
            "nprocPerNode": str(job.processes_per_node),
            "runPolicy": without_empty(policy),
            "pytorchReplicaSpecs": replicas,
        }
        return [self.resource.new(workload.metadata, spec=spec)]

    def pod_template(self, stage: Object) -> Object:
        return dict(stage["spec"]["pytorchReplicaSpecs"]["Master"]["template"])

    def suspension(self, suspended: bool) -> Object:
        return {"spec": {"runPolicy": {"suspend": suspended}}}

    def node_of(self, pod: Object) -> int:
        labels = pod["metadata"]["labels"]
        return int(labels.get(_INDEX, 0)) + int(labels.get(_TYPE) == "worker")


def _replicas(workload: Workload, first_rank: int, count: int) -> Object:
    template = workload.template(f"{workload.name}-master-0", f"metadata.labels['{_INDEX}']")
    own = {
        "env": [{"name": FIRST_RANK, "value": str(first_rank)}],
        "ports": [{"name": "pytorchjob-port", "containerPort": PORT}],
    }
    # The operator knows its container and its port by these names.
    main, *others = template["spec"]["containers"]
    template["spec"]["containers"] = [merged(main, own | {"name": "pytorch"}), *others]
    return {
        "replicas": count,
        "restartPolicy": workload.settings.restartPolicy or "ExitCode",
        "template": template,
    }
