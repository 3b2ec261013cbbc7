"""Runs a stage as a PyTorchJob of Kubeflow's Training Operator, with workers alone.

Given a master, the operator adds an init container to each worker, which restricted pod security denies.
"""

from launcher.bootstrap.k8s.turns import Object
from launcher.clusters.k8s.kinds.base import Kind, Workload
from launcher.clusters.k8s.merging import merged
from launcher.clusters.k8s.names import Resource, without_empty
from launcher.clusters.k8s.pods import PORT

_INDEX = "training.kubeflow.org/replica-index"


class PyTorchJob(Kind):
    resource = Resource("kubeflow.org/v1", "PyTorchJob")

    def objects(self, workload: Workload) -> list[Object]:
        job = workload.job
        policy = {
            "cleanPodPolicy": workload.settings.cleanPodPolicy or "Running",
            "activeDeadlineSeconds": job.time_limit,
            "backoffLimit": (workload.max_restarts + 1) * job.nodes,
        }
        spec = {
            "nprocPerNode": str(job.processes_per_node),
            "runPolicy": without_empty(policy),
            "pytorchReplicaSpecs": {"Worker": _workers(workload)},
        }
        return [self.resource.new(workload.metadata, spec=spec)]

    def pod_template(self, stage: Object) -> Object:
        first, *_ = stage["spec"]["pytorchReplicaSpecs"].values()
        return dict(first["template"])

    def suspension(self, suspended: bool) -> Object:
        return {"spec": {"runPolicy": {"suspend": suspended}}}

    def node_of(self, pod: Object) -> int:
        return int(pod["metadata"]["labels"].get(_INDEX, 0))


def _workers(workload: Workload) -> Object:
    template = workload.template(f"{workload.name}-worker-0", f"metadata.labels['{_INDEX}']")
    # The operator knows its container and its port by these names.
    own = {"name": "pytorch", "ports": [{"name": "pytorchjob-port", "containerPort": PORT}]}
    main, *others = template["spec"]["containers"]
    template["spec"]["containers"] = [merged(main, own), *others]
    return {
        "replicas": workload.job.nodes,
        "restartPolicy": workload.settings.restartPolicy or "ExitCode",
        "template": template,
    }
