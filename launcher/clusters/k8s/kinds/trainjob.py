"""Runs a stage as a Kubeflow TrainJob. The pod belongs to a runtime, of which it may change only some fields."""

from collections.abc import Iterable
from copy import deepcopy

from launcher.bootstrap.k8s.turns import Object
from launcher.clusters.k8s.kinds.base import Kind, Workload
from launcher.clusters.k8s.kinds.jobset import REPLICATED_JOB, first_host
from launcher.clusters.k8s.names import Resource, without_empty
from launcher.clusters.k8s.settings import KubernetesSettings
from validations.errors import Fault

_POD_FIELDS = (
    *("affinity", "imagePullSecrets", "nodeSelector", "schedulingGates", "securityContext"),
    *("serviceAccountName", "terminationGracePeriodSeconds", "tolerations", "volumes"),
)
_TRAINER_FIELDS = {"image": "image", "command": "command", "env": "env", "resources": "resourcesPerNode"}
_CONTAINER_FIELDS = ("securityContext", "volumeMounts")


class TrainJob(Kind):
    resource = Resource("trainer.kubeflow.org/v1alpha1", "TrainJob")

    def objects(self, workload: Workload) -> list[Object]:
        job, template = workload.job, deepcopy(workload.template(first_host(workload.name)))
        main = template["spec"]["containers"][0]
        _give_each_mount_a_volume(template["spec"], main)
        container = {"name": REPLICATED_JOB, **{key: main.get(key) for key in _CONTAINER_FIELDS}}
        pod = {key: template["spec"].get(key) for key in _POD_FIELDS} | {
            "containers": [without_empty(container)]
        }
        # The JobSet and the Job that the operator makes need the queue's label too.
        labelled = {"metadata": {"labels": template["metadata"]["labels"]}}
        patch = {"spec": {"template": {"metadata": template["metadata"], "spec": without_empty(pod)}}}
        jobs = [{"name": REPLICATED_JOB, "template": labelled | patch}]
        runtime = {"template": labelled | {"spec": {"replicatedJobs": jobs}}}
        trainer = {theirs: main.get(ours) for ours, theirs in _TRAINER_FIELDS.items()}
        spec = {
            "runtimeRef": {"name": workload.settings.training_runtime},
            "activeDeadlineSeconds": job.time_limit,
            "trainer": without_empty({"numNodes": job.nodes, **trainer}),
            "runtimePatches": [{"manager": "recipe-launcher/pod", "trainingRuntimeSpec": runtime}],
        }
        return [self.resource.new(workload.metadata, spec=without_empty(spec))]

    def pod_template(self, stage: Object) -> Object:
        jobs = stage["spec"]["runtimePatches"][0]["trainingRuntimeSpec"]["template"]["spec"]["replicatedJobs"]
        template, trainer = jobs[0]["template"]["spec"]["template"], stage["spec"]["trainer"]
        own = without_empty({ours: trainer.get(theirs) for ours, theirs in _TRAINER_FIELDS.items()})
        spec = template["spec"] | {
            "containers": [template["spec"]["containers"][0] | own],
            "restartPolicy": "Never",
        }
        return {"metadata": template["metadata"], "spec": spec}

    def check(self, settings: KubernetesSettings) -> Iterable[Fault]:
        keys = [
            key
            for key in ("priority_class_name", "pullPolicy", "restartPolicy", "cleanPodPolicy")
            if getattr(settings, key)
        ]
        keys += [f"pod_patch.{key}" for key in settings.pod_patch if key not in (*_POD_FIELDS, "containers")]
        for container in settings.pod_patch.get("containers") or ():
            allowed = ("name", *_TRAINER_FIELDS, *_CONTAINER_FIELDS) if container["name"] == "main" else ()
            keys += [f"pod_patch.containers.{key}" for key in container if key not in allowed]
        cure = (
            "Remove it and set it in the runtime (cluster.training_runtime), or choose another cluster.kind"
        )
        return [Fault(f"cluster.{key}", "a TrainJob cannot set this", cure) for key in keys]


def _give_each_mount_a_volume(pod: Object, container: Object) -> None:
    """A TrainJob's mounts must differ in name."""
    volumes, seen = {volume["name"]: volume for volume in pod["volumes"]}, set()
    for number, mount in enumerate(container["volumeMounts"]):
        if (name := mount["name"]) in seen and name in volumes:
            mount["name"] = f"{name[:56]}-{number}"
            pod["volumes"].append({**volumes[name], "name": mount["name"]})
        seen.add(name)
