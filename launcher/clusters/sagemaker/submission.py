"""Sends a written run to SageMaker. `submit.sh` runs this very module, so it needs boto3 and nothing else."""

from __future__ import annotations

import hashlib
import json
import os
import sys
import tarfile
import tempfile
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.agent import cancellation, contract, records
from launcher.agent.files import file_lock, write_atomically
from launcher.agent.group_secret import new_secret
from launcher.agent.records import State
from launcher.bootstrap.sagemaker import layout
from launcher.bootstrap.sagemaker.aws import AwsError, client, trying_to
from launcher.bootstrap.sagemaker.layout import Manifest
from launcher.bootstrap.sagemaker.s3 import S3Folder
from launcher.clusters.sagemaker import jobs, limits, pipeline
from launcher.clusters.sagemaker.account import Caller, empty_channels
from launcher.clusters.sagemaker.image_start import start_of
from launcher.clusters.sagemaker.journal import Journal
from launcher.clusters.sagemaker.local_data import files_of
from validations.errors import UsageError

_POLL_SECONDS = 30
_SENT_DATA: set[S3Folder] = set()
"""This process has uploaded these folders, so the next points of a sweep need not."""
_RESULTS = {"output", "checkpoints", "logs", "tensorboard", "metrics.jsonl", "job_id"} | {
    records.RECORD_FILE,
    records.SAMPLES_FILE,
    *records.ACCOUNTS,
    contract.ATTEMPT_FILE,
}


def submit(run_dir: Path, secrets: Mapping[str, str], after: Sequence[str] = ()) -> None:
    """Sends the stages that have no job id, or finishes a submission that was cut short."""
    manifest, edges = Manifest.read(run_dir), _edges(run_dir)
    if not edges:
        return
    with file_lock(run_dir / "submit.lock", required=False):
        journal = Journal.read(run_dir)
        job_id = journal.started() if journal else None
        if not (journal and job_id):
            stages = [stage for stage in edges if not (run_dir / stage / "job_id").exists()]
            if not stages:
                raise UsageError(f"{run_dir.name} has been submitted already.")
            if not journal or not journal.finished:
                if journal:
                    # This try may go to another region than the one that has the secret.
                    journal.discard_secret(run_dir)
                journal = Journal(Caller.find(manifest).settle(manifest))
            job_id = _Submission(run_dir, manifest, journal, stages).send(secrets, after)
        for stage in journal.sending:
            write_atomically(run_dir / stage / "job_id", job_id + "\n")
        journal.sending, journal.finished = [], journal.finished + 1
        journal.write(run_dir)


def _edges(run_dir: Path) -> dict[str, list[str]]:
    """Returns each stage that is not reused, with those that it waits for. The record is read without pydantic."""
    stages = json.loads((run_dir / "run.json").read_bytes())["stages"]
    return {stage["name"]: stage["depends_on"] for stage in stages if not stage.get("reused_from")}


