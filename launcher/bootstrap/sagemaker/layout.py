"""Says where things lie: in the run folder, in S3 and in the container.

<output_path>/<run>/  launcher/      runtime.zip, the stages' files, and the name of the run's secret
                      launcher-recipes/<stage>/  the recipe, for an image that starts the trainer itself
                      data/<stage>/  what the stage reads from the submitting machine, by absolute path
                      <stage>/       status.json, metrics.jsonl, samples.jsonl, logs/, output/, checkpoints/
                      artifacts/     SageMaker's own copy of /opt/ml/model
<output_path>/<sweep>/  data/<digest>/   in place of data/<stage>/, once for the points that read the same files
                        states/          an empty file for each state that a stage has reached
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

CHANNELS = "/opt/ml/input/data"
CHECKPOINTS = "/opt/ml/checkpoints"
CODE_CHANNEL = "launcher"
DATA_CHANNEL = "launcher-data"
RECIPE_CHANNEL = "recipe"
"""The entry points of AWS's images for LLMFT and verl read the recipe from this channel."""

STAGE_FILES = "stages.tar.gz"
SECRET_NAME = "secret-name"
IMAGE_START = "image-start.json"
"""Submission writes to this file of a stage how Docker would start the image for a training job."""
REQUEST = "request.json"
MANIFEST = "sagemaker.json"
RECIPES = "launcher-recipes"
BOARD = "states"

GRACE_SECONDS = 100
"""SageMaker gives a job that it stops 120 seconds. A checkpoint may take this many, and the uploads get the rest."""

FOLDER_VARIABLE = "LAUNCHER_S3_FOLDER"
REGION_VARIABLE = "LAUNCHER_AWS_REGION"

# These stand in a request for what only credentials can tell. Submission fills them in.
OPEN_ROLE = "arn:aws:iam::000000000000:role/CHOSEN-AT-SUBMIT"
OPEN_OUTPUT_PATH = "s3://bucket-chosen-at-submit"
OPEN_REGION = "REGION-CHOSEN-AT-SUBMIT"
OPEN_REGISTRY = f"000000000000.dkr.ecr.{OPEN_REGION}.amazonaws.com"


def mark(run: str, stage: str, its_round: int, state: str) -> str:
    """Returns the name of a stage's file on its sweep's board, where one listing tells how all stages stand."""
    return f"{run}/{stage}.{its_round}.{state}"


def data_folder(run: str, sweep: str | None, stage: str, uploads: Mapping[str, str]) -> str:
    """Returns where a stage's uploaded data lies within the output path."""
    if not sweep:
        return f"{run}/data/{stage}"
    return f"{sweep}/data/{hashlib.sha256(json.dumps(sorted(uploads.items())).encode()).hexdigest()[:16]}"


@dataclass(frozen=True)
class Manifest:
    """`sagemaker.json` holds what submission and the entry point need beside the requests."""

    run_id: str
    name: str
    """This names the run's folder in S3, and its pipeline."""
    stages: list[str]
    dependency: str
    after: str | None
    """The run waits for this training job."""
    role: str | None
    output_path: str | None
    region: str | None
    kms_key: str | None
    tags: list[dict[str, str]]
    secrets: list[str]
    optional_secrets: list[str]
    uploads: dict[str, dict[str, str]]
    """For each stage, this maps paths and patterns in the container to those on the submitting machine."""
    data_stages: list[str]
    """The output of these stages is data for a later stage, and no model artifact."""
    tensorboard_dir: str | None
    borrowed: dict[str, str] = field(default_factory=dict)
    """Another run holds these stages. Each maps to the name of that run's folder in S3."""
    taken: dict[str, str] = field(default_factory=dict)
    """These folders have the files of another run's stage. Each maps to that stage's folder within the output path."""
    continued: dict[str, str] = field(default_factory=dict)
    """These stages start from the checkpoints in such a folder."""
    sweep: str | None = None
    """This names the folder of the run's sweep in S3."""
    last_stage: str | None = None
    """This stage waits for all others that run, so no job needs the run's secret after it."""
    recipes: dict[str, str] = field(default_factory=dict)
    """The image's entry point starts these stages. Each maps to its file that the channel `recipe` brings."""
    format: int = 1

    @classmethod
    def read(cls, run_dir: Path) -> Manifest:
        return cls(**json.loads((run_dir / MANIFEST).read_text(encoding="utf-8")))
