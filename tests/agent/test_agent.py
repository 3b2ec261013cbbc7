import os
import subprocess
import sys
from pathlib import Path

import pytest

from launcher.agent.failure import explain
from tests.support.testbeds import unavailable

SECOND_NODE_FAILS_ONCE = """
import os, pathlib, time
attempt, node = os.environ["LAUNCHER_ATTEMPT"], os.environ["NODE_RANK"]
output = pathlib.Path(os.environ["LAUNCHER_OUTPUT_DIR"])
(output / f"{attempt}.{node}").touch()
if (attempt, node) == ("1", "0"):
    time.sleep(600)
while not (output / f"{attempt}.0").exists():
    time.sleep(0.01)
assert attempt == "2"
"""

FAILS_FURTHER_EACH_TIME = """
import os
with open(os.environ["LAUNCHER_METRICS_FILE"], "a") as file:
    print('{"step": %s}' % os.environ["LAUNCHER_ATTEMPT"], file=file)
raise SystemExit(3)
"""


def test_one_nodes_crash_restarts_the_whole_group(launcher):
    run = launcher.launch(*launcher.script(SECOND_NODE_FAILS_ONCE), "training_cfg.run.nodes=2")
    assert sorted(os.listdir(run / "training/output")) == ["1.0", "1.1", "2.0", "2.1"]
    assert launcher.stages(run)["training"]["attempts"] == 2


@pytest.mark.parametrize(
    ("script", "max_restarts", "attempts"),
    [(FAILS_FURTHER_EACH_TIME, 2, 3), (FAILS_FURTHER_EACH_TIME, 0, 1), ("raise SystemExit(3)", 9, 2)],
    ids=["progress", "none allowed", "no progress"],
)
def test_restarts_are_bounded(launcher, script, max_restarts, attempts):
    run = launcher.launch(*launcher.script(script), f"max_restarts={max_restarts}", expect=1)
    stage = launcher.stages(run)["training"]
    assert (stage["attempts"], stage["reason"]) == (attempts, "the command exited with status 3")


def test_the_real_error_is_found_among_other_ranks_and_torchrun():
    output = [
        "[rank1]: Traceback (most recent call last):",
        "[rank0]: Traceback (most recent call last):",
        "[rank1]: ValueError: the real one",
        "[rank0]: RuntimeError: [gloo] Connection closed by peer",
        "E1225 09:00:00.000000 12 lib/torch/distributed/api.py:1] failed (exitcode: 1) local_rank: 1 (pid: 5)",
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ",
    ]
    failure = explain(output, 1)
    assert (failure.reason, failure.lines) == ("rank 1: ValueError: the real one", [output[0], output[2]])
    assert explain(output[3:], 1).is_echo


@pytest.mark.slow
def test_the_agent_runs_on_a_bare_python_3_9(launcher):
    python = Path.home() / ".cache/oldest-python-testbed/bin/python"
    if not python.exists():
        unavailable(f"{python} is missing; .ci/run installs it")
    script = launcher.script("import sys; print('running on', sys.version)")
    assert "running on 3.9" in launcher.cli(*script, f"python={python}", "training_cfg.run.nodes=2").stdout


def test_the_agent_needs_no_package(launcher):
    run = launcher.dry_run(*launcher.script("print('fine')"))
    agent = [sys.executable, "-I", "-S", run / "runtime.zip", run / "training"]
    assert "fine" in subprocess.check_output(agent, text=True)
