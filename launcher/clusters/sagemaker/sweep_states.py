"""Lists the states of a sweep's runs, from the names of the files on its board in S3 and from SageMaker's lists."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property

from launcher.agent import records
from launcher.agent.records import State
from launcher.bootstrap.sagemaker import layout
from launcher.bootstrap.sagemaker.aws import AwsError, client, paged, trying_to
from launcher.bootstrap.sagemaker.s3 import S3Folder
from launcher.clusters.base import Observed, without_skipped
from launcher.clusters.listing import final_observation
from launcher.clusters.sagemaker import jobs
from launcher.clusters.sagemaker.account import Place
from launcher.clusters.sagemaker.journal import Journal
from launcher.runs.run import Run
from launcher.runs.status import Observation

_PAGE = {"PageSize": 100}
_CLOCK_SKEW = timedelta(minutes=15)
"""AWS refuses a caller whose clock is further off."""


@dataclass(frozen=True)
class _Sent:
    run: Run
    journal: Journal
    manifest: layout.Manifest
    job_ids: Mapping[str, str]


def list_states(runs: Sequence[Run]) -> list[Observed | None]:
    """Returns each run's stages, or None for a run whose state the listings do not tell."""
    seen: dict[object, Observed | None] = {}
    groups: dict[tuple[Place, str], list[_Sent]] = {}
    for run in runs:
        journal = Journal.read(run.folder)
        seen[run.folder] = None if journal else {}
        if journal and not journal.sending and (manifest := layout.Manifest.read(run.folder)).sweep:
            sent = _Sent(run, journal, manifest, run.job_ids())
            groups.setdefault((journal.place, manifest.sweep), []).append(sent)
    for (place, sweep), group in groups.items():
        listings = _Listings(place, sweep, group)
        seen |= {sent.run.folder: listings.stages(sent) for sent in group}
    return [seen[run.folder] for run in runs]


class _Listings:
    def __init__(self, place: Place, sweep: str, group: Sequence[_Sent]) -> None:
        self._region = place.region
        self._ids = {job_id for sent in group for job_id in sent.job_ids.values()}
        self._since = min(datetime.fromisoformat(sent.run.record.created) for sent in group) - _CLOCK_SKEW
        self._folder = S3Folder(place.output_path, place.region) / sweep / layout.BOARD
        self._known: dict[str, jobs.JobStatus] = {}
        # Without the right to list, each is asked for by name.
        for listing in (self._list_jobs, self._list_executions):
            try:
                with trying_to("list the sweep's jobs"):
                    listing()
            except AwsError as error:
                if not (error.is_denial or error.code == "ValidationException"):
                    raise

    @cached_property
    def _board(self) -> set[str]:
        """Lists the board. It is read after SageMaker's lists, so that a job that has ended has left its mark."""
        return set(self._folder.listing())

    def _list_jobs(self) -> None:
        if names := [job_id for job_id in self._ids if not jobs.is_execution(job_id)]:
            prefix = os.path.commonprefix(names)  # noqa: RUF071
            found = paged(
                client("sagemaker", self._region),
                "list_training_jobs",
                "TrainingJobSummaries",
                CreationTimeAfter=self._since,
                PaginationConfig=_PAGE,
                **({"NameContains": prefix} if prefix else {}),
            )
            self._known |= {job["TrainingJobName"]: jobs.of_job(job) for job in found}

    def _list_executions(self) -> None:
        """Only Search lists executions across pipelines. Its index may lag, so it can lack the newest."""
        if arns := [job_id.partition("/execution/")[0] for job_id in self._ids if jobs.is_execution(job_id)]:
            prefix = os.path.commonprefix(arns)  # noqa: RUF071
            found = paged(
                client("sagemaker", self._region),
                "search",
                "Results",
                Resource="PipelineExecution",
                SearchExpression={
                    "Filters": [{"Name": "PipelineArn", "Operator": "Contains", "Value": prefix}]
                },
                PaginationConfig=_PAGE,
            )
            executions = (result["PipelineExecution"] for result in found)
            self._known |= {each["PipelineExecutionArn"]: jobs.of_execution(each) for each in executions}

    def _mark(self, sent: _Sent, stage: str) -> State | None:
        its_round = records.round_of(sent.run.folder / stage)
        marks = (
            s for s in State if layout.mark(sent.manifest.name, stage, its_round, s.value) in self._board
        )
        return max(marks, key=lambda state: state.is_over, default=None)

    def stages(self, sent: _Sent) -> Observed | None:
        marks = {stage: self._mark(sent, stage) for stage in sent.job_ids}
        observed: dict[str, Observation] = {}
        for stage, mark in marks.items():
            job_id = sent.job_ids[stage]
            if mark and mark.is_over:
                observed[stage] = final_observation(sent.run, stage, mark)
                continue
            whole = self._known.get(job_id)
            # A job that failed and left no mark may have been skipped.
            if not whole or whole.state is State.FAILED:
                return None
            if not jobs.is_execution(job_id) or (whole.state.is_over and sent.run.cancelled):
                observed[stage] = Observation(whole.state, whole.reason)
            elif whole.state.is_over:
                # A pipeline whose steps follow on any ending does not tell how each one ended.
                return None
            elif any(marks[later] for later in marks if stage in sent.run.stage(later).depends_on):
                observed[stage] = Observation(State.FAILED, "its job ended and recorded no outcome")
            else:
                observed[stage] = Observation(mark or State.PENDING)
        observed = without_skipped(sent.run, observed)
        if observed and all(stage.state.is_over for stage in observed.values()):
            with suppress(AwsError, OSError):
                sent.journal.discard_secret(sent.run.folder)
        return observed
