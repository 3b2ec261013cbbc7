"""Builds each stage's CreateTrainingJob request, and names the key behind what SageMaker would refuse in it."""

import json
import re
from collections.abc import Iterator
from typing import Any

from launcher.agent import contract
from launcher.agent.adoption import CHECKPOINTS
from launcher.bootstrap.sagemaker import layout
from launcher.clusters.sagemaker import images, limits, sizing
from launcher.clusters.sagemaker.channels import channels, sweep_folder, uploads
from launcher.clusters.sagemaker.settings import KEY, JobsConfig
from launcher.hardware.catalogue import aws_instances
from launcher.plan import Artifact, Job, Plan, Taken
from launcher.runs.names import dns_label
from launcher.settings.base import config_key
from launcher.settings.dotted import merge, without_nulls
from launcher.settings.external import IMAGE_RECIPE
from validations.errors import Fault

_ONE_DAY = 86400
_LONGEST_NAME = 59
"""SageMaker allows 63 characters, and a later submission of the same run adds its number."""
_START = (
    f"import sys; sys.path.insert(0, '{layout.CHANNELS}/{layout.CODE_CHANNEL}/{contract.RUNTIME_FILE}'); "
    "from launcher.bootstrap.sagemaker.entry import main; main()"
)
_FOR_THE_IMAGE = {
    "sagemaker_recipe_local_path": json.dumps(f"{layout.CHANNELS}/{layout.RECIPE_CHANNEL}/{IMAGE_RECIPE}")
}
"""The SDK's estimator gives an LLMFT or verl job this one hyperparameter, and writes its value as JSON."""
_KEYS = {
    "RoleArn": f"{KEY}.role",
    "AlgorithmSpecification.TrainingImage": "container",
    "AlgorithmSpecification.ContainerEntrypoint": "python",
    "InputDataConfig": f"{KEY}.inputs",
    "OutputDataConfig.KmsKeyId": f"{KEY}.kms_key",
    "ResourceConfig.InstanceType": "instance_type",
    "ResourceConfig.VolumeKmsKeyId": f"{KEY}.volume_kms_key",
    "ResourceConfig.KeepAlivePeriodInSeconds": f"{KEY}.keep_alive",
    "ResourceConfig.TrainingPlanArn": f"{KEY}.training_plan_arn",
    "VpcConfig.Subnets": f"{KEY}.subnets",
    "VpcConfig.SecurityGroupIds": f"{KEY}.security_group_ids",
    "StoppingCondition.MaxRuntimeInSeconds": "run.time_limit",
    "StoppingCondition.MaxWaitTimeInSeconds": f"{KEY}.max_wait",
    "TensorBoardOutputConfig": f"{KEY}.tensorboard_config",
    "Tags": f"{KEY}.tags",
}


def manifest(config: JobsConfig, plan: Plan) -> layout.Manifest:
    data = (Artifact.CORPUS, Artifact.DATASET)
    return layout.Manifest(
        run_id=plan.run_id,
        name=dns_label(plan.run_id, _LONGEST_NAME),
        stages=[job.name for job in plan.jobs],
        dependency=plan.dependency,
        after=plan.after.job_ids[0] if plan.after and not plan.after.run_dir else None,
        role=config.role,
        output_path=config.output_path and config.output_path.rstrip("/"),
        region=config.region,
        kms_key=config.kms_key,
        tags=_tags(config),
        secrets=list(plan.secrets),
        optional_secrets=list(plan.optional_secrets),
        uploads={job.name: uploads(job) for job in plan.jobs},
        data_stages=sorted({taken.stage for job in plan.jobs for taken in job.inputs if taken.kind in data}),
        tensorboard_dir=_tensorboard_dir(config),
        borrowed={stage: dns_label(run_id, _LONGEST_NAME) for stage, run_id in plan.borrowed.items()},
        taken={name: _in_s3(one) for name, one in plan.taken.items() if one.part != CHECKPOINTS},
        continued={name: _in_s3(one) for name, one in plan.taken.items() if one.part == CHECKPOINTS},
        sweep=sweep_folder(plan),
        last_stage=next((name for name, own in plan.edges.items() if len(own) == len(plan.edges) - 1), None),
        recipes={job.name: IMAGE_RECIPE for job in plan.jobs if IMAGE_RECIPE in job.files},
    )


def _in_s3(taken: Taken) -> str:
    """Nothing is copied within S3, so the files are still where they were made."""
    place = taken.origin or taken.place
    return f"{dns_label(place.run, _LONGEST_NAME)}/{place.stage}"


