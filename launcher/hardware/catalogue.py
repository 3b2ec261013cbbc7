"""Finds the Instance for an `instance_type`: in AWS's table, as a plain shape, or as the user describes it."""

import csv
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from launcher.hardware.instance import CPU, Instance
from launcher.settings.kinds import Device
from validations.errors import suggest
from validations.types import Settings

GPU_MEMORY_GIB: Mapping[str, float] = {
    "t4": 16, "v100": 16, "a10": 22.35, "a10g": 22.35, "l4": 22.35, "rtx3090": 24, "rtx4090": 24, "rtx5090": 32,
    "a100": 40, "a40": 44.7, "l40": 44.7, "l40s": 44.7, "a6000": 48, "h100": 80, "gh200": 95, "h200": 141,
    "b200": 179, "b300": 268, "mi300x": 192,
}  # fmt: skip
"""Plain shapes take these sizes. Cards that reserve memory for error correction show less than is nominal."""

LIST_PRICES_ARE = "EC2's on-demand price in us-east-1 on 2026-07-20"

_SHAPE = re.compile(r"(?P<gpu>[a-z][a-z0-9]*?)(-(?P<gib>[1-9]\d*)gb?)?x(?P<count>[1-9]\d*)")
_AWS_CPU_TYPE = re.compile(
    r"([acdfhimrtuxz]|hpc|i[ms]|vt)\d[a-z0-9-]*\.(nano|micro|small|medium|\d*x?large|metal(-\d+xl)?)"
)


class InstanceDescription(Settings):
    """Describes an `instance_type` that is newer than the table, or corrects one in it."""

    devices: NonNegativeInt | None = None
    """GPUs or Trainium chips a node."""
    device_memory_gib: PositiveFloat | None = None
    """Memory of one device."""
    cores_per_device: PositiveInt | None = None
    """Logical Neuron cores a chip."""
    efa_interfaces: NonNegativeInt | None = None
    """EFA interfaces a node."""


class UnknownInstanceError(Exception):
    """The message says how to name or describe the instance type."""


def device_of_family(name: str) -> Device:
    if name.startswith("trn"):
        return Device.TRAINIUM
    return Device.GPU if name.startswith(("p", "g")) else Device.CPU


@cache
def _table() -> list[dict[str, str]]:
    lines = Path(__file__).with_name("aws_instances.csv").read_text().splitlines()
    return list(csv.DictReader(line for line in lines if not line.startswith("#")))


@cache
def list_prices() -> Mapping[str, float]:
    """Returns EC2's on-demand dollars an hour, by instance type."""
    return {row["type"]: float(row["price"]) for row in _table() if row["price"]}


@cache
def aws_instances() -> Mapping[str, Instance]:
    instances = {}
    for row in _table():
        device = device_of_family(row["type"])
        # Inferentia, Gaudi and the like cannot train here; the name is kept so that the plan can say so.
        usable = device is not Device.CPU
        instances[row["type"]] = Instance(
            name=row["type"],
            device=device,
            device_count=int(row["count"]) if usable else 0,
            device_name=row["device"],
            device_maker=row["maker"],
            device_memory_mib=int(row["device_memory"]) if usable else None,
            cores_per_device=int(row["cores"]) if usable else 1,
            efa_interfaces=int(row["efa"]),
            vcpus=int(row["vcpus"]),
            memory_mib=int(row["memory"]),
            on_aws=True,
        )
    return instances


def find_instance(instance_type: str, description: InstanceDescription | None = None) -> Instance:
    name = instance_type.strip().lower().removeprefix("ml.")
    description = description or InstanceDescription()
    instance = CPU if name == "cpu" else aws_instances().get(name) or _plain_shape(name)
    if instance is None:
        if description.devices is None and not _AWS_CPU_TYPE.fullmatch(name):
            count = re.search(r"x\d+$", name)
            shapes = [gpu + (count[0] if count else "x8") for gpu in GPU_MEMORY_GIB]
            raise UnknownInstanceError(
                f"{suggest(name, ['cpu', *aws_instances(), *shapes])} For a type that is newer than our table, "
                "add instance.devices=N (and instance.device_memory_gib, instance.efa_interfaces). "
                "Outside AWS, name a shape such as h100x8 or a100-80gx4".lstrip()
            )
        instance = Instance(name, device_of_family(name), on_aws="." in name)
    if instance.device is Device.CPU:
        return instance
    described = {
        "device_count": description.devices,
        "device_memory_mib": description.device_memory_gib and int(description.device_memory_gib * 1024),
        "cores_per_device": description.cores_per_device,
        "efa_interfaces": description.efa_interfaces,
    }
    return replace(instance, **{key: value for key, value in described.items() if value is not None})  # type: ignore[arg-type]


def _plain_shape(name: str) -> Instance | None:
    match = _SHAPE.fullmatch(name)
    gib = match and float(match["gib"] or GPU_MEMORY_GIB.get(match["gpu"], 0))
    if not match or not gib:
        return None
    return Instance(
        name=name,
        device=Device.GPU,
        device_count=int(match["count"]),
        device_name=match["gpu"].upper(),
        device_maker="AMD" if match["gpu"].startswith("mi") else "NVIDIA",
        device_memory_mib=int(gib * 1024),
    )
