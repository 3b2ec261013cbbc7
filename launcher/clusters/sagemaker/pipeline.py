"""Chains training jobs into the definition of a SageMaker Pipeline."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_RETRY = {"IntervalSeconds": 60, "BackoffRate": 2.0, "MaxAttempts": 5}
# Faults of the service alone. Restarts after a crash are the agent's.
_RETRIED = (
    ["Step.SERVICE_FAULT", "Step.THROTTLING"],
    ["SageMaker.JOB_INTERNAL_ERROR", "SageMaker.CAPACITY_ERROR"],
)


def definition(requests: Mapping[str, Mapping[str, Any]], dependency: str) -> dict[str, Any]:
    """Chains these requests in order. No step refers to another's properties: that would need its success."""
    steps: list[dict[str, Any]] = []
    for stage, request in requests.items():
        step = {
            "Name": stage,
            "Type": "Training",
            "Arguments": {key: value for key, value in request.items() if key != "TrainingJobName"},
            "RetryPolicies": [{"ExceptionType": types, **_RETRY} for types in _RETRIED],
        }
        if steps:
            earlier = steps[-1]["Name"]
            step["DependsOn"] = [{"Step": earlier, "Trigger": "Any"} if dependency == "afterany" else earlier]
        steps.append(step)
    return {"Version": "2020-12-01", "Metadata": {}, "Parameters": [], "Steps": steps}
