"""Builds the CPU Job that fills the hub's cache before any stage holds an accelerator."""

from typing import Any

from launcher.bootstrap.k8s import turns
from launcher.bootstrap.k8s.turns import Object
from launcher.clusters.k8s import names
from launcher.clusters.k8s.kinds import KINDS
from launcher.clusters.k8s.kinds.base import seconds_to_live
from launcher.clusters.k8s.kinds.job import failure_policy
from launcher.clusters.k8s.names import PREFETCH, without_empty
from launcher.clusters.k8s.pods import Pods, accelerator
from launcher.clusters.k8s.storage import Storage
from launcher.clusters.prefetch_list import prefetch_list

_MOST_SECONDS = 4 * 3600
"""After this the stages start, and fetch what is left themselves."""


def wanted(storage: Storage) -> dict[str, Any] | None:
    """Returns the contents of prefetch.json, or None if the run fetches nothing ahead."""
    settings, plan = storage.settings, storage.plan
    spares_accelerators = any(job.hub and accelerator(job) for job in plan.to_run)
    if not (settings.prefetch and storage.lasts and spares_accelerators):
        return None
    listed = prefetch_list(plan, plan.to_run)
    # Only the stages have the init containers, and one may bring a token.
    listed["doubts_access"] |= bool(settings.pod_patch.get("initContainers"))
    cache = listed["env"].get("HF_HUB_CACHE") or listed["env"].get("HF_HOME") or storage.results_dir
    return listed if listed["hub"] and storage.volume_of(cache) in storage.shared_volumes else None


def job(pods: Pods) -> Object:
    """Returns the Job as it waits for the sequencer. Only a refusal fails it by its pod failure policy."""
    settings = pods.settings
    spec = {
        "backoffLimit": 0,
        "podFailurePolicy": failure_policy([turns.EXIT_REFUSED]),
        "activeDeadlineSeconds": _MOST_SECONDS,
        "ttlSecondsAfterFinished": seconds_to_live(settings),
        "template": {"metadata": pods.names.marks(settings, PREFETCH), "spec": pods.prefetch()},
    }
    return KINDS["Job"].held(names.JOB.new(pods.names.metadata(settings, PREFETCH), spec=without_empty(spec)))
