"""Looks at and stops what SageMaker runs. A stage's job id is a training job's name or an execution's ARN."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from launcher.agent.records import State
from launcher.bootstrap.sagemaker.aws import AwsError, client, paged, trying_to

_STATES = {
    "Starting": State.PENDING,
    "Completed": State.SUCCEEDED,
    "Succeeded": State.SUCCEEDED,
    "Failed": State.FAILED,
    "CompletedWithFailures": State.FAILED,
    "Stopped": State.CANCELLED,
    "Deleting": State.CANCELLED,
}
_STOPPING = "stopping"
_BEFORE_THE_START = ("Pending", "Starting", "LaunchingMLInstances", "PreparingTrainingStack", "Interrupted")
_OUT_OF_TIME = {
    "MaxRuntimeExceeded": "reached its time limit; its checkpoints are in S3",
    "MaxWaitTimeExceeded": "spot capacity did not come within max_wait; its checkpoints are in S3",
}


@dataclass(frozen=True)
class Seen:
    state: State
    reason: str = ""
    training_job: str | None = None


def is_execution(job_id: str) -> bool:
    return ":pipeline/" in job_id


def look_at(job_id: str, region: str) -> Seen | None:
    """None if SageMaker does not know it."""
    with trying_to(f"describe {job_id}", absent_ok=True):
        sagemaker = client("sagemaker", region)
        if not is_execution(job_id):
            return of_job(sagemaker.describe_training_job(TrainingJobName=job_id))
        return of_execution(sagemaker.describe_pipeline_execution(PipelineExecutionArn=job_id))
    return None


def of_execution(execution: Any) -> Seen:
    status = execution["PipelineExecutionStatus"]
    reason = _STOPPING if status == "Stopping" else execution.get("FailureReason", "")
    return Seen(_STATES.get(status, State.RUNNING), reason)


def of_job(job: Any) -> Seen:
    """From its description, or its line in a listing."""
    name, detail = job["TrainingJobName"], job.get("SecondaryStatus", "")
    state = _STATES.get(job["TrainingJobStatus"], State.RUNNING)
    if detail in _OUT_OF_TIME and state.is_over:
        return Seen(State.FAILED, _OUT_OF_TIME[detail], name)
    if state.is_over:
        stopped = "was stopped in SageMaker" if state is State.CANCELLED else ""
        return Seen(state, job.get("FailureReason") or stopped, name)
    if job["TrainingJobStatus"] == "Stopping":
        return Seen(state, _STOPPING, name)
    message = (job.get("SecondaryStatusTransitions") or [{}])[-1].get("StatusMessage") or detail
    waits = detail in _BEFORE_THE_START or detail.startswith("Downloading")
    return Seen(State.PENDING if waits else state, "" if detail == "Training" else message, name)


def steps(execution: str, region: str) -> dict[str, Any]:
    """The newest try of each step that has begun, by stage."""
    with trying_to(f"list the steps of {execution}"):
        found = paged(
            client("sagemaker", region),
            "list_pipeline_execution_steps",
            "PipelineExecutionSteps",
            PipelineExecutionArn=execution,
            SortOrder="Ascending",
        )
        return {step["StepName"]: step for step in found}


def look_at_step(step: Any, region: str) -> Seen:
    state = _STATES.get(step["StepStatus"], State.RUNNING)
    arn = step.get("Metadata", {}).get("TrainingJob", {}).get("Arn")
    job = look_at(arn.rpartition("/")[2], region) if arn else None
    if job is None:
        return Seen(state if state.is_over else State.PENDING, step.get("FailureReason", ""))
    if job.state is State.FAILED and not state.is_over:
        # The pipeline may try it again.
        return Seen(State.RUNNING, job.reason, job.training_job)
    return job


def stop(job_id: str, region: str) -> None:
    def is_going() -> bool:
        seen = look_at(job_id, region)
        return bool(seen and not seen.state.is_over and seen.reason != _STOPPING)

    if not is_going():
        return
    try:
        with trying_to(f"stop {job_id}"):
            if is_execution(job_id):
                client("sagemaker", region).stop_pipeline_execution(PipelineExecutionArn=job_id)
            else:
                client("sagemaker", region).stop_training_job(TrainingJobName=job_id)
    except AwsError:
        if is_going():
            raise
