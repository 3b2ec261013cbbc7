"""Brings data to a stage, through the user's channels and by uploads from this machine."""

from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from launcher.bootstrap.sagemaker import layout
from launcher.clusters.absent_inputs import absence_warning, may_be_in_the_image
from launcher.clusters.sagemaker import images
from launcher.clusters.sagemaker.local_data import files_of
from launcher.clusters.sagemaker.settings import KEY, JobsConfig
from launcher.plan import Job, Plan
from launcher.runs.names import dns_label
from launcher.settings.base import config_key
from launcher.settings.external import IMAGE_RECIPE
from validations.errors import Fault

_USE_A_CHANNEL = f"Put it in S3, set {KEY}.inputs.s3.NAME=s3://..., and read {layout.CHANNELS}/NAME"
_SAGEMAKERS_OWN = ("/opt/ml/model", "/opt/ml/output", layout.CHECKPOINTS)


def channels(config: JobsConfig, plan: Plan, job: Job, folder: str) -> list[dict[str, Any]]:
    """Earlier stages' outputs are no channels: SageMaker would fail the job where one is missing."""
    found = [_s3_channel(layout.CODE_CHANNEL, f"{folder}/{layout.CODE_CHANNEL}/", "File")]
    if sent := uploads(job):
        output_path, _, run = folder.rpartition("/")
        data = layout.data_folder(run, sweep_folder(plan), job.name, sent)
        found.append(_s3_channel(layout.DATA_CHANNEL, f"{output_path}/{data}/", "File"))
    if IMAGE_RECIPE in job.files:
        found.append(_s3_channel(layout.RECIPE_CHANNEL, f"{folder}/{layout.RECIPES}/{job.name}/", "File"))
    # A script or an image may read any channel. Our own stages are spared those that only others name.
    reads_any = job.code or IMAGE_RECIPE in job.files
    unused = set() if reads_any else {name for other in plan.jobs for name in _named(other)} - _named(job)
    return found + [channel for channel in _given(config) if channel["ChannelName"] not in unused]


def sweep_folder(plan: Plan) -> str | None:
    return plan.sweep and dns_label(plan.sweep, 63)


def _given(config: JobsConfig) -> Iterator[dict[str, Any]]:
    for name, uri in config.inputs.s3.items():
        if uri:
            # Without the slash, data/train would also bring data/train-old.
            is_file = uri.count("/") > 2 and "." in uri.rpartition("/")[2]
            yield _s3_channel(name, uri if is_file else uri.rstrip("/") + "/", config.inputs.s3_mode)
    system = config.inputs.file_system
    if system.id and system.type and system.directory_path:
        source = {
            "FileSystemId": system.id,
            "FileSystemType": system.type,
            "DirectoryPath": system.directory_path,
            "FileSystemAccessMode": system.access_mode,
        }
        yield {
            "ChannelName": system.channel,
            "DataSource": {"FileSystemDataSource": source},
            "InputMode": "File",
        }


def _s3_channel(name: str, uri: str, mode: str) -> dict[str, Any]:
    source = {"S3DataType": "S3Prefix", "S3Uri": uri, "S3DataDistributionType": "FullyReplicated"}
    return {"ChannelName": name, "DataSource": {"S3DataSource": source}, "InputMode": mode}


def _reads(job: Job) -> Iterator[tuple[str, str]]:
    """Yields the key and path of all that the job reads, except what a mount brings."""
    return ((key, path) for key, paths in job.reads.items() for path in paths if not job.is_mounted(path))


def _channel_of(path: str) -> str | None:
    inside = path.startswith(f"{layout.CHANNELS}/")
    return PurePosixPath(path).relative_to(layout.CHANNELS).parts[0] if inside else None


def _named(job: Job) -> set[str]:
    return {name for _, path in _reads(job) if (name := _channel_of(path))}


def uploads(job: Job) -> dict[str, str]:
    """Maps each path or pattern in the container to the one on this machine."""
    wanted = {path: path for _, path in _reads(job) if not _channel_of(path)}
    wanted |= {mount.target: mount.source for mount in job.mounts}
    return {target: source for target, source in wanted.items() if any(files_of(target, source))}


def check_data(config: JobsConfig, job: Job) -> Iterator[Fault]:
    system = config.inputs.file_system
    parts = {"id": system.id, "type": system.type, "directory_path": system.directory_path}
    for name in (name for name, value in parts.items() if not value and any(parts.values())):
        yield Fault(
            f"{KEY}.inputs.file_system.{name}",
            "is missing",
            "A file system needs id, type and directory_path",
        )
    if job.storage and not any(PurePosixPath(job.storage).is_relative_to(own) for own in _SAGEMAKERS_OWN):
        yield Fault(
            f"{config_key(job.name)}.exp_manager.exp_dir",
            "on SageMaker, outputs and checkpoints go to S3",
            f"Remove it, and set {KEY}.output_path",
            str(PurePosixPath(job.storage).parents[1]),
        )
    sent = uploads(job)
    for mount in job.mounts:
        if not mount.read_only:
            problem = "SageMaker mounts nothing of this machine, so what a job wrote there would be lost"
            yield Fault("container_mounts", problem, "Add :ro to upload a copy, or use a channel", str(mount))
        elif mount.target not in sent:
            yield Fault("container_mounts", "there is no file here to upload", _USE_A_CHANNEL, str(mount))
    given = {channel["ChannelName"] for channel in _given(config)}
    if IMAGE_RECIPE in job.files and layout.RECIPE_CHANNEL in given:
        problem = f"has a channel {layout.RECIPE_CHANNEL}, where the image looks for the recipe"
        yield Fault(f"{KEY}.inputs", problem, "Give yours another name")
    for key, path in _reads(job):
        if (channel := _channel_of(path)) and channel not in given:
            cure = f"Set {KEY}.inputs.s3.{channel}=s3://..."
            yield Fault(key, f"there is no channel {channel}", cure, path)
        elif not channel and path not in sent and not may_be_in_the_image(job, path, images.DEFAULT):
            yield Fault(key, "there is no file here to upload", f"Check the path. Or: {_USE_A_CHANNEL}", path)
    for key, uri in _models_in_s3(job.config, config_key(job.name)):
        yield Fault(key, "a model is not read straight from S3", _USE_A_CHANNEL, uri)
    yield from _check_size(config, job, sent)


def data_warnings(job: Job) -> Iterator[str]:
    for key, path in _reads(job):
        if not _channel_of(path) and not any(files_of(path, path)):
            yield absence_warning(job, key, path)


def _models_in_s3(value: object, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, child in value.items():
            yield from _models_in_s3(child, f"{key}.{name}")
    elif key.endswith("name_or_path") and isinstance(value, str) and value.startswith("s3://"):
        yield key, value


def _check_size(config: JobsConfig, job: Job, sent: dict[str, str]) -> Iterator[Fault]:
    total = 0
    for target, source in sent.items():
        for _, file in files_of(target, source):
            total += file.stat().st_size
            if total > config.max_upload_gib * 2**30:
                key = next((key for key, path in _reads(job) if path == source), "container_mounts")
                problem = f"{job.name} would upload over {config.max_upload_gib:g} GiB from this machine"
                yield Fault(key, problem, f"{_USE_A_CHANNEL}; or raise {KEY}.max_upload_gib", source)
                return
