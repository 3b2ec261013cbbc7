"""Observes, reads, fetches and cancels a run that has gone to SageMaker."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from launcher.agent import cancellation, records
from launcher.agent.records import State
from launcher.bootstrap.sagemaker import layout
from launcher.bootstrap.sagemaker.aws import AwsError, client, paged, trying_to
from launcher.bootstrap.sagemaker.s3 import S3Folder
from launcher.clusters.base import LogChunk
from launcher.clusters.sagemaker import jobs
from launcher.clusters.sagemaker.journal import Journal
from launcher.clusters.sagemaker.skipping import without_skipped
from launcher.runs.run import Run
from launcher.runs.status import Observation
from validations.errors import UsageError

_LOG_GROUP = "/aws/sagemaker/TrainingJobs"
_OF_A_REUSED_STAGE = ("output", "logs", "metrics.jsonl", records.SAMPLES_FILE)


@dataclass(frozen=True)
class Submitted:
    run: Run
    journal: Journal
    job_ids: Mapping[str, str]
    folder: S3Folder

    @classmethod
    def find(cls, run: Run) -> "Submitted | None":
        """Returns the run's submission, even one that was cut short just after it started a job."""
        journal = Journal.read(run.folder)
        if journal is None:
            return None
        unnoted = journal.started()
        job_ids = run.job_ids() | (dict.fromkeys(journal.sending, unnoted) if unnoted else {})
        return cls(run, journal, job_ids, journal.folder(layout.Manifest.read(run.folder)))

    @property
    def region(self) -> str:
        return self.journal.place.region

    def _record(self, stage: str) -> dict[str, Any] | None:
        data = (self.folder / stage).read(records.RECORD_FILE)
        return json.loads(data) if data else None

    def observe(self) -> dict[str, Observation]:
        observed: dict[str, Observation] = {}
        is_over = bool(self.job_ids) and not self.journal.sending
        for job_id in dict.fromkeys(self.job_ids.values()):
            whole = jobs.describe_job(job_id, self.region)
            if not whole:
                self.journal.require_its_account()
            # Records are read second: a job that has just ended has then written its own.
            written = {stage: self._record(stage) for stage, its in self.job_ids.items() if its == job_id}
            seen = self._stages(job_id, whole, written) if whole else {}
            for stage, record in written.items():
                if record and records.is_final(record):
                    observed[stage] = Observation(State(record["state"]), record=record)
                elif stage in seen:
                    observed[stage] = Observation(seen[stage].state, seen[stage].reason, record)
                elif record:
                    observed[stage] = Observation(State.FAILED, "SageMaker no longer knows its job", record)
        observed = without_skipped(self.run, observed)
        if is_over and all(self._is_done_with_secret(stage, seen) for stage, seen in observed.items()):
            with suppress(AwsError, OSError):
                self.journal.discard_secret(self.run.folder)
        return observed

    def _is_done_with_secret(self, stage: str, seen: Observation) -> bool:
        """Hosts cannot meet without it, so their success counts only once their own record confirms it."""
        if seen.state is State.SUCCEEDED and self.run.stage(stage).nodes > 1:
            return records.is_final(seen.record)
        return seen.state.is_over

    def _stages(
        self, job_id: str, whole: jobs.JobStatus, written: Mapping[str, Any]
    ) -> dict[str, jobs.JobStatus]:
        """Returns what SageMaker says of the stages that have no final record."""
        open_stages = [stage for stage, record in written.items() if not records.is_final(record)]
        unremarkable = whole.state is State.SUCCEEDED and not any(written[stage] for stage in open_stages)
        if not jobs.is_execution(job_id) or not open_stages or unremarkable:
            return dict.fromkeys(open_stages, whole)
        steps = jobs.steps(job_id, self.region)
        seen = {
            stage: jobs.describe_step(steps[stage], self.region) for stage in open_stages if stage in steps
        }
        if not whole.state.is_over:
            return dict.fromkeys(open_stages, jobs.JobStatus(State.PENDING, "waits for its turn")) | seen
        return seen if steps else {open_stages[0]: whole}

    def cancel(self) -> None:
        if self.job_ids:
            self.journal.require_its_account()
            # A step that follows on any ending may still be started, and must then do nothing.
            # The one that runs reads there how long it has for a last checkpoint.
            with suppress(AwsError):
                self.folder.write(cancellation.FILE, b"%d\n" % (cancellation.grace_of(self.run.folder) or 0))
        for job_id in dict.fromkeys(self.job_ids.values()):
            jobs.stop(job_id, self.region)
        with suppress(AwsError):
            self.journal.discard_secret(self.run.folder)

    def _training_job(self, stage: str) -> str | None:
        job_id = self.job_ids.get(stage)
        if not job_id or not jobs.is_execution(job_id):
            return job_id
        if record := self._record(stage):
            return record.get("training_job")
        step = jobs.steps(job_id, self.region).get(stage)
        return jobs.describe_step(step, self.region).training_job if step else None

    def logs(self, stage: str, node: int, cursor: Mapping[str, str] | None) -> LogChunk:
        """The cursor holds a token for each stream. A host gets a new stream whenever its job is restarted."""
        tokens, name = dict(cursor or {}), self._training_job(stage)
        if not name:
            return LogChunk("", tokens)
        with trying_to(f"read the logs of {name}", absent_ok=True):
            logs, prefix = client("logs", self.region), f"{name}/algo-{node + 1}-"
            found = paged(
                logs,
                "describe_log_streams",
                "logStreams",
                logGroupName=_LOG_GROUP,
                logStreamNamePrefix=prefix,
            )
            for stream in sorted(entry["logStreamName"] for entry in found):
                # A page may be empty before the end, which only a repeated token marks.
                while True:
                    token = tokens.get(stream)
                    page = logs.get_log_events(
                        logGroupName=_LOG_GROUP,
                        logStreamName=stream,
                        startFromHead=True,
                        **({"nextToken": token} if token else {}),
                    )
                    tokens[stream] = page["nextForwardToken"]
                    if page["events"]:
                        lines = (event["message"].removesuffix("\n") + "\n" for event in page["events"])
                        return LogChunk("".join(lines), tokens)
                    if tokens[stream] == token:
                        break
        return LogChunk("", tokens)

    def fetch(self, stages: Sequence[str]) -> None:
        taken = layout.Manifest.read(self.run.folder).taken
        for stage in stages:
            local = self.run.folder / stage
            if stage in taken:
                # Its files lie where they were made. Its record is here, and its scripts are this run's own.
                remote, record = replace(self.folder, uri=self.journal.place.output_path) / taken[stage], None
                entries = {n: e for n, e in remote.listing().items() if n.split("/")[0] in _OF_A_REUSED_STAGE}
            else:
                # The record is read first and written last, so that it never promises files that are not here.
                remote, record = self.folder / stage, self._record(stage)
                left_out = ("checkpoints", "job_id", records.RECORD_FILE)
                entries = {n: e for n, e in remote.listing().items() if n.split("/")[0] not in left_out}
            try:
                remote.download(entries, local)
                if record:
                    records.write_record(local, record)
            except OSError as error:
                raise UsageError(f"cannot write to {local}: {error}. Make room, then fetch again.") from error
