"""Detects this machine's hardware without importing torch."""

import json
import os
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from launcher.hardware.instance import Instance
from launcher.settings.kinds import Device


def detect_instance(environment: Mapping[str, str] = os.environ) -> Instance:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    machine = Instance("cpu", vcpus=os.cpu_count(), memory_mib=memory // 2**20)
    return _with_gpus(machine, environment) or _with_trainium(machine) or machine


def _query(program: str, *arguments: str) -> str:
    path = shutil.which(program)
    return _output(path, *arguments) if path else ""


@cache
def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout
    except (subprocess.SubprocessError, OSError):
        return ""


def _with_gpus(machine: Instance, environment: Mapping[str, str]) -> Instance | None:
    listing = _query(
        "nvidia-smi", "--query-gpu=index,uuid,name,memory.total", "--format=csv,noheader,nounits"
    )
    rows = (line.split(",") for line in listing.splitlines())
    gpus = [[cell.strip() for cell in row] for row in rows if len(row) == 4]
    if (visible := environment.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = [name.strip() for name in visible.split(",") if name.strip()]
        uuids = tuple(name for name in names if name.startswith("GPU-"))
        slices = any(name.startswith("MIG-") for name in names)
        gpus = gpus[:1] if slices else [gpu for gpu in gpus if gpu[0] in names or gpu[1].startswith(uuids)]
    if not gpus:
        return None
    return replace(
        machine,
        name=f"{len(gpus)} x {gpus[0][2]}",
        device=Device.GPU,
        device_count=len(gpus),
        device_name=gpus[0][2],
        device_maker="NVIDIA",
        device_memory_mib=min((int(gpu[3]) for gpu in gpus if gpu[3].isdigit()), default=None),
    )


def _with_trainium(machine: Instance) -> Instance | None:
    try:
        chips = json.loads(_query("neuron-ls", "--json-output"))
        cores, memory = int(chips[0]["nc_count"]), int(chips[0]["memory_size"])
    except (ValueError, LookupError, TypeError):
        return None
    return replace(
        machine,
        name=f"{len(chips)} x Trainium",
        device=Device.TRAINIUM,
        device_count=len(chips),
        device_name="Trainium",
        device_maker="AWS",
        device_memory_mib=memory // 2**20,
        cores_per_device=cores,
    )
