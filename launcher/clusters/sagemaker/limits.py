"""Checks a CreateTrainingJob request against botocore's model of the service, and the rules that span fields.

botocore itself checks no maximum, pattern or enum. It is not imported here, so that a dry run stays fast.
"""

from __future__ import annotations

import gzip
import importlib.util
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from launcher.agent.files import write_atomically
from launcher.bootstrap.sagemaker import layout
from validations.errors import UsageError, suggest

_REQUEST = "CreateTrainingJobRequest"
_LONGEST_RUN = 28 * 86400
_TYPES: Mapping[str, tuple[type, ...]] = {
    "structure": (dict,), "map": (dict,), "list": (list,), "string": (str,), "boolean": (bool,),
    "integer": (int,), "long": (int,), "float": (int, float), "double": (int, float),
}  # fmt: skip
# The model's patterns are Java's. These classes occur only within brackets.
_JAVA_CLASSES = {r"\p{L}": r"\w", r"\p{N}": r"\d", r"\p{Z}": " \u00a0\u3000", r"\p{Alnum}": "a-zA-Z0-9"}
ECR_IMAGE = re.compile(
    r"(?P<account>\d{12})\.dkr[.-]ecr(-fips)?\.(?P<region>[\w-]+)\.[\w.-]+/(?P<repository>[^:@]+)"
    r"(:(?P<tag>[^@]+))?(@(?P<digest>.+))?"
)


@dataclass(frozen=True)
class Violation:
    path: str
    """This is the place within the request, such as `Tags.0.Value`."""
    problem: str
    value: object = None


def violations(request: Mapping[str, Any]) -> list[Violation]:
    return list(_against(_REQUEST, request, "")) or list(_across_fields(request))


def instance_types() -> list[str]:
    return list(_shapes()["TrainingInstanceType"]["enum"])


@cache
def _shapes() -> Mapping[str, Any]:
    """Returns the shapes that a request can hold. They are a fiftieth of the model, so they are kept in a cache."""
    spec = importlib.util.find_spec("botocore")
    if not spec or not spec.origin:
        raise UsageError("cluster=sm_jobs needs boto3. Install it with `pip install boto3`.")
    source = max(Path(spec.origin).parent.glob("data/sagemaker/*/service-2.json*"))
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    stat = source.stat()
    kept = home / "recipe-launcher" / f"sagemaker-shapes-{stat.st_size}-{stat.st_mtime_ns}.json"
    with suppress(OSError, ValueError):
        return dict(json.loads(kept.read_bytes()))
    data = source.read_bytes()
    every = json.loads(gzip.decompress(data) if source.suffix == ".gz" else data)["shapes"]
    shapes: dict[str, Any] = {}
    wanted = [_REQUEST]
    while wanted:
        name = wanted.pop()
        if name not in shapes:
            shape = shapes[name] = every[name]
            parts = [
                *shape.get("members", {}).values(),
                *filter(None, map(shape.get, ("member", "key", "value"))),
            ]
            wanted += [part["shape"] for part in parts]
            for described in (shape, *parts):
                described.pop("documentation", None)
    with suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(kept, json.dumps(shapes))
    return shapes


def _against(name: str, value: Any, path: str) -> Iterator[Violation]:
    shape = _shapes()[name]
    kind = shape["type"]
    if type(value) not in _TYPES.get(kind, (type(value),)):
        yield Violation(path, f"must be of the type {kind}", value)
        return
    yield from _bounds(shape, value, path)
    below = f"{path}." if path else ""
    if kind == "structure":
        for missing in (key for key in shape.get("required", ()) if key not in value):
            yield Violation(below + missing, "is required")
        for key, child in value.items():
            if key in shape["members"]:
                yield from _against(shape["members"][key]["shape"], child, below + key)
            else:
                yield Violation(
                    below + key, f"is no field. {suggest(key, shape['members'], most=8)}".strip(), child
                )
    elif kind == "list":
        for index, child in enumerate(value):
            yield from _against(shape["member"]["shape"], child, f"{below}{index}")
    elif kind == "map":
        for key, child in value.items():
            yield from _against(shape["key"]["shape"], key, f"{below}{key}")
            yield from _against(shape["value"]["shape"], child, f"{below}{key}")


