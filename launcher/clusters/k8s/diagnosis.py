"""Says why a pod is stuck or died. Its Job shows none of this."""

from collections.abc import Callable

from launcher.bootstrap.k8s.start import OUT_OF_MEMORY
from launcher.bootstrap.k8s.turns import Object, left_a_faulty_node
from launcher.clusters.k8s.names import PLACEHOLDER

Warnings = Callable[[Object], list[Object]]
"""Such a function returns an object's warning events, oldest first."""

_ON_ITS_WAY = ("ContainerCreating", "PodInitializing")
_CURES = {
    "Image": "Check `container` and cluster.image_pull_secrets",
    "persistentvolumeclaim": "Check cluster.persistent_volume_claims",
    "pod anti-affinity": f"If a Job *-{PLACEHOLDER}-* holds a node, delete it to use that one again",
    "Insufficient": "It waits for room; if no node is that large, ask for less or change instance_type",
    "affinity": "Check cluster.label_selector",
    "taint": "See cluster.tolerations",
    "executable file not found": "Set `python` to the image's interpreter",
}


def _states(pod: Object) -> list[Object]:
    status = pod["status"]
    return [
        c["state"] for c in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    ]


def is_running(pod: Object) -> bool:
    return pod["status"]["phase"] == "Running" and any("running" in state for state in _states(pod))


def is_yet_to_start(pod: Object) -> bool:
    """A pod keeps its phase until its sandbox has stopped, so a short one is still Pending when its work is done."""
    statuses = pod["status"].get("containerStatuses", ())
    return pod["status"]["phase"] == "Pending" and not any("terminated" in c["state"] for c in statuses)


def terminations(pod: Object) -> list[Object]:
    statuses = pod["status"].get("containerStatuses", ())
    return list(
        filter(None, (c["state"].get("terminated") or c["lastState"].get("terminated") for c in statuses))
    )


def _with_cure(problem: str) -> str:
    cure = next((cure for sign, cure in _CURES.items() if sign in problem), None)
    return f"{problem.rstrip('. ')}. {cure}" if cure else problem


def diagnose_pending(warnings: Warnings, pod: Object) -> str:
    """Returns what keeps a pod from starting, if anything does."""
    for condition in pod["status"].get("conditions", ()):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            why = condition.get("message", "").partition(" preemption:")[0].partition(" no new claims")[0]
            return _with_cure(f"no node takes it: {why}")
    for waiting in filter(None, (state.get("waiting") for state in _states(pod))):
        if waiting.get("reason") not in _ON_ITS_WAY:
            return _with_cure(f"{waiting.get('reason')}: {waiting.get('message', '')}")
    return last_warning(warnings, pod) if is_yet_to_start(pod) else ""


def last_warning(warnings: Warnings, item: Object) -> str:
    """A failed mount, or a pod that could not be made, shows only as an event."""
    events = [event for event in warnings(item) if event["reason"] != "FailedScheduling"]
    return _with_cure(f"{events[-1]['reason']}: {events[-1]['message']}") if events else ""


def diagnose_failure(pod: Object) -> str:
    """Returns why a pod failed, where that was not the agent's verdict."""
    if pod["status"].get("reason") == "Evicted":
        return f"evicted: {pod['status'].get('message', '')}"
    if left_a_faulty_node(pod):
        return f"{pod['spec']['nodeName']} has a hardware fault"
    for end in terminations(pod):
        if end.get("reason") == "OOMKilled":
            return OUT_OF_MEMORY
        message = end.get("message", "").strip()
        if end["exitCode"] and not message.startswith("{"):
            return _with_cure(message.rpartition("\n")[2] or f"its pod exited with status {end['exitCode']}")
    return ""
