"""Works out a run's state from the agents' records and what the scheduler still knows."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from typing import Any

from launcher.agent import cancellation, records
from launcher.agent.causes import cause_of
from launcher.agent.events import read_events
from launcher.agent.records import State
from launcher.runs.outcomes import Figures, Selection, read_results, read_selection
from launcher.runs.remarks import DataCounts, DataReason, read_remarks
from launcher.runs.run import Run
from launcher.runs.tally import Tally, tally_of
from validations.errors import UsageError

_TAIL_LINES = 12
_OF_AN_ATTEMPT = ("number", "started", "ended", "outcome", "reason", "step", "checkpoint")


@dataclass(frozen=True)
class Observation:
    """This is what a scheduler says of one stage. A back end leaves out those that it does not know."""

    state: State
    reason: str = ""
    record: Mapping[str, Any] | None = None
    """A back end whose run folder is not on this machine gives the agent's `status.json` here."""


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
    """These show the error, if the stage failed."""
    metrics: Mapping[str, Any] = field(default_factory=dict)
    """This has the newest value of each figure. With a `selection`, validation's are those of the published step."""
    cause: str | None = None
    """This names the kind of failure, as agent/causes.py does."""
    cure: str | None = None
    gave_up: str | None = None
    """This says why no further attempt was made."""
    history: Sequence[Mapping[str, Any]] = ()
    """This lists the attempts, oldest first."""
    useful_share: float | None = None
    """This share of the attempts' time went into work that was kept."""
    hours: float = 0.0
    dollars: float | None = 0.0
    hours_left: float | None = None
    """`Tally` describes these three."""
    warnings: Sequence[str] = ()
    """These come from the launch and from the job."""
    data: DataCounts | None = None
    """This says what became of the records, if the stage has read any."""
    data_reasons: Sequence[DataReason] = ()
    """These say why records were cut or dropped, the most frequent reason first."""
    results: Figures | None = None
    """These are the figures of output/results.json, if the stage has written one."""
    base_results: Figures | None = None
    """These are the same figures for the model before training, if it was measured."""
    selection: Selection | None = None
    events: Sequence[Mapping[str, Any]] = ()
    """These say what the stage did by itself, oldest first, as agent/events.py describes."""
    reused_from: str | None = None
    """The stage took no job, and has its result from the run in this folder."""

    @property
    def tally(self) -> Tally:
        return Tally(self.hours, self.dollars, self.useful_share, self.hours_left)

    @property
    def span(self) -> tuple[float, float] | None:
        """Returns when the stage started and ended. A running stage counts up to now."""
        end = self.ended or (time.time() if self.state is State.RUNNING else None)
        return (self.started, max(end, self.started)) if self.started and end else None

    @property
    def seconds(self) -> float | None:
        """Returns the length of `span` without the waits between attempts, such as that for a `resume`."""
        if not (span := self.span):
            return None
        gaps = ((earlier["ended"], later["started"]) for earlier, later in pairwise(self.history))
        idle = sum(max(0, end - max(start, span[0])) for start, end in gaps if start and end)
        return max(0.0, span[1] - span[0] - float(idle))


@dataclass(frozen=True)
class RunStatus:
    state: State
    stages: Sequence[StageStatus]

    @property
    def runs(self) -> list["RunStatus"]:
        """Returns this status as a list of one, to match `Run.runs`."""
        return [self]

    @property
    def tally(self) -> Tally:
        return Tally.sum(stage.tally for stage in self.stages)

    @property
    def submitted(self) -> bool:
        own = [stage for stage in self.stages if not stage.reused_from]
        return not own or any(stage.job_id or stage.state is not State.PENDING for stage in own)

    def warning_lines(self) -> list[str]:
        return [f"{stage.name}: {warning}" for stage in self.stages for warning in stage.warnings]

    def event_lines(self, since: float = 0) -> list[str]:
        events = ((stage.name, event) for stage in self.stages for event in stage.events)
        return [f"{name}: {event['message']}" for name, event in events if event["time"] >= since]

    def data_lines(self, run: Run) -> list[str]:
        return [
            f"{stage.name}: {stage.data.describe(run.stage(stage.name).stage_class)}"
            for stage in self.stages
            if stage.data
        ]


def is_settled(run: Run) -> bool:
    """Returns whether every stage has a final record, so that the scheduler need not be asked."""
    return all(records.is_final(records.read_record(run.folder / stage)) for stage in run.stage_names)