class _Submission:
    def __init__(self, run_dir: Path, manifest: Manifest, journal: Journal, stages: list[str]) -> None:
        self.run_dir, self.manifest, self.journal = run_dir, manifest, journal
        self.region, self.folder = journal.place.region, journal.folder(manifest)
        self.requests = {stage: self._request(stage) for stage in stages}

    def _request(self, stage: str) -> dict[str, Any]:
        file = self.run_dir / stage / layout.REQUEST
        try:
            request = self.journal.place.fill(file.read_text(encoding="utf-8"))
        except (OSError, ValueError, TypeError) as error:
            raise UsageError(f"{file} is not a request: {error}") from error
        if found := limits.violations(request):
            problems = "".join(
                f"\n  - {violation.path} = {violation.value!r}: {violation.problem}" for violation in found
            )
            raise UsageError(f"SageMaker would refuse {file}:{problems}")
        return request

    def send(self, secrets: Mapping[str, str], after: Sequence[str]) -> str:
        journal, (first, *later) = self.journal, self.requests.values()
        if not journal.finished:
            for job_id in dict.fromkeys(filter(None, (self.manifest.after, *after))):
                self._wait_for(job_id)
        if empty := {
            uri for request in self.requests.values() for uri in empty_channels(request, self.region)
        }:
            raise UsageError(
                f"cluster.sm_jobs_config.inputs.s3: there is nothing under {', '.join(sorted(empty))}. "
                "Upload the data, or correct the address."
            )
        for stage in self.requests.keys() & self.manifest.recipes:
            start = start_of(self.requests[stage]["AlgorithmSpecification"]["TrainingImage"])
            write_atomically(self.run_dir / stage / layout.IMAGE_START, json.dumps(start))
        name = self.manifest.name if later else first["TrainingJobName"]
        journal.name = f"{name}-{journal.finished + 1}" if journal.finished else name
        journal.sending = list(self.requests)
        journal.write(self.run_dir)
        try:
            self._upload()
            self._store(secrets)
            if (self.run_dir / cancellation.FILE).exists():
                journal.discard_secret(self.run_dir)
                raise UsageError(f"{self.run_dir.name} was cancelled, so nothing was submitted.")
            return self._start_pipeline() if later else self._start_job(first)
        except OSError as error:
            raise UsageError(f"cannot upload the run: {error}. Mend that, then submit again.") from error
        except AwsError as error:
            # A retry of a call whose answer was lost is refused, though the first one worked.
            if error.code == "ResourceInUse" and (started := journal.started()):
                return started
            if error.is_refusal:
                self._withdraw(bool(later))
            raise

    def _wait_for(self, job_id: str) -> None:
        announced = False
        while True:
            seen = jobs.describe_job(job_id, self.region)
            if seen is None:
                raise UsageError(f"after={job_id}: is neither a run nor a training job in {self.region}.")
            if seen.state.is_over:
                break
            if not announced:
                print(f"Waiting for {job_id} to end.", file=sys.stderr)
            announced = True
            time.sleep(_POLL_SECONDS)
        if seen.state is not State.SUCCEEDED and self.manifest.dependency == "afterok":
            raise UsageError(
                f"after={job_id}: it is {seen.state}, and dependency=afterok, so nothing was submitted."
            )

    def _upload(self) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            packed = Path(scratch, layout.STAGE_FILES)
            # An archive keeps the modes and the odd names that S3 would lose.
            with tarfile.open(packed, "w:gz", compresslevel=1, dereference=True) as archive:
                archive.add(self.run_dir / layout.MANIFEST, layout.MANIFEST)
                for stage in self.requests:
                    for path in (self.run_dir / stage).iterdir():
                        if path.name not in _RESULTS:
                            archive.add(path, f"{stage}/{path.name}")
            code = {layout.STAGE_FILES: packed, contract.RUNTIME_FILE: self.run_dir / contract.RUNTIME_FILE}
            (self.folder / layout.CODE_CHANNEL).make_equal(code)
        for stage in self.requests:
            self._upload_data(stage)
            if recipe := self.manifest.recipes.get(stage):
                (self.folder / layout.RECIPES / stage).make_equal({recipe: self.run_dir / stage / recipe})
        if self.journal.finished:
            # What ended these stages before must not end them again. Their checkpoints stay.
            for name in (cancellation.FILE, *(f"{stage}/{records.RECORD_FILE}" for stage in self.requests)):
                self.folder.delete(name)
            for stage in self.requests:
                if (history := records.read_record(self.run_dir / stage)) and not State(
                    history["state"]
                ).is_over:
                    (self.folder / stage).write(records.RECORD_FILE, json.dumps(history).encode())

    def _upload_data(self, stage: str) -> None:
        manifest, uploads = self.manifest, self.manifest.uploads[stage]
        name = layout.data_folder(manifest.name, manifest.sweep, stage, uploads)
        folder = replace(self.folder, uri=self.journal.place.output_path) / name
        if manifest.sweep and not self.journal.finished and folder in _SENT_DATA:
            return
        files: dict[str, Path] = {}
        for target, source in uploads.items():
            if not (found := dict(files_of(target, source))):
                raise UsageError(f"{stage} reads {source}, which is gone. Put it back, then submit again.")
            files.update(found)
        if files:
            folder.make_equal(files)
        _SENT_DATA.add(folder)

    def _store(self, secrets: Mapping[str, str]) -> None:
        journal, manifest = self.journal, self.manifest
        journal.discard_secret(self.run_dir)
        if any(request["ResourceConfig"]["InstanceCount"] > 1 for request in self.requests.values()):
            secrets = {**secrets, contract.GROUP_SECRET: new_secret()}
        if secrets:
            # The policy AmazonSageMakerFullAccess lets a role read secrets whose names start so.
            journal.secret = f"AmazonSageMaker-{manifest.name}-{uuid.uuid4().hex[:8]}"
            journal.write(self.run_dir)
            with trying_to(f"store {', '.join(secrets)} in Secrets Manager"):
                client("secretsmanager", self.region).create_secret(
                    Name=journal.secret,
                    SecretString=json.dumps(dict(secrets)),
                    **({"Tags": manifest.tags} if manifest.tags else {}),
                    **({"KmsKeyId": manifest.kms_key} if manifest.kms_key else {}),
                )
        (self.folder / layout.CODE_CHANNEL).write(layout.SECRET_NAME, f"{journal.secret or ''}\n".encode())

    def _start_job(self, request: Mapping[str, Any]) -> str:
        name = self.journal.name
        with trying_to(f"create the training job {name}"):
            client("sagemaker", self.region).create_training_job(**{**request, "TrainingJobName": name})
        return name

    def _start_pipeline(self) -> str:
        name, sagemaker = self.journal.name, client("sagemaker", self.region)
        definition = json.dumps(
            pipeline.definition(self.requests, _edges(self.run_dir), self.manifest.dependency)
        )
        arguments = {
            "PipelineName": name,
            "PipelineDefinition": definition,
            "RoleArn": self.journal.place.role,
        }
        left_over = None
        with trying_to(f"look for the pipeline {name}", absent_ok=True):
            left_over = sagemaker.describe_pipeline(PipelineName=name)
        with trying_to(f"start the pipeline {name}"):
            if left_over:
                sagemaker.update_pipeline(**arguments)
            else:
                sagemaker.create_pipeline(**arguments, Tags=self.manifest.tags)
            token = hashlib.sha256(name.encode()).hexdigest()
            started = sagemaker.start_pipeline_execution(PipelineName=name, ClientRequestToken=token)
        return str(started["PipelineExecutionArn"])

    def _withdraw(self, is_pipeline: bool) -> None:
        """Undoes a refused submission as far as AWS allows. The refusal is the error to show."""
        with suppress(AwsError):
            self.journal.discard_secret(self.run_dir)
        if is_pipeline:
            with suppress(AwsError), trying_to("delete the pipeline"):
                client("sagemaker", self.region).delete_pipeline(PipelineName=self.journal.name)


def submit_from_script(run_dir: Path, *after: str) -> str:
    manifest = Manifest.read(run_dir)
    names = (*manifest.secrets, *manifest.optional_secrets)
    submit(run_dir, {name: os.environ[name] for name in names if os.environ.get(name)}, after)
    lines = [f"{stage}: {(run_dir / stage / 'job_id').read_text().strip()}" for stage in _edges(run_dir)]
    return "\n".join(lines) or "Every stage is reused, so there is nothing to submit."
