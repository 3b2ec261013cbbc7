"""Runs a stage as a RayJob of KubeRay, which starts Ray on the pods. Its entry point then starts an agent on each."""

import json
import shlex
from collections.abc import Iterable
from copy import deepcopy

from launcher.bootstrap.k8s import start
from launcher.bootstrap.k8s.turns import Object
from launcher.bootstrap.ray.layout import GANG_VARIABLE
from launcher.clusters.image import DEFAULT_IMAGE
from launcher.clusters.k8s.kinds.base import Kind, Workload
from launcher.clusters.k8s.names import Resource, without_empty
from launcher.clusters.k8s.pods import literal
from launcher.clusters.k8s.settings import KubernetesSettings
from launcher.clusters.k8s.storage import ADD_A_CLAIM, Storage
from launcher.clusters.ray.resources import devices_of
from validations.errors import Fault

_ENTRY_MODULE = "launcher.bootstrap.ray.kuberay"
_OLDEST_RAY = "2.53.0"
"""Told of an older version, KubeRay probes the pods with wget, which many images lack."""


class RayJob(Kind):
    resource = Resource("ray.io/v1", "RayJob")
    knows_ranks = False

    def objects(self, workload: Workload) -> list[Object]:
        job, pod = workload.job, deepcopy(workload.pod_spec)
        main = pod["containers"][0]
        # The container's command is left to KubeRay. Nothing expands `$` in an entry point.
        python, flag, code, *folders = (word.replace("$$", "$") for word in main.pop("command"))
        gang = {
            "nodes": job.nodes,
            "bundle": {"CPU": 1, **devices_of(job)},
            "max_restarts": workload.max_restarts,
        }
        main["env"].append({"name": GANG_VARIABLE, "value": json.dumps(gang)})
        group = {"rayStartParams": {}, "template": {"metadata": workload.pod_metadata, "spec": pod}}
        count = dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), job.nodes - 1)
        cluster = {
            "rayVersion": _OLDEST_RAY,
            "authOptions": {"mode": "token"},
            "headGroupSpec": group,
            "workerGroupSpecs": [{"groupName": "workers", **count, **group}] if job.nodes > 1 else [],
        }
        spec = {
            "entrypoint": shlex.join([python, flag, code.replace(start.__name__, _ENTRY_MODULE), *folders]),
            "submissionMode": "HTTPMode",
            "shutdownAfterJobFinishes": True,
            "rayClusterSpec": without_empty(cluster),
        }
        return [self.resource.new(workload.metadata, spec=spec)]

    def pod_template(self, stage: Object) -> Object:
        template: Object = deepcopy(stage["spec"]["rayClusterSpec"]["headGroupSpec"]["template"])
        template["spec"]["containers"][0]["command"] = list(
            map(literal, shlex.split(stage["spec"]["entrypoint"]))
        )
        return template

    def node_of(self, pod: Object) -> int:
        """Returns only a rough rank: ranks are given out once Ray is up, and logs are read from the volume."""
        return int(pod["metadata"]["labels"].get("ray.io/node-type") == "worker")

    def check(self, settings: KubernetesSettings) -> Iterable[Fault]:
        for key in ("restartPolicy", "cleanPodPolicy"):
            if getattr(settings, key):
                yield Fault(f"cluster.{key}", "KubeRay decides this for a RayJob", "Remove it")

    def check_storage(self, storage: Storage) -> Iterable[Fault]:
        if not storage.lasts:
            problem = "a RayJob's pods are removed at its end, and no volume holds the results"
            yield Fault("cluster.persistent_volume_claims", problem, f"Add {ADD_A_CLAIM}")
        if storage.plan.jobs[0].container == DEFAULT_IMAGE:
            cure = "Name an image that has ray[default] and the stages' packages"
            yield Fault("container", "KubeRay needs Ray in the image, and the default one has none", cure)