def run_status(run: Run, observed: Mapping[str, Observation]) -> RunStatus:
    """Joins the records with what was observed. Observe first: a job that ends in between has its record by now."""
    stages: list[StageStatus] = []
    for name in run.stage_names:
        observation = observed.get(name)
        remote = observation and observation.record and records.current(observation.record, run.folder / name)
        record = remote or records.read_record(run.folder / name) or {}
        if reused_from := run.stage(name).reused_from:
            # Its attempts and its time are the other run's.
            record = {**record, "state": State.SUCCEEDED, "attempts": [], "started": None, "ended": None}
        attempts, history = record.get("attempts", []), record
        # After `resume`, only the history is left of it.
        record = {} if record.get("state") == State.PENDING else record
        state, reason = _state(run, name, record, observation, stages)
        cause = cause_of(reason) if state is State.FAILED else None
        lines = record.get("last_lines") or (_log_tail(run, name) if not records.is_final(record) else [])
        warnings, data, data_reasons = read_remarks(run.folder / name, record)
        results, base_results = read_results(run.folder / name, record, run.stage(name).stage_class)
        selection = read_selection(run.folder / name, record)
        metrics = record.get("metrics") or records.latest_metrics(run.folder / name)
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
                metrics={**metrics, **(selection.figures if selection else {})},
                cause=cause.name if cause else None,
                cure=cause.cure if cause else None,
                gave_up=record.get("gave_up"),
                history=[{key: attempt.get(key) for key in _OF_AN_ATTEMPT} for attempt in attempts],
                **asdict(tally_of(run.stage(name), state, history, metrics)),
                warnings=warnings,
                data=data,
                data_reasons=data_reasons,
                results=results,
                base_results=base_results,
                selection=selection,
                events=read_events(run.folder / name) or record.get("events", ()),
                reused_from=reused_from,
            )
        )
    return RunStatus(state_of([stage for stage in stages if not stage.reused_from] or stages), stages)


def _state(
    run: Run,
    name: str,
    record: Mapping[str, Any],
    observation: Observation | None,
    earlier: Sequence[StageStatus],
) -> tuple[State, str]:
    if records.is_final(record):
        return State(record["state"]), record.get("reason", "")
    if observation and not observation.state.is_over:
        return observation.state, observation.reason or (
            record.get("reason", "") if observation.state is State.RUNNING else ""
        )
    if not record and records.is_damaged(run.folder / name):
        raise UsageError(
            f"{run.folder / name / records.RECORD_FILE} is damaged, so the stage's outcome is unknown. "
            "Restore it, or delete it to have `resume` run that stage again."
        )
    if run.cancelled:
        return State.CANCELLED, cancellation.REASON
    awaited = (stage for stage in earlier if stage.name in run.stage(name).depends_on)
    at_fault = next((s for s in awaited if s.state.is_over and s.state is not State.SUCCEEDED), None)
    if at_fault and not record and run.record.dependency == "afterok":
        return State.SKIPPED, f"{at_fault.name} did not succeed, and dependency=afterok"
    # A program that has paused has not succeeded, whatever its job's exit looked like.
    if observation and not (observation.state is State.SUCCEEDED and record.get("interrupted")):
        return observation.state, observation.reason or record.get("reason", "")
    if record and State(record["state"]).is_over:
        return State(record["state"]), record.get("reason", "")
    if record or (_log_tail(run, name) and not records.round_of(run.folder / name)):
        return State.FAILED, "the job is gone and recorded no outcome: it was killed, or could not start"
    if run.job_id(name):
        return State.CANCELLED, "the job is gone and never started"
    return State.PENDING, "not submitted"


def state_of(parts: Iterable[StageStatus | RunStatus]) -> State:
    """Returns the state of a run from its stages, or of a sweep from its runs."""
    states = {part.state for part in parts}
    if not all(state.is_over for state in states):
        return State.PENDING if states == {State.PENDING} else State.RUNNING
    if states == {State.SUCCEEDED}:
        return State.SUCCEEDED
    return State.CANCELLED if State.CANCELLED in states and State.FAILED not in states else State.FAILED


def _log_tail(run: Run, stage: str) -> list[str]:
    return records.last_lines(records.log_file(run.folder / stage, 0))[-_TAIL_LINES:]
