"""Builds the pods' specs: a stage's, and the small ones of the sequencer and the other helpers."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from launcher.agent import contract
from launcher.bootstrap.k8s.turns import Object
from launcher.bundle import PACKAGE
from launcher.clusters.k8s.merging import merged
from launcher.clusters.k8s.names import SEQUENCER, Names, without_empty
from launcher.clusters.k8s.settings import QUEUE_LABEL, KubernetesSettings
from launcher.clusters.k8s.sizing import derived_requests, patched_resources
from launcher.clusters.k8s.storage import Storage, Volume
from launcher.clusters.prefetch_list import secrets_for_fetching
from launcher.plan import Job, Plan
from launcher.settings.kinds import Device

PORT = 29500
PAYLOAD_DIR = "/.launcher"
FIRST_OUTPUT = "[launcher] the pod has started"
"""A stage's pod prints this line first. Output that lacks it has lost its start."""
EFA = "vpc.amazonaws.com/efa"

_USER = 1000
_SMALL = {"requests": {"cpu": "10m", "memory": "64Mi"}, "limits": {"cpu": "1", "memory": "256Mi"}}
_FOR_FETCHING = {"requests": {"cpu": "100m", "memory": "512Mi"}, "limits": {"cpu": "2", "memory": "4Gi"}}


def reader_source() -> str:
    return (PACKAGE / "bootstrap/k8s/reader.py").read_text(encoding="utf-8")


def literal(text: str) -> str:
    """Escapes `$`, since Kubernetes expands `$(NAME)` in commands and variables, and halves `$$`."""
    return text.replace("$", "$$")


def with_small_resources(pod: Object) -> Object:
    """Returns a small pod that names CPUs and memory. In a queue it still requests none of either."""
    is_queued = QUEUE_LABEL in pod["metadata"].get("labels", {})
    size = _SMALL | {"requests": dict.fromkeys(_SMALL["requests"], "0")} if is_queued else _SMALL
    return dict(merged(pod, {"spec": {"containers": [{"name": "main", "resources": size}]}}))


def accelerator(job: Job) -> str | None:
    if job.device is Device.TRAINIUM:
        return "aws.amazon.com/neuron"
    if job.device is Device.GPU:
        return "amd.com/gpu" if job.instance.device_maker.upper() == "AMD" else "nvidia.com/gpu"
    return None


