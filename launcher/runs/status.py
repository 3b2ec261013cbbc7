"""A run's state, from the agents' records and what the scheduler still knows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from launcher.agent import records
from launcher.agent.records import State
from launcher.runs.run import Run

_TAIL_LINES = 12


@dataclass(frozen=True)
class Observation:
    """What a scheduler says of one stage. A back end leaves out the stages that it has never seen or has forgotten."""

    state: State
    reason: str = ""
    record: Mapping[str, Any] | None = None
    """The agent's `status.json`, from a back end whose run folder is not on this machine."""


@dataclass(frozen=True)
class StageStatus:
    name: str
    state: State
    reason: str = ""
    attempts: int = 0
    job_id: str | None = None
    started: float | None = None
    ended: float | None = None
    last_lines: Sequence[str] = ()
    """Of the error, if it failed."""
    metrics: Mapping[str, Any] = field(default_factory=dict)
    """The newest value of each figure."""


@dataclass(frozen=True)
class RunStatus:
    state: State
    stages: Sequence[StageStatus]

    @property
    def submitted(self) -> bool:
        return any(stage.job_id or stage.state is not State.PENDING for stage in self.stages)


def is_settled(run: Run) -> bool:
    """Whether the records alone tell the whole story, so that the scheduler need not be asked."""
    return all(records.is_final(records.read_record(run.folder / stage)) for stage in run.stage_names)


def run_status(run: Run, observed: Mapping[str, Observation]) -> RunStatus:
    """Observe first: a job that ends in between has then written its record by the time it is read here."""
    stages: list[StageStatus] = []
    for name in run.stage_names:
        seen = observed.get(name)
        record = (seen and seen.record) or records.read_record(run.folder / name) or {}
        state, reason = _state(run, name, record, seen, stages)
        attempts = record.get("attempts", [])
        lines = record.get("last_lines") or (_log_tail(run, name) if not records.is_final(record) else [])
        stages.append(
            StageStatus(
                name=name,
                state=state,
                reason=reason,
                attempts=len(attempts),
                job_id=run.job_id(name),
                started=record.get("started"),
                ended=record.get("ended") if state.is_over else None,
                last_lines=lines if state is State.FAILED else (),
                metrics=record.get("metrics") or records.latest_metrics(run.folder / name),
            )
        )
    return RunStatus(overall_state([stage.state for stage in stages]), stages)


def _state(
    run: Run, name: str, record: Mapping[str, Any], seen: Observation | None, earlier: Sequence[StageStatus]
) -> tuple[State, str]:
    if records.is_final(record):
        return State(record["state"]), record.get("reason", "")
    if seen and not seen.state.is_over:
        return seen.state, seen.reason or (record.get("reason", "") if seen.state is State.RUNNING else "")
    if run.cancelled:
        return State.CANCELLED, "cancelled by the user"
    at_fault = next(
        (stage for stage in earlier if stage.state.is_over and stage.state is not State.SUCCEEDED), None
    )
    if at_fault and not record and run.record.dependency == "afterok":
        return State.SKIPPED, f"{at_fault.name} did not succeed, and dependency=afterok"
    if seen:
        return seen.state, seen.reason or record.get("reason", "")
    if record and State(record["state"]).is_over:
        return State(record["state"]), record.get("reason", "")
    if record or _log_tail(run, name):
        return State.FAILED, "the job is gone and recorded no outcome: it was killed, or could not start"
    if run.job_id(name):
        return State.CANCELLED, "the job is gone and never started"
    return State.PENDING, "not submitted"


def overall_state(states: Sequence[State]) -> State:
    if not all(state.is_over for state in states):
        return State.PENDING if set(states) == {State.PENDING} else State.RUNNING
    if set(states) == {State.SUCCEEDED}:
        return State.SUCCEEDED
    return State.CANCELLED if State.CANCELLED in states and State.FAILED not in states else State.FAILED


def _log_tail(run: Run, stage: str) -> list[str]:
    return records.last_lines(records.log_file(run.folder / stage, 0))[-_TAIL_LINES:]