def _bounds(shape: Mapping[str, Any], value: Any, path: str) -> Iterator[Violation]:
    unit = {"string": " characters", "list": " items", "map": " entries"}.get(shape["type"], "")
    size = len(value) if unit else value
    has = f"{'has' if unit else 'is'} {size}{unit}"
    if "max" in shape and size > shape["max"]:
        yield Violation(path, f"{has}, and SageMaker allows at most {shape['max']}", value)
    elif "min" in shape and size < shape["min"]:
        yield Violation(path, f"{has}, and SageMaker wants at least {shape['min']}", value)
    elif "enum" in shape and value not in shape["enum"]:
        yield Violation(
            path, f"is not one that SageMaker knows. {suggest(value, shape['enum'])}".strip(), value
        )
    elif pattern := shape.get("pattern"):
        for java, python in _JAVA_CLASSES.items():
            pattern = pattern.replace(java, python)
        # A later model may use more of Java's syntax. The service then has the last word.
        with suppress(re.error):
            if not re.fullmatch(pattern, value):
                yield Violation(path, f"must match {shape['pattern']}", value)


def _across_fields(request: Mapping[str, Any]) -> Iterator[Violation]:
    resources, stopping = request.get("ResourceConfig", {}), request.get("StoppingCondition", {})
    runtime, wait = stopping.get("MaxRuntimeInSeconds", 86400), stopping.get("MaxWaitTimeInSeconds")
    if runtime > _LONGEST_RUN:
        problem = "is over SageMaker's 28 days. Shorten it"
        yield Violation("StoppingCondition.MaxRuntimeInSeconds", problem, runtime)
    if request.get("EnableManagedSpotTraining"):
        if not wait or wait <= runtime:
            problem = f"must be longer than the stage's time limit of {runtime} seconds"
            yield Violation("StoppingCondition.MaxWaitTimeInSeconds", problem, wait)
        for field in ("KeepAlivePeriodInSeconds", "TrainingPlanArn"):
            if resources.get(field):
                yield Violation(f"ResourceConfig.{field}", "cannot go with spot. Drop one", resources[field])
    elif wait:
        yield Violation("StoppingCondition.MaxWaitTimeInSeconds", "is for spot alone. Set spot=true", wait)
    if request.get("EnableNetworkIsolation"):
        problem = "would cut the job off from S3, where it keeps its record and outputs. Use a VPC instead"
        yield Violation("EnableNetworkIsolation", problem, True)
    for index, tag in enumerate(request.get("Tags", ())):
        if tag["Key"].lower().startswith("aws:"):
            yield Violation(f"Tags.{index}.Key", "starts with aws:, which AWS keeps for itself", tag["Key"])
    yield from _channels(request)
    yield from _image(request)


def _channels(request: Mapping[str, Any]) -> Iterator[Violation]:
    channels = request.get("InputDataConfig", ())
    names = [channel["ChannelName"] for channel in channels]
    if layout.CODE_CHANNEL not in names:
        yield Violation(
            "InputDataConfig", f"lacks the channel {layout.CODE_CHANNEL}, which holds the code", names
        )
    for name in {name for name in names if names.count(name) > 1}:
        yield Violation("InputDataConfig", "has this channel twice. Choose another name", name)
    if "VpcConfig" not in request and any("FileSystemDataSource" in c["DataSource"] for c in channels):
        yield Violation("VpcConfig.Subnets", "a file system needs a VPC. Set subnets and security_group_ids")


def _image(request: Mapping[str, Any]) -> Iterator[Violation]:
    algorithm, path = request.get("AlgorithmSpecification", {}), "AlgorithmSpecification.TrainingImage"
    image, region = (
        algorithm.get("TrainingImage", ""),
        request.get("Environment", {}).get(layout.REGION_VARIABLE),
    )
    if algorithm.get("TrainingImageConfig", {}).get("TrainingRepositoryAccessMode") == "Vpc":
        if "VpcConfig" not in request:
            yield Violation(
                "VpcConfig.Subnets", "a private registry needs a VPC. Set subnets and security_group_ids"
            )
    elif not (found := ECR_IMAGE.fullmatch(image)):
        problem = (
            "is not in a private ECR registry, from which SageMaker pulls. Push it there, or drop `container`"
        )
        yield Violation(path, problem, image)
    elif region not in (found["region"], layout.OPEN_REGION):
        yield Violation(
            path, f"lies in {found['region']}, but the job runs in {region}. Use one region", image
        )
