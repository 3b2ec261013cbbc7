"""Places this process among the job's ranks, and offers the few ways in which ranks agree."""

import json
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from launcher.agent import network
from launcher.agent.deadlines import deadline
from launcher.settings.training import Precision, TrainerSettings
from launcher.workloads.data import hub_client
from launcher.workloads.gpus import take_gpu
from launcher.workloads.loopback import serve_store
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.training.collectives import gather_json

T = TypeVar("T")

_START_MARGIN = 30
_HOST_GROUP_START = timedelta(seconds=60)
_MOST_IN_HOST_GROUP = 64
"""Gloo connects every pair of ranks and sums in a ring, so its cost grows with their number. A GPU's wait does not."""
_FIRST_WITH_FP8 = (8, 9)


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    local_rank: int
    device: torch.device
    shared_storage: bool = True
    timeout: timedelta | None = None
    host_group: Any = None
    """Beside GPUs, this group adds up the hosts' numbers. Reading them from a GPU would wait for its queued work."""

    @classmethod
    def join(cls, trainer: TrainerSettings, shared_storage: bool, *, needs_group: bool = False) -> "World":
        """Joins the process group that any of the launchers describes, and checks its size against the plan."""
        size, local_rank = int(os.environ.get("WORLD_SIZE", "1")), int(os.environ.get("LOCAL_RANK", "0"))
        planned = trainer.num_nodes * (trainer.devices or 1)
        if size != planned:
            raise WorkloadError(f"the job was planned for {planned} processes, but {size} were started")
        device = take_gpu(local_rank) if trainer.accelerator == "gpu" else torch.device("cpu")
        timeout = timedelta(seconds=trainer.process_group_timeout)
        if size > 1 or needs_group:
            os.environ.update(
                WORLD_SIZE=str(size), LOCAL_RANK=str(local_rank), RANK=os.environ.get("RANK", "0")
            )
            if size > 1:
                _keep_store_on_loopback()
            _start_group(device, size, timeout)
            hub_client.share_answers(dist.group.WORLD.get_group_store() if size > 1 else None)
        else:
            # Given this variable, accelerate would wrap a lone process in DDP.
            os.environ.pop("LOCAL_RANK", None)
        world = cls(int(os.environ.get("RANK", "0")), size, local_rank, device, shared_storage, timeout)
        return world.with_host_group() if device.type == "cuda" and 1 < size <= _MOST_IN_HOST_GROUP else world

    def with_host_group(self) -> "World":
        """Adds a group over Gloo, if all ranks can join one. A site may have set up its network for NCCL alone."""
        group, problem = None, None
        try:
            group = dist.new_group(backend="gloo", timeout=_HOST_GROUP_START)
            dist.all_reduce(torch.zeros(1), group=group)
            group.set_timeout(self.timeout or _HOST_GROUP_START)
        except RuntimeError as error:
            problem = " ".join(str(error).split())
        if problem := next(filter(None, self.gather(problem)), None):
            self.print(
                f"each step will wait for the GPU, since the hosts cannot connect over Gloo: {problem}"
            )
            return self
        return replace(self, host_group=group)

    def leave(self) -> None:
        if dist.is_initialized():
            # A barrier holds no Python tensor. A Gloo thread that still had one to free would need the GIL, which
            # whoever drops the group last may hold while waiting for that thread.
            if self.host_group:
                dist.barrier(self.host_group)
            dist.barrier()
            hub_client.share_answers(None)
            dist.destroy_process_group()

    @property
    def is_writer(self) -> bool:
        """Says whether this rank writes for its file system. Each file system has one such rank."""
        return (self.rank if self.shared_storage else self.local_rank) == 0

    def print(self, message: str) -> None:
        if self.rank == 0:
            print(message, flush=True)

    def sum(self, *values: float) -> list[float]:
        if self.size == 1:
            return list(values)
        totals = torch.tensor(values, dtype=torch.float64, device="cpu" if self.host_group else self.device)
        dist.all_reduce(totals, group=self.host_group)
        return list(totals.tolist())

    def any(self, flag: bool) -> bool:
        return self.sum(flag)[0] > 0

    def barrier(self) -> None:
        self.sum(0)

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value on every rank. It travels as JSON, so tuples arrive as lists, and keys as text."""
        return gather_json(value) if self.size > 1 else [json.loads(json.dumps(value))]

    def run_all(self, work: Callable[[], T]) -> T:
        """Runs `work`, which must make no collective call, on every rank. Then all ranks go on, or all fail.

        It runs in a thread while the ranks poll each other, so a slow one trips no time-out.
        """
        if self.size == 1:
            return work()
        future, pause = self.in_a_thread(work), 0.005
        while self.any(not wait([future], pause).done):
            pause = min(2 * pause, 1.0)
        error = future.exception()
        if self.any(error is not None):
            reasons = self.gather(str(error or ""))
            raise error or WorkloadError(f"another rank failed: {max(reasons, key=len)}")
        return future.result()

    def on_writers(self, work: Callable[[], object]) -> None:
        self.run_all(work if self.is_writer else lambda: None)

    def in_a_thread(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        threading.Thread(target=self._fulfil, args=(future, work), daemon=True).start()
        return future

    def _fulfil(self, future: Future[T], work: Callable[[], T]) -> None:
        try:
            if self.device.type == "cuda":
                torch.cuda.set_device(self.device)
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)


def _start_group(device: torch.device, size: int, timeout: timedelta) -> None:
    # PyTorch's time-out does not cover NCCL's start.
    with deadline(timeout.total_seconds() + _START_MARGIN):
        try:
            dist.init_process_group(
                "nccl" if device.type == "cuda" else "gloo",
                timeout=timeout,
                device_id=device if device.type == "cuda" else None,
                **({"store": dist.HashStore(), "rank": 0, "world_size": 1} if size == 1 else {}),
            )
            # Reading the result waits for the GPU.
            dist.all_reduce(total := torch.zeros(1, device=device))
            total.item()
        except RuntimeError as error:
            raise WorkloadError(f"the first collective failed: {' '.join(str(error).split())}") from None


def _keep_store_on_loopback() -> None:
    """Starts the store on rank 0 where no launcher has one, as under Ray."""
    address = os.environ.get("MASTER_ADDR", "")
    starts_it = os.environ["RANK"] == "0" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if starts_it and network.is_loopback(address):
        serve_store(address, int(os.environ["MASTER_PORT"]))


def set_numerics(trainer: TrainerSettings, device: torch.device, *, can_scale_loss: bool) -> Precision:
    """Applies `deterministic` and `tf32`, and returns the precision to train in."""
    if trainer.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(trainer.deterministic)
    # Only the blocks' products run in FP8, and they are changed later.
    asked = "bf16" if trainer.precision == "fp8" else trainer.precision
    if device.type != "cuda":
        return asked or "fp32"
    torch.set_float32_matmul_precision("high" if trainer.tf32 else "highest")
    if trainer.precision == "fp8" and torch.cuda.get_device_capability(device) < _FIRST_WITH_FP8:
        raise WorkloadError(f"{torch.cuda.get_device_name(device)} has no FP8. Remove trainer.precision.")
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return asked or "bf16"
    if trainer.precision == "bf16":
        raise WorkloadError(f"{torch.cuda.get_device_name(device)} has no bf16. Remove trainer.precision.")
    return asked or ("fp16" if can_scale_loss else "fp32")
