"""Keeps a stage out of Kueue's queue until its turn, and reads why Kueue has not admitted an object."""

from contextlib import suppress

from launcher.bootstrap.k8s.turns import Object
from launcher.clusters.errors import RefusalError
from launcher.clusters.k8s.api import Api
from launcher.clusters.k8s.names import Resource
from launcher.clusters.k8s.settings import QUEUE_LABEL

NO_SUCH_QUEUE = "waiting-for-its-turn"
"""A site may refuse an object without a queue, and Kueue would admit one with a real queue at once."""
_OWNER_LABEL = "kueue.x-k8s.io/job-uid"
_GATE = {"name": "kueue.x-k8s.io/admission"}


def versions_of(kind: str) -> list[Resource]:
    return [Resource(f"kueue.x-k8s.io/{version}", kind) for version in ("v1beta2", "v1beta1")]


def is_queued(item: Object) -> bool:
    """Returns whether Kueue is yet to let the object start. It suspends a job, and gates a pod."""
    if QUEUE_LABEL not in item["metadata"].get("labels", {}):
        return False
    spec = item["spec"]
    return bool(spec.get("runPolicy", spec).get("suspend")) or _GATE in spec.get("schedulingGates", ())


def workloads(api: Api, item: Object | None = None) -> dict[str, Object] | None:
    """Returns the Workload of one object or of all, by its owner's uid, or None to a user who may not list them."""
    selector = f"{_OWNER_LABEL}={item['metadata']['uid']}" if item else _OWNER_LABEL
    with suppress(RefusalError):
        lists = (api.find(resource, labelSelector=selector) for resource in versions_of("Workload"))
        return {found["metadata"]["labels"][_OWNER_LABEL]: found for found in next(filter(None, lists), ())}
    return None


def why_queued(item: Object, known: dict[str, Object] | None) -> str:
    waits = f"waits in the queue {item['metadata']['labels'][QUEUE_LABEL]}"
    if known is None:
        return waits
    if not (workload := known.get(item["metadata"]["uid"])):
        return (
            f"{waits}, and has no Workload yet. If that lasts, Kueue does not manage this kind or namespace"
        )
    status = workload.get("status") or {}
    conditions = {(c["type"], c["status"]): c.get("message") for c in status.get("conditions", ())}
    messages = [
        conditions.get(("Evicted", "True")),
        conditions.get(("QuotaReserved", "False")) or conditions.get(("Admitted", "False")),
        *(
            f"the check {check['name']} is {check['state'].lower()}. {check.get('message', '')}".rstrip(". ")
            for check in status.get("admissionChecks", ())
            if check["state"] != "Ready"
        ),
    ]
    # For a moment after its turn has come, a stage's Workload still speaks of the placeholder.
    current = dict.fromkeys(message for message in messages if message and NO_SUCH_QUEUE not in message)
    return f"{waits}: {'; '.join(current)}" if current else waits
