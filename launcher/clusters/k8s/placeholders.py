"""Builds the Job that a sequencer places on a faulty node, and the rule by which the stages' pods avoid it."""

from launcher.agent import contract
from launcher.bootstrap.k8s.turns import Object
from launcher.clusters.k8s.kinds import KINDS
from launcher.clusters.k8s.names import JOB, PLACEHOLDER, POD, RUN_LABEL, STAGE_LABEL, Names
from launcher.clusters.k8s.pods import Pods, accelerator
from launcher.clusters.k8s.storage import Storage
from launcher.plan import Job

_MOST_NODES = 8
_MOST_SECONDS = 600
"""If no other node has taken the pod by then, it may go back to the faulty one."""
_FAULTY_NODE_FILE = "/dev/shm/launcher-faulty-node"
"""Each pod has its own."""


def moves(storage: Storage, job: Job) -> bool:
    """Returns whether a pod of this stage leaves a faulty node. Without a volume, its work would stay behind."""
    settings = storage.settings
    is_replaced = KINDS[settings.kind].pauses_before_replacing and settings.restartPolicy != "OnFailure"
    return bool(is_replaced and storage.lasts and accelerator(job) and storage.plan.max_restarts)


def is_watched(storage: Storage) -> bool:
    return any(moves(storage, job) for job in storage.plan.to_run)


def job_names(owner: Names) -> list[str]:
    return [f"{owner.of_part(PLACEHOLDER)}-{number + 1}" for number in range(_MOST_NODES)]


def for_stage(storage: Storage, job: Job) -> Object:
    """Returns what a stage's pod needs to leave a faulty node, and to avoid its run's and its sweep's placeholders."""
    if not moves(storage, job):
        return {}
    owners = [Names(name).run for name in (storage.plan.run_id, storage.plan.sweep) if name]
    selector = {
        "matchLabels": {STAGE_LABEL: PLACEHOLDER},
        "matchExpressions": [{"key": RUN_LABEL, "operator": "In", "values": owners}],
    }
    term = {"labelSelector": selector, "topologyKey": "kubernetes.io/hostname"}
    variable = {"name": contract.FAULTY_NODE_FILE, "value": _FAULTY_NODE_FILE}
    return {
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}},
        "containers": [{"name": "main", "env": [variable]}],
    }


def spec(pods: Pods) -> Object:
    """Returns what bootstrap/k8s/placeholders.py takes. `pods` are those of the sequencer's run or sweep."""
    settings, owner = pods.settings, pods.names
    # The other pods must still be waiting when the faulty node is free again.
    seconds = max(1, min(_MOST_SECONDS, settings.rejoin_timeout // 2))
    job = {
        "backoffLimit": 0,
        "activeDeadlineSeconds": seconds,
        "ttlSecondsAfterFinished": 0,
        "template": {
            "metadata": owner.marks(settings, PLACEHOLDER),
            "spec": pods.placeholder(seconds),
        },
    }
    return {
        "job": JOB.new(owner.metadata(settings, PLACEHOLDER), spec=job),
        "paths": list(map(JOB.path, job_names(owner))),
        "pods": POD.path(),
        "run_label": RUN_LABEL,
    }
