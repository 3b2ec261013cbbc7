"""Turns training jobs and their edges into the definition of a SageMaker Pipeline."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from launcher.agent.graph import direct_edges

_RETRY = {"IntervalSeconds": 60, "BackoffRate": 2.0, "MaxAttempts": 5}
# Faults of the service alone. Restarts after a crash are the agent's.
_RETRIED = (
    ["Step.SERVICE_FAULT", "Step.THROTTLING"],
    ["SageMaker.JOB_INTERNAL_ERROR", "SageMaker.CAPACITY_ERROR"],
)


def definition(
    requests: Mapping[str, Mapping[str, Any]], edges: Mapping[str, Sequence[str]], dependency: str
) -> dict[str, Any]:
    """Makes a step of each request. No step refers to another's properties: that would need its success.

    A stage of `edges` that has no request is done already.
    """
    direct = direct_edges({stage: edges[stage] for stage in requests})
    steps: list[dict[str, Any]] = []
    for stage, request in requests.items():
        step = {
            "Name": stage,
            "Type": "Training",
            "Arguments": {key: value for key, value in request.items() if key != "TrainingJobName"},
            "RetryPolicies": [{"ExceptionType": types, **_RETRY} for types in _RETRIED],
        }
        if direct[stage]:
            step["DependsOn"] = [
                {"Step": earlier, "Trigger": "Any"} if dependency == "afterany" else earlier
                for earlier in direct[stage]
            ]
        steps.append(step)
    return {"Version": "2020-12-01", "Metadata": {}, "Parameters": [], "Steps": steps}
