"""Describes and stops what SageMaker runs. A stage's job id is a training job's name or an execution's ARN."""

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
class JobStatus:
    state: State
    reason: str = ""
    training_job: str | None = None


def is_execution(job_id: str) -> bool:
    return ":pipeline/" in job_id


def describe_job(job_id: str, region: str) -> JobStatus | None:
    """Returns the state of a job or execution, or None if SageMaker does not know it."""
    with trying_to(f"describe {job_id}", absent_ok=True):
        sagemaker = client("sagemaker", region)
        if not is_execution(job_id):
            return of_job(sagemaker.describe_training_job(TrainingJobName=job_id))
        return of_execution(sagemaker.describe_pipeline_execution(PipelineExecutionArn=job_id))
    return None


def of_execution(execution: Any) -> JobStatus:
    status = execution["PipelineExecutionStatus"]
    reason = _STOPPING if status == "Stopping" else execution.get("FailureReason", "")
    return JobStatus(_STATES.get(status, State.RUNNING), reason)


def of_job(job: Any) -> JobStatus:
    """Returns a training job's state from its description, or from its line in a listing."""
    name, detail = job["TrainingJobName"], job.get("SecondaryStatus", "")
    state = _STATES.get(job["TrainingJobStatus"], State.RUNNING)
    if detail in _OUT_OF_TIME and state.is_over:
        return JobStatus(State.FAILED, _OUT_OF_TIME[detail], name)
    if state.is_over:
        stopped = "was stopped in SageMaker" if state is State.CANCELLED else ""
        return JobStatus(state, job.get("FailureReason") or stopped, name)
    if job["TrainingJobStatus"] == "Stopping":
        return JobStatus(state, _STOPPING, name)
    message = (job.get("SecondaryStatusTransitions") or [{}])[-1].get("StatusMessage") or detail
    waits = detail in _BEFORE_THE_START or detail.startswith("Downloading")
    return JobStatus(State.PENDING if waits else state, "" if detail == "Training" else message, name)


def steps(execution: str, region: str) -> dict[str, Any]:
    """Returns the newest try of each step that has begun, by stage."""
    with trying_to(f"list the steps of {execution}"):
        found = paged(
            client("sagemaker", region),
            "list_pipeline_execution_steps",
            "PipelineExecutionSteps",
            PipelineExecutionArn=execution,
            SortOrder="Ascending",
        )
        return {step["StepName"]: step for step in found}


def describe_step(step: Any, region: str) -> JobStatus:
    state = _STATES.get(step["StepStatus"], State.RUNNING)
    arn = step.get("Metadata", {}).get("TrainingJob", {}).get("Arn")
    job = describe_job(arn.rpartition("/")[2], region) if arn else None
    if job is None:
        return JobStatus(state if state.is_over else State.PENDING, step.get("FailureReason", ""))
    if job.state is State.FAILED and not state.is_over:
        # The pipeline may try it again.
        return JobStatus(State.RUNNING, job.reason, job.training_job)
    return job


def stop(job_id: str, region: str) -> None:
    def is_going() -> bool:
        seen = describe_job(job_id, region)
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
