"""Reads from a stage's object whether it has had its turn, and how it ended, for the sequencer and the launcher."""

from __future__ import annotations

from typing import Any

Object = dict[str, Any]

TURN = "recipe-launcher/turn"
"""This annotation is absent from an object that waits for nothing."""
WAITING, RELEASED, SKIPPED = "waiting", "released", "skipped"
SKIPPED_BECAUSE = "recipe-launcher/skipped-because"
HUB_REFUSED = "recipe-launcher/hub-refused"
"""This annotation marks a stage that is skipped because the hub has refused the prefetch Job."""
SUCCESSES = "recipe-launcher/successes"
"""This annotation of a waiting stage lists those that it waits for which have succeeded."""
HELD_BY = "recipe-launcher/held-by"
"""This annotation names the sequencer of the sweep that the stage was submitted with."""

EXIT_REPLACE_ME = 143
"""A pod that was terminated exits with this. Operators retry only after statuses above 127."""
EXIT_FAULTY_NODE = 200
"""A pod exits with this to be replaced on another node, since its own has a hardware fault."""
EXIT_REFUSED = 78
"""The prefetch pod exits with this if the stages would be refused too."""

_ENDINGS = ("Complete", "Completed", "Succeeded", "Failed")


def turn(stage: Object) -> str:
    return str(stage["metadata"].get("annotations", {}).get(TURN, RELEASED))


def holder(stage: Object) -> str | None:
    name: str | None = stage["metadata"].get("annotations", {}).get(HELD_BY)
    return name


def ending(stage: Object) -> Object | None:
    """Returns the condition that says that the stage is over, if it has one."""
    status = stage.get("status") or {}
    # A RayJob has no conditions, and counts as `Complete` also when its Ray job was stopped.
    if status.get("jobDeploymentStatus") in ("Complete", "Failed", "ValidationFailed"):
        verdict = "Complete" if status.get("jobStatus") == "SUCCEEDED" else "Failed"
        return {"type": verdict, "message": status.get("message", "").strip().rpartition("\n")[2]}
    conditions = status.get("conditions") or ()
    return next((c for c in conditions if c["type"] in _ENDINGS and c["status"] == "True"), None)


def is_over(stage: Object) -> bool:
    return turn(stage) == SKIPPED or ending(stage) is not None


def succeeded(stage: Object) -> bool:
    condition = ending(stage)
    return condition is not None and condition["type"] != "Failed"


def was_refused(prefetch: Object) -> bool:
    return (ending(prefetch) or {}).get("reason") == "PodFailurePolicy"


def left_a_faulty_node(pod: Object) -> bool:
    states = (container["state"] for container in pod["status"].get("containerStatuses", ()))
    return any(state.get("terminated", {}).get("exitCode") == EXIT_FAULTY_NODE for state in states)


def leave_message(text: str) -> None:
    """Writes the termination message, which Kubernetes keeps in the pod's status."""
    try:
        with open("/dev/termination-log", "w", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        print(f"[launcher] cannot leave a termination message: {error}", flush=True)
