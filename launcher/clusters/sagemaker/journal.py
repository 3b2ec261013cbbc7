"""Keeps `submission.json`: where a run went, and what is being sent. Each step is noted before it is taken."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from launcher.agent.files import write_atomically
from launcher.bootstrap.sagemaker.aws import client, delete_secret, trying_to
from launcher.bootstrap.sagemaker.layout import Manifest
from launcher.bootstrap.sagemaker.s3 import S3Folder
from launcher.clusters.sagemaker.account import Place
from validations.errors import ClusterError

JOURNAL = "submission.json"


@dataclass
class Journal:
    place: Place
    finished: int = 0
    """This counts the submissions so far. Stages that are submitted again get new names."""
    sending: list[str] = field(default_factory=list)
    """These are the stages of a submission that has begun and not finished."""
    name: str = ""
    """This names that submission's training job, or its pipeline if it has several stages."""
    secret: str | None = None
    format: int = 1

    @classmethod
    def read(cls, run_dir: Path) -> Journal | None:
        if not (run_dir / JOURNAL).exists():
            return None
        data = json.loads((run_dir / JOURNAL).read_text(encoding="utf-8"))
        return cls(**{**data, "place": Place(**data["place"])})

    def write(self, run_dir: Path) -> None:
        write_atomically(run_dir / JOURNAL, json.dumps(asdict(self), indent=2) + "\n")

    def folder(self, manifest: Manifest) -> S3Folder:
        return S3Folder(self.place.output_path, self.place.region, manifest.kms_key) / manifest.name

    def started(self) -> str | None:
        """Returns the job or execution that an unfinished submission got as far as starting."""
        if not self.sending:
            return None
        with trying_to(f"look for {self.name}", absent_ok=True):
            sagemaker = client("sagemaker", self.place.region)
            if len(self.sending) == 1:
                sagemaker.describe_training_job(TrainingJobName=self.name)
                return self.name
            found = sagemaker.list_pipeline_executions(PipelineName=self.name)["PipelineExecutionSummaries"]
            return str(found[0]["PipelineExecutionArn"]) if found else None
        return None

    def require_its_account(self) -> None:
        """Refuses another account's credentials, to which the run's jobs would seem to be gone."""
        # A job runs in the account of its execution role.
        own = self.place.role.split(":")[4]
        with trying_to("sign in to AWS"):
            account = client("sts", self.place.region).get_caller_identity()["Account"]
        if account != own:
            raise ClusterError(
                f"the run went to the AWS account {own}, and these credentials are of {account}. "
                "Set AWS_PROFILE as it was then."
            )

    def discard_secret(self, run_dir: Path) -> None:
        if self.secret:
            delete_secret(self.secret, self.place.region)
            self.secret = None
            self.write(run_dir)
