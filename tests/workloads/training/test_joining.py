"""Ranks that cannot join end with their stacks, and every group has the recipe's time-out."""

import subprocess
import sys

import pytest

from launcher.agent.causes import cause_of
from launcher.agent.failure import explain
from tests.support.driver import ROOT

pytestmark = pytest.mark.slow

START = """
import threading, torch
from launcher.settings.training import ModelSettings, TrainerSettings
from launcher.workloads.training import world
"""
HANGS = """
world._START_MARGIN, torch.distributed.init_process_group = 0, lambda *_, **__: threading.Event().wait()
world.World.join(TrainerSettings(devices=1, process_group_timeout="1s"), True, needs_group=True)
"""
DRIVER_HANGS = """
from launcher.agent import deadlines
deadlines.CHECK_SECONDS, torch.cuda.init = 1, threading.Event().wait
world.World.join(TrainerSettings(devices=1, accelerator="gpu"), True)
"""
WAITS_FOR_A_PEER = """
import os
from launcher.agent.network import free_port
os.environ.update(RANK="0", WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
os.environ.update(GLOO_SOCKET_IFNAME="lo")
world.World.join(TrainerSettings(devices=2, process_group_timeout="1s"), True)
"""
SHOWS_TIME_OUTS = """
from launcher.workloads.training.strategies import FullySharded
joined = world.World.join(TrainerSettings(devices=1, process_group_timeout="2h"), True, needs_group=True)
backend = FullySharded(ModelSettings(), joined, "fp32").mesh.get_group()._get_backend(torch.device("cpu"))
print(backend.options._timeout)
"""


def python(code):
    return subprocess.run([sys.executable, "-c", START + code], cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize(("code", "cause"), [(HANGS, "first_collective"), (DRIVER_HANGS, "gpu_unavailable")])
def test_a_start_that_hangs_ends_with_its_stack_and_its_cause(code, cause):
    done = python(code)
    assert "in join" in done.stderr
    assert cause_of(explain(done.stderr.splitlines(), done.returncode).reason).name == cause


def test_a_rank_whose_peer_never_comes_has_that_cause_too():
    done = python(WAITS_FOR_A_PEER)
    assert cause_of(explain(done.stderr.splitlines(), done.returncode).reason).name == "first_collective"


def test_the_groups_of_a_mesh_have_the_recipes_time_out():
    done = python(SHOWS_TIME_OUTS)
    assert done.stdout == "2:00:00\n", done.stderr
