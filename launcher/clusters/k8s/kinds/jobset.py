"""Runs a stage as a JobSet of one Indexed Job. Its controller adds the Service."""

from launcher.bootstrap.k8s.turns import Object
from launcher.clusters.k8s.kinds.base import Kind, Workload, seconds_to_live
from launcher.clusters.k8s.kinds.job import indexed_spec
from launcher.clusters.k8s.names import Resource, without_empty

REPLICATED_JOB = "node"


def first_host(name: str) -> str:
    return f"{name}-{REPLICATED_JOB}-0-0.{name}"


class JobSet(Kind):
    resource = Resource("jobset.x-k8s.io/v1alpha2", "JobSet")
    pauses_before_replacing = True

    def objects(self, workload: Workload) -> list[Object]:
        job = {
            "metadata": {"labels": workload.pod_metadata["labels"]},
            "spec": indexed_spec(workload, first_host(workload.name)),
        }
        spec = {
            "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
            "ttlSecondsAfterFinished": seconds_to_live(workload.settings),
            "replicatedJobs": [{"name": REPLICATED_JOB, "replicas": 1, "template": job}],
        }
        return [self.resource.new(workload.metadata, spec=without_empty(spec))]

    def pod_template(self, stage: Object) -> Object:
        return dict(stage["spec"]["replicatedJobs"][0]["template"]["spec"]["template"])
