"""Checks a cluster: every rank joins, an all-reduce is verified, and hosts, devices and bandwidth are printed."""

import json
import os
import socket
import sys
import time
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from launcher.agent import contract
from launcher.agent.deadlines import deadline
from launcher.workloads.gpus import take_gpu
from validations.errors import LauncherError

_ROUNDS = 5
_TIMEOUT = timedelta(minutes=5)
_BACK_ENDS = {"gpu": "nccl", "trainium": "xla", "cpu": "gloo"}


def take_device(kind: str) -> tuple[Any, str]:
    """Returns this rank's device and the device's name."""
    if kind == "gpu":
        try:
            device = take_gpu(int(os.environ["LOCAL_RANK"]))
        except LauncherError as error:
            sys.exit(f"error: {socket.gethostname()}: {error}")
        return device, torch.cuda.get_device_name(device)
    if kind == "trainium":
        import torch_xla.distributed.xla_backend  # noqa: F401 (registers the backend)

        return torch.device("xla"), "NeuronCore"
    return torch.device("cpu"), "cpu"


def gather_text(text: str, device: Any) -> list[str]:
    """Returns every rank's text. It travels as tensors, since the object collectives would unpickle."""
    own = torch.tensor(list(text.encode().ljust(256)[:256]), dtype=torch.int32, device=device)
    everyone = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, own)
    return [bytes(row.tolist()).decode(errors="replace").strip() for row in everyone]


def verify_all_reduce(device: Any) -> None:
    ranks = dist.get_world_size()
    total = torch.full((1024,), dist.get_rank() + 1, dtype=torch.int32, device=device)
    dist.all_reduce(total)
    expected = ranks * (ranks + 1) // 2
    if wrong := [value for value in total.tolist() if value != expected]:
        sys.exit(f"error: rank {dist.get_rank()} got {wrong[0]} from an all-reduce whose sum is {expected}")


def bus_bandwidth(device: Any, size: int) -> float:
    """Measures the GB/s through each rank's link, as nccl-tests counts them."""
    data = torch.zeros(size // 4, device=device)

    def seconds(rounds: int) -> float:
        start = time.perf_counter()
        for _ in range(rounds):
            dist.all_reduce(data)
        data[0].item()  # waits for the device
        return time.perf_counter() - start

    seconds(1)
    ranks: int = dist.get_world_size()
    return size * _ROUNDS / seconds(_ROUNDS) * 2 * (ranks - 1) / ranks / 1e9


def main(kind: str) -> None:
    device, name = take_device(kind)
    # PyTorch's time-out does not cover NCCL's start. Trainium compiles its first collective, which takes longer.
    with nullcontext() if kind == "trainium" else deadline(2 * _TIMEOUT.total_seconds()):
        dist.init_process_group(_BACK_ENDS[kind], timeout=_TIMEOUT)
        members = gather_text(
            f"node {os.environ['NODE_RANK']}, host {socket.gethostname()}, device {name}", device
        )
    verify_all_reduce(device)
    size = (8 if kind == "cpu" else 256) * 2**20
    bandwidth = bus_bandwidth(device, size) if len(members) > 1 else None
    if dist.get_rank() == 0:
        for rank, member in enumerate(members):
            print(f"rank {rank}: {member}")
        print(f"all-reduce verified on {len(members)} ranks")
        print(
            f"bus bandwidth: {bandwidth:.2f} GB/s at {size >> 20} MiB"
            if bandwidth
            else "one rank: no bandwidth"
        )
        result = {"format": 1, "ranks": members, "bus_bandwidth_gb_per_second": bandwidth}
        Path(os.environ[contract.OUTPUT_DIR], "cluster_check.json").write_text(json.dumps(result, indent=1))
        print("cluster check passed")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