@dataclass(frozen=True)
class Pods:
    storage: Storage

    @property
    def settings(self) -> KubernetesSettings:
        return self.storage.settings

    @property
    def plan(self) -> Plan:
        return self.storage.plan

    @property
    def names(self) -> Names:
        return Names(self.plan.run_id)

    def names_for(self, part: str) -> Names:
        """A sweep's runs share one runtime, which is large for the cluster's store. `resume` brings its own."""
        sweep = self.plan.sweep
        return Names(sweep) if sweep and part == "runtime" and not self.plan.round else self.names

    def stage(self, job: Job) -> Object:
        """Returns a stage's pod spec. Its kind adds where node 0 is, and each pod's index."""
        settings, storage = self.settings, self.storage
        command = self._entry("start", PAYLOAD_DIR, posixpath.join(storage.run_dir, job.name))
        command[2] = f"print('{FIRST_OUTPUT}', flush=True); {command[2]}"
        spec = self._base(command, storage.volumes)
        spec = merged(spec, self._payload(["runtime", "files"], storage.shipped(job)))
        shm = {"medium": "Memory", "sizeLimit": settings.shm_size or f"{job.shared_memory_mib}Mi"}
        spec = merged(spec, self._scratch("shm", "/dev/shm", shm))
        if not storage.lasts:
            spec = merged(spec, self._scratch("results", storage.results_dir, {}))
        container = without_empty({"name": "main", "env": self._env(job), "resources": self.resources(job)})
        own = {
            "containers": [container],
            "terminationGracePeriodSeconds": settings.grace(job.resources.grace),
            "affinity": self._instance_affinity(job),
            "tolerations": _tolerating([job]),
        }
        return dict(merged(merged(spec, without_empty(own)), settings.pod_patch))

    @property
    def _volumes_for_python(self) -> list[Volume]:
        """Leaves out the claims, which may attach to one node only, unless the interpreter may lie there."""
        return [
            volume
            for volume in self.storage.volumes
            if not (volume.has("persistentVolumeClaim") and self.plan.python_is_default)
        ]

    def sequencer(self, argument: str, *parts: str) -> Object:
        spec = self._base(self._entry("sequencer", argument), self._volumes_for_python)
        account = self.settings.sequencer_service_account or self.names.of_part(SEQUENCER)
        own = {"serviceAccountName": account, "automountServiceAccountToken": True}
        patch = self.settings.pod_patch
        # The nodes that are chosen for the stages may all have the accelerator's taint.
        if self.settings.label_selector.required or patch.get("nodeSelector") or patch.get("affinity"):
            spec = merged(spec, without_empty({"tolerations": _tolerating(self.plan.to_run)}))
        return self._small(merged(spec, self._payload(["runtime", *parts], ()))) | own

    def prefetch(self) -> Object:
        """Returns a pod that reaches the hub and the volumes as the stages do, and holds no accelerator."""
        storage, jobs = self.storage, self.plan.to_run
        shared = (volume.path for volume in storage.shared_volumes)
        spec = self._base(self._entry("fetch_ahead", PAYLOAD_DIR, storage.run_dir, *shared), storage.volumes)
        env = [self._secret(name, optional=True) for name in secrets_for_fetching(jobs)]
        own = {"containers": [without_empty({"name": "main", "env": env})], "tolerations": _tolerating(jobs)}
        spec = merged(merged(spec, self._payload(["runtime", "files"], ())), own)
        return self._small(spec, _FOR_FETCHING, also_kept=("env", "envFrom"))

    def placeholder(self, seconds: int) -> Object:
        command = [self.plan.python, "-c", f"import time; time.sleep({seconds})"]
        spec = merged(
            self._base(command, self._volumes_for_python), {"tolerations": _tolerating(self.plan.to_run)}
        )
        return self._small(spec) | {"terminationGracePeriodSeconds": 1}

    def reader(self) -> Object:
        command = [self.plan.python, "-c", reader_source(), "idle", self.storage.run_dir]
        return self._small(self._base(command, self.storage.volumes)) | {"terminationGracePeriodSeconds": 0}

    def _small(self, spec: Object, size: Object = _SMALL, also_kept: Sequence[str] = ()) -> Object:
        """Takes from pod_patch what gives access to nodes and volumes, and nothing that would slow or grow it."""
        patch = {k: v for k, v in self.settings.pod_patch.items() if k not in _FOR_STAGES_ONLY}
        for container in self.settings.pod_patch.get("containers") or ():
            if container["name"] == "main":
                kept = ("name", "volumeMounts", "securityContext", *also_kept)
                patch["containers"] = [{key: container[key] for key in kept if key in container}]
        container = without_empty({"name": "main", "resources": self._small_resources(size)})
        return dict(merged(merged(spec, patch), {"containers": [container]}))

    def _small_resources(self, size: Object) -> Object:
        """Takes none of a queue's quota, for which the stage that the sequencer waits for might then wait.

        It names only what the stages name: a queue refuses a resource that it lacks, and a ResourceQuota
        refuses a pod that leaves one out.
        """
        if not self.settings.queue:
            return size
        asked = set(self.resources(self.plan.jobs[0]).get("requests", {})) | patched_resources(self.settings)
        limits = {name: amount for name, amount in size["limits"].items() if name in asked}
        return without_empty({"requests": dict.fromkeys(limits, "0"), "limits": limits})

    def _entry(self, module: str, *arguments: str) -> list[str]:
        code = (
            f"import sys; sys.path.insert(0, '{PAYLOAD_DIR}/{contract.RUNTIME_FILE}'); "
            f"from launcher.bootstrap.k8s.{module} import main; main()"
        )
        return [self.plan.python, "-c", code, *arguments]

    def _base(self, command: Sequence[str], volumes: Sequence[Volume]) -> Object:
        settings, own = self.settings, [volume for volume in volumes if volume.source]
        for_pod, for_container = self._security()
        container = {
            "name": "main",
            "image": self.plan.jobs[0].container,
            "imagePullPolicy": settings.pullPolicy,
            "command": [literal(word) for word in command],
            "securityContext": for_container,
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [
                without_empty({"name": v.name, "mountPath": v.path, "readOnly": v.read_only or None})
                for v in own
            ],
        }
        spec = {
            "restartPolicy": "Never",
            "serviceAccountName": settings.service_account_name,
            "priorityClassName": settings.priority_class_name,
            "imagePullSecrets": [{"name": name} for name in settings.image_pull_secrets],
            "securityContext": for_pod,
            "affinity": self._affinity(),
            "tolerations": [without_empty(toleration.with_operator()) for toleration in settings.tolerations],
            "containers": [without_empty(container)],
            "volumes": list({v.name: {"name": v.name, **(v.source or {})} for v in own}.values()),
        }
        return dict(merged(without_empty(spec), self._scratch("tmp", "/tmp", {})))

    def _security(self) -> tuple[Object, Object]:
        """A node's folders rule `restricted` out anyway, and are mostly root's."""
        user = self.settings.run_as_user
        if user is None and any(volume.has("hostPath") for volume in self.storage.volumes):
            return {}, {}
        if user == 0:
            return {"runAsUser": 0}, {}
        user = user or _USER
        for_pod = {
            "runAsNonRoot": True,
            "runAsUser": user,
            "runAsGroup": user,
            "fsGroup": user,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        }
        return for_pod, {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}

    def _scratch(self, name: str, path: str, options: Object) -> Object:
        if any(volume.path == path for volume in self.storage.volumes):
            return {}
        return _mounting({"name": f"launcher-{name}", "emptyDir": options}, [{"mountPath": path}])

    def _payload(self, parts: Sequence[str], shipped: Sequence[Path]) -> Object:
        sources = [{"configMap": {"name": self.names_for(part).of_part(part)}} for part in parts]
        files = [{"mountPath": str(file), "subPath": self.storage.shipped_keys[file]} for file in shipped]
        mounts = [mount | {"readOnly": True} for mount in ({"mountPath": PAYLOAD_DIR}, *files)]
        return _mounting({"name": "launcher-payload", "projected": {"sources": sources}}, mounts)

    def _env(self, job: Job) -> list[Object]:
        values = {
            "NNODES": job.nodes,
            "MASTER_PORT": PORT,
            contract.GRACE_SECONDS: self.settings.grace(job.resources.grace),
            contract.REJOIN_SECONDS: self.settings.rejoin_timeout,
            contract.SHARED_STORAGE: int(self.storage.lasts),
        }
        env: list[Object] = [{"name": name, "value": str(value)} for name, value in values.items()]
        required = (*job.secrets, *([contract.GROUP_SECRET] if job.nodes > 1 else []))
        return env + [self._secret(name, name not in required) for name in (*required, *job.optional_secrets)]

    def _secret(self, name: str, optional: bool) -> Object:
        source = {"name": self.names.of_part("secrets"), "key": name, "optional": optional}
        return {"name": name, "valueFrom": {"secretKeyRef": source}}

    def resources(self, job: Job) -> Object:
        limits: Object = {"memory": self.settings.memory}
        if name := accelerator(job):
            instance, devices = job.instance, job.devices_per_node
            limits[name] = str(devices)
            if instance.efa_interfaces and job.nodes > 1:
                limits[EFA] = str(max(1, instance.efa_interfaces * devices // instance.device_count))
        limits = {k: v for k, v in (limits | self.settings.resources).items() if v not in (None, "0")}
        typed = without_empty(limits | without_empty({"cpu": self.settings.cpu}))
        requests = derived_requests(self.settings, job) | typed
        return without_empty({"requests": requests, "limits": limits})

    def _affinity(self) -> Object:
        selector = self.settings.label_selector
        weights = selector.weights or [100] * len(selector.preferred)
        required = [_among(key, values) for key, values in selector.required.items()]
        preferred = [
            {"weight": weight, "preference": {"matchExpressions": [_among(key, values)]}}
            for weight, (key, values) in zip(weights, selector.preferred.items(), strict=True)
        ]
        rules = {
            "requiredDuringSchedulingIgnoredDuringExecution": required
            and {"nodeSelectorTerms": [{"matchExpressions": required}]},
            "preferredDuringSchedulingIgnoredDuringExecution": preferred,
        }
        return without_empty({"nodeAffinity": without_empty(rules)})

    def _instance_affinity(self, job: Job) -> Object:
        """Prefers the instance type without requiring it: an AWS type also stands for the same hardware elsewhere."""
        if not job.instance.on_aws:
            return {}
        among = _among("node.kubernetes.io/instance-type", [job.instance.name, f"ml.{job.instance.name}"])
        rule = {"weight": 100, "preference": {"matchExpressions": [among]}}
        return {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [rule]}}


_FOR_STAGES_ONLY = (
    "containers",
    "initContainers",
    "resourceClaims",
    "resources",
    "schedulerName",
    "schedulingGates",
)


def _tolerating(jobs: Sequence[Job]) -> list[Object]:
    return [{"key": key, "operator": "Exists"} for key in dict.fromkeys(map(accelerator, jobs)) if key]


def _mounting(volume: Object, mounts: Sequence[Object]) -> Object:
    named = [{"name": volume["name"], **mount} for mount in mounts]
    return {"containers": [{"name": "main", "volumeMounts": named}], "volumes": [volume]}


def _among(key: str, values: Sequence[str]) -> Object:
    return {"key": key, "operator": "In", "values": list(values)}