def request(config: JobsConfig, plan: Plan, job: Job) -> dict[str, Any]:
    name = dns_label(plan.run_id, _LONGEST_NAME)
    folder = f"{(config.output_path or layout.OPEN_OUTPUT_PATH).rstrip('/')}/{name}"
    stage = re.sub(r"[^a-z0-9]+", "-", job.name.lower())[:24].strip("-") or "stage"
    instance_type, runtime = sizing.instance_type_of(config, job), job.time_limit or _ONE_DAY
    events = config.tensorboard_config.output_path
    uses_plan = job.instance.device_count or not any(other.instance.device_count for other in plan.jobs)
    built = {
        "TrainingJobName": f"{dns_label(plan.run_id, _LONGEST_NAME - len(stage) - 1)}-{stage}",
        "RoleArn": config.role or layout.OPEN_ROLE,
        "AlgorithmSpecification": {
            "TrainingImage": _image(config, job),
            "TrainingInputMode": "File",
            "ContainerEntrypoint": [plan.python, "-c", _START],
            "ContainerArguments": [job.name],
        },
        # The user's variables are in run.sh, where no limit of SageMaker's applies.
        "Environment": {
            layout.FOLDER_VARIABLE: folder,
            layout.REGION_VARIABLE: config.region or layout.OPEN_REGION,
        },
        "HyperParameters": _FOR_THE_IMAGE if IMAGE_RECIPE in job.files else None,
        "InputDataConfig": channels(config, plan, job, folder),
        "OutputDataConfig": {
            "S3OutputPath": f"{folder}/artifacts",
            "CompressionType": "NONE",
            "KmsKeyId": config.kms_key,
        },
        "CheckpointConfig": {"S3Uri": f"{folder}/{job.name}/checkpoints/", "LocalPath": layout.CHECKPOINTS},
        "ResourceConfig": {
            "InstanceType": instance_type,
            "InstanceCount": job.nodes,
            "VolumeSizeInGB": sizing.volume_size(config, job),
            "VolumeKmsKeyId": None if sizing.HAS_NVME.match(instance_type) else config.volume_kms_key,
            "KeepAlivePeriodInSeconds": config.keep_alive,
            "TrainingPlanArn": config.training_plan_arn if uses_plan else None,
        },
        "StoppingCondition": {
            "MaxRuntimeInSeconds": runtime,
            "MaxWaitTimeInSeconds": config.max_wait or (runtime + _ONE_DAY if config.spot else None),
        },
        "EnableManagedSpotTraining": config.spot or None,
        "VpcConfig": {"Subnets": list(config.subnets), "SecurityGroupIds": list(config.security_group_ids)}
        if config.subnets or config.security_group_ids
        else None,
        "TensorBoardOutputConfig": events
        and {
            "S3OutputPath": f"{events.rstrip('/')}/{name}/{job.name}",
            "LocalPath": _tensorboard_dir(config),
        },
        "Tags": _tags(config) or None,
    }
    return without_nulls(merge(without_nulls(built), config.patch))


def _image(config: JobsConfig, job: Job) -> str | None:
    if job.container != images.DEFAULT:
        return job.container
    registry = images.registry(config.region) if config.region else layout.OPEN_REGISTRY
    return f"{registry}/{images.BY_DEVICE[job.device]}"


def _tags(config: JobsConfig) -> list[dict[str, str]]:
    return [{"Key": key, "Value": value} for key, value in config.tags.items()]


def _tensorboard_dir(config: JobsConfig) -> str | None:
    settings = config.tensorboard_config
    return settings.output_path and (settings.container_logs_path or "/opt/ml/output/tensorboard")


def check_request(config: JobsConfig, plan: Plan, job: Job) -> Iterator[Fault]:
    instance = job.instance
    yield from sizing.check_memory(config, job)
    if job.container == images.DEFAULT and instance.device_count and instance.device_name in images.TOO_OLD:
        problem = f"the default image's CUDA does not run on the {instance.device_name}"
        yield Fault("instance_type", problem, "Choose a newer type, or set `container`", instance.name)
    for violation in limits.violations(request(config, plan, job)):
        key = next(
            (key for path, key in _KEYS.items() if violation.path.startswith(path)), f"{KEY}.output_path"
        )
        if _is_patched(config.patch, violation.path):
            yield Fault(f"{KEY}.patch.{violation.path}", violation.problem, value=violation.value)
        elif key == "instance_type" and instance.name != "cpu":
            yield Fault(key, "SageMaker trains on no such type", _other_types(job), instance.name)
        else:
            key = {
                "instance_type": f"{KEY}.cpu_instance_type",
                "run.time_limit": f"{config_key(job.name)}.run.time_limit",
            }.get(key, key)
            yield Fault(key, f"the request's {violation.path}: {violation.problem}", value=violation.value)


def _is_patched(patch: object, path: str) -> bool:
    for name in path.split("."):
        if not isinstance(patch, dict):
            return True
        if name not in patch:
            return False
        patch = patch[name]
    return True


def _other_types(job: Job) -> str:
    offered = [known for known in aws_instances().values() if f"ml.{known.name}" in limits.instance_types()]
    alike = [known.name for known in offered if known.device_name == job.instance.device_name]
    choice = ", ".join(alike) or ("p5.48xlarge" if job.instance.device_count else "m5.2xlarge")
    return f"Name an AWS type such as {choice}. For one that is newer than your botocore, upgrade that"
