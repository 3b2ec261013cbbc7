"""Lays out the run folder in the container from the channels and S3, and sends it back there."""

from __future__ import annotations

import json
import os
import shutil
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

from launcher.agent import board, cancellation, contract, records
from launcher.agent.files import write_atomically
from launcher.agent.spec import JobSpec
from launcher.bootstrap.sagemaker import layout
from launcher.bootstrap.sagemaker.aws import AwsError, client, trying_to
from launcher.bootstrap.sagemaker.board import S3Board
from launcher.bootstrap.sagemaker.host import MODEL, SCRATCH
from launcher.bootstrap.sagemaker.layout import Manifest
from launcher.bootstrap.sagemaker.s3 import Mirror, S3Folder

_CODE = Path(layout.CHANNELS, layout.CODE_CHANNEL)
_GROWING = ("metrics.jsonl", records.SAMPLES_FILE)
"""These files are sent while the stage runs."""
_OF_THE_FIRST_HOST = (*_GROWING, *records.ACCOUNTS, contract.ATTEMPT_FILE, records.WARNINGS_FILE)


class Workspace:
    def __init__(self, stage: str, leads: bool) -> None:
        """Unpacks the code. Asks nothing of AWS."""
        SCRATCH.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=SCRATCH))
        with tarfile.open(_CODE / layout.STAGE_FILES) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(draft)
        shutil.copy(_CODE / contract.RUNTIME_FILE, draft)
        self.manifest = manifest = Manifest.read(draft)
        # The path is the same in every job of the run, so that one which a stage records holds in the next.
        self.run_dir = SCRATCH / manifest.run_id
        shutil.rmtree(self.run_dir, ignore_errors=True)
        draft.rename(self.run_dir)

        self.stage, self.stage_dir, self._leads = stage, self.run_dir / stage, leads
        self.spec = JobSpec.read(self.stage_dir)
        self.region = os.environ[layout.REGION_VARIABLE]
        self.secret_name = (_CODE / layout.SECRET_NAME).read_text().strip()
        self._folder = S3Folder(os.environ[layout.FOLDER_VARIABLE], self.region, manifest.kms_key)
        # SageMaker merges the hosts' model folders, and equal names must not meet there.
        # A trainer that its image starts writes there on every host.
        is_artifact = stage in manifest.recipes or (leads and stage not in manifest.data_stages)
        links = {
            "output": MODEL if is_artifact else Path(tempfile.mkdtemp(dir=SCRATCH, prefix="output-")),
            "checkpoints": Path(layout.CHECKPOINTS),
            **({"tensorboard": Path(manifest.tensorboard_dir)} if manifest.tensorboard_dir else {}),
        }
        for name, target in links.items():
            target.mkdir(parents=True, exist_ok=True)
            (self.stage_dir / name).symlink_to(target)
        left_out = ("code", "checkpoints", records.RECORD_FILE, *(() if leads else _OF_THE_FIRST_HOST))
        self.results = Mirror(self.stage_dir, self._folder / stage, left_out)
        self.checkpoints = Mirror(Path(layout.CHECKPOINTS), self._folder / stage / "checkpoints")
        self.board = S3Board(
            (self._beside(manifest.sweep) if manifest.sweep else self._folder) / board.FOLDER
        )
        self._published: dict[str, object] = {}

    def bring_state(self) -> None:
        """Downloads what shows whether the stage has anything left to do."""
        self._bring(f"{self.stage}/{records.RECORD_FILE}")
        self.bring_cancellation()

    def bring_cancellation(self) -> None:
        self._bring(cancellation.FILE)

    @property
    def has_work(self) -> bool:
        is_over = records.is_final(records.read_record(self.stage_dir))
        return not is_over and not (self.run_dir / cancellation.FILE).exists()

    def fill(self, with_inputs: bool) -> None:
        """Downloads what earlier stages made, and what earlier jobs of this stage left."""
        makers = {needed["stage"] for needed in self.spec.inputs} | set(self.spec.requires)
        for maker in makers:
            self._bring(f"{maker}/{records.RECORD_FILE}")
        self.results.pull()
        self.checkpoints.assume_in_step()
        if (earlier := self.manifest.continued.get(self.stage)) and not any(
            Path(layout.CHECKPOINTS).iterdir()
        ):
            remote = self._beside(earlier) / "checkpoints"
            remote.download(remote.listing(), Path(layout.CHECKPOINTS))
        states = {(records.read_record(self.run_dir / maker) or {}).get("state") for maker in makers}
        if with_inputs and states <= {"succeeded"}:
            for name in {f"{needed['stage']}/{needed['folder']}" for needed in self.spec.inputs}:
                remote = self._stage_folder(name.partition("/")[0]) / name.partition("/")[2]
                remote.download(remote.listing(), self.run_dir / name)
        if (uploaded := Path(layout.CHANNELS, layout.DATA_CHANNEL)).is_dir():
            _graft(uploaded, Path("/"))

    def _stage_folder(self, stage: str) -> S3Folder:
        """Returns where a stage's files lie. A sweep's shared stages, and what is reused, belong to other runs."""
        if earlier := self.manifest.taken.get(stage):
            return self._beside(earlier)
        other = self.manifest.borrowed.get(stage)
        return (self._beside(other) if other else self._folder) / stage

    def _beside(self, other: str) -> S3Folder:
        output_path = os.environ[layout.FOLDER_VARIABLE].rpartition("/")[0]
        return S3Folder(f"{output_path}/{other}", self.region, self.manifest.kms_key)

    def _bring(self, name: str) -> None:
        stage, _, rest = name.partition("/")
        if (data := self._stage_folder(stage).read(rest) if rest else self._folder.read(name)) is not None:
            (self.run_dir / name).parent.mkdir(exist_ok=True)
            write_atomically(self.run_dir / name, data.decode())

    def secrets(self, hosts: int) -> dict[str, str]:
        wanted = (
            *self.spec.secrets,
            *self.spec.optional_secrets,
            *([contract.GROUP_SECRET] if hosts > 1 else []),
        )
        # A stage that has nothing left to do must not fail for a secret that has been cleared away.
        if not wanted or not self.secret_name or not self.has_work:
            return {}
        with trying_to(f"read the secret {self.secret_name} with the execution role"):
            answer = client("secretsmanager", self.region).get_secret_value(SecretId=self.secret_name)
        return {name: value for name, value in json.loads(answer["SecretString"]).items() if name in wanted}

    def publish(self, *, outcome_too: bool) -> None:
        """Uploads the first host's record, metrics and samples. An outcome waits until all files are in S3."""
        record = records.read_record(self.stage_dir)
        if not self._leads or not record or (records.is_final(record) and not outcome_too):
            return
        remote = self._folder / self.stage
        for name in _GROWING:
            file = self.stage_dir / name
            if file.exists() and self._published.get(name) != (size := file.stat().st_size):
                remote.write(name, file.read_bytes())
                self._published[name] = size
        record["metrics"] = records.latest_metrics(self.stage_dir)
        record.update(records.remarks(self.stage_dir))
        record["training_job"] = os.environ.get("TRAINING_JOB_NAME")
        if record != self._published.get(records.RECORD_FILE):
            remote.write(records.RECORD_FILE, json.dumps(record, indent=1).encode())
            self._published[records.RECORD_FILE] = record
        self._mark(record["state"] if records.is_final(record) else records.State.RUNNING.value)

    def _mark(self, state: str) -> None:
        manifest = self.manifest
        if manifest.sweep and self._published.get(layout.BOARD) != state:
            board = self._beside(manifest.sweep) / layout.BOARD
            # The record is in place, and `status` turns to it for a job that ended without a mark.
            with suppress(AwsError):
                board.write(layout.mark(manifest.name, self.stage, self.spec.round, state), b"")
                self._published[layout.BOARD] = state


def _graft(source: Path, target: Path) -> None:
    """Links everything in `source` into `target`, going down through the folders that both have."""
    for child in source.iterdir():
        place = target / child.name
        if child.is_dir() and place.is_dir():
            _graft(child, place)
        elif place.resolve() != child.resolve():
            place.unlink(missing_ok=True)
            place.symlink_to(child)
