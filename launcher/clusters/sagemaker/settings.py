"""Defines the keys of `cluster=sm_jobs`."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt

from validations.types import Duration, Items, Line, Passthrough, Settings

KEY = "cluster.sm_jobs_config"


def _s3_uri(value: str) -> str:
    if not re.fullmatch(r"s3://[a-z0-9][a-z0-9.-]{1,61}[a-z0-9](/.*)?", value):
        raise ValueError("is not an S3 address. Write s3://bucket/folder, with the bucket in lower case")
    return value


def _region(value: str) -> str:
    if not re.fullmatch(r"[a-z]+(-[a-z]+)+-\d+", value):
        raise ValueError("is not a region, such as us-east-1")
    return value


def _own_folder(value: str) -> str:
    if not value.startswith("/") or re.match(r"/opt/ml/?$|/opt/ml/(input|model|checkpoints)\b|/$", value):
        raise ValueError(
            "must be an absolute path that serves nothing else, such as /opt/ml/output/tensorboard"
        )
    return value


S3Uri = Annotated[Line, AfterValidator(_s3_uri)]


class FileSystem(Settings):
    id: Line | None = None
    """An EFS or FSx for Lustre file system, `fs-...`. It needs `subnets` and `security_group_ids`."""
    type: Literal["EFS", "FSxLustre"] | None = None
    """Which of the two it is."""
    directory_path: Line | None = None
    """The folder to mount. On FSx it starts with the mount name."""
    access_mode: Literal["ro", "rw"] = "ro"
    """Whether jobs may write to it."""
    channel: Line = "training"
    """It appears at `/opt/ml/input/data/<channel>`."""


class Inputs(Settings):
    s3: dict[Line, S3Uri | None] = Field(default_factory=dict)
    """S3 folders or files by channel. Each appears at `/opt/ml/input/data/<channel>`."""
    s3_mode: Literal["File", "FastFile"] = "File"
    """`File` copies them before the start; `FastFile` streams them."""
    file_system: FileSystem = FileSystem()


class TensorBoard(Settings):
    output_path: S3Uri | None = None
    """Where SageMaker copies each stage's `tensorboard/` while it runs."""
    container_logs_path: Annotated[Line, AfterValidator(_own_folder)] | None = None
    """Where that folder lies in the container. By default `/opt/ml/output/tensorboard`."""


class JobsConfig(Settings):
    role: Line | None = None
    """The execution role's ARN. By default `$SAGEMAKER_ROLE_ARN`, or the caller's role if SageMaker may assume it."""
    output_path: S3Uri | None = None
    """Where run folders lie in S3. By default `s3://sagemaker-<region>-<account>/recipe-launcher`."""
    region: Annotated[Line, AfterValidator(_region)] | None = None
    """By default that of your AWS configuration."""
    inputs: Inputs = Inputs()
    tensorboard_config: TensorBoard = TensorBoard()
    wait: bool = False
    """Follow the run after submitting it. Interrupting that leaves the run going."""
    cpu_instance_type: Line | None = None
    """For `instance_type=cpu`, and for stages that use no accelerator. By default `ml.m5.2xlarge`, or the
    smallest `m5` with the memory for a large model."""
    volume_size: PositiveInt | None = None
    """Gigabytes of disk a host: by default 100, plus what a large model needs. Instances with NVMe disks
    have their fixed size instead."""
    max_upload_gib: PositiveFloat = 10
    """The most data that a stage may take along from this machine."""
    subnets: Items[Line] = ()
    """Run in these subnets of your VPC."""
    security_group_ids: Items[Line] = ()
    """Their security groups. One must let its members reach each other on every port."""
    kms_key: Line | None = None
    """Encrypts what the run writes to S3, and its secret."""
    volume_kms_key: Line | None = None
    """Encrypts the hosts' EBS volumes. NVMe disks are encrypted by their hardware instead."""
    tags: dict[Line, Line] = Field(default_factory=dict)
    """For the jobs, the pipeline and the secret."""
    spot: bool = False
    """Managed spot training. An interrupted stage goes on from its newest checkpoint."""
    max_wait: Duration | None = None
    """With `spot`: a stage's time limit plus the wait for capacity. By default a day more than the limit."""
    keep_alive: Duration | None = None
    """Keep the hosts in a warm pool for this long after a stage."""
    training_plan_arn: Line | None = None
    """Reserved capacity, for the stages that use accelerators."""
    patch: Passthrough = Field(default_factory=dict)
    """Merged into each CreateTrainingJob request. Mappings merge, a list replaces, and null removes."""


class SageMakerSettings(Settings):
    sm_jobs_config: JobsConfig = JobsConfig()
