"""Runs the training workload with a compiler that makes no code and counts its graphs, and with other changes."""

import os
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from launcher.settings.training import TrainerSettings, TrainingSettings
from launcher.workloads.stage_run import run_workload
from launcher.workloads.training import supervised
from launcher.workloads.training.session import Session
from launcher.workloads.training.speed import chunked_head, compiled_blocks, recomputation
from launcher.workloads.training.world import World

COMPILING = "compiling a graph"
CONSTRAINTS = Path(__file__).parents[2] / "constraints.txt"


def train(*changes):
    compiled_blocks.BACKEND = _counting
    for change in changes:
        change()
    run_workload(TrainingSettings, supervised.train)


def _counting(graph, inputs):
    print(COMPILING, flush=True)
    return torch._dynamo.lookup_backend("eager")(graph, inputs)


def find_in(folder):
    sys.path.append(str(folder))


def count_reductions():
    all_reduce, end_step, count = dist.all_reduce, Session.end_step, [0]

    def counted(tensor, *arguments, group=None, **options):
        count[0] += group is not None and tensor.numel() > 100
        return all_reduce(tensor, *arguments, group=group, **options)

    def report(session, step, total):
        os.write(1, f"step {step} reduced across groups {count[0]} times\n".encode())
        count[0] = 0
        return end_step(session, step, total)

    dist.all_reduce, Session.end_step = counted, report


def sabotage():
    """The last rank loses the head's gradient and has no compiler, and all ranks fail in the middle of a block."""

    def no_policy(*_, **__):
        raise ValueError("no policy")

    def no_compiler(graph, inputs):
        raise OSError("no compiler")

    recomputation._policy = no_policy
    if os.environ["RANK"] == "1":
        chunked_head._added = lambda total, gradient: torch.zeros_like(gradient)
        compiled_blocks.BACKEND = no_compiler


def sum_over_hosts():
    world = World.join(TrainerSettings(devices=2), True)
    joined = world.with_host_group()
    with mock.patch.object(
        dist.ProcessGroup, "set_timeout", side_effect=RuntimeError("no route") if world.rank else None
    ):
        failed = world.with_host_group()
    for each in (joined, failed):
        os.write(1, f"own group {each.host_group is not None}: {each.sum(world.rank + 1)}\n".encode())
    joined.leave()
