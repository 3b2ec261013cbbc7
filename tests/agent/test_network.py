"""What a job listens on, and whom its agents let in."""

import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress

import psutil
import pytest

from launcher.agent.network import free_port
from tests.support.faults import submitted
from tests.support.waiting import until

JOINS = """
import time
import torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
print("joined")
time.sleep(600)
"""
KEEPS_THE_TOKEN = """
import os, pathlib
env = os.environ
pathlib.Path(env["LAUNCHER_OUTPUT_DIR"], env["NODE_RANK"]).write_text(env["LAUNCHER_ATTEMPT_TOKEN"])
assert "LAUNCHER_GROUP_SECRET" not in env
"""


@pytest.mark.slow
@pytest.mark.parametrize("starter", ["torchrun", "accelerate", "deepspeed"])
def test_a_job_on_one_node_listens_on_loopback_alone(launcher, starter):
    script = (
        launcher.script(JOINS)[0],
        f"training_cfg.launcher={starter}",
        "training_cfg.run.ntasks_per_node=2",
    )
    with submitted(launcher, *script, "env_vars.DS_ACCELERATOR=cpu") as (run, victim):
        victim.until(lambda: victim.log().count("joined") == 2)
        processes = psutil.Process(int(run.job_id("training"))).children(recursive=True)
        sockets = [found for process in processes for found in process.net_connections("tcp")]
    addresses = [found.laddr.ip for found in sockets if found.status == psutil.CONN_LISTEN]
    assert len(addresses) >= 3  # the store, and Gloo in each rank
    assert set(addresses) == {"127.0.0.1"}


@pytest.fixture
def two_nodes(launcher):
    """A written run, and a function that starts the agent of one of its nodes."""
    run = launcher.dry_run(*launcher.script(KEEPS_THE_TOKEN), "training_cfg.run.nodes=2")
    with ExitStack() as stack:

        def start(rank, port, **variables):
            env = {**os.environ, "NNODES": "2", "NODE_RANK": str(rank), "MASTER_PORT": str(port), **variables}
            command = [sys.executable, run / "runtime.zip", run / "training"]
            agent = stack.enter_context(subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL))
            stack.callback(agent.terminate)
            return agent

        yield run, start


def connect(port):
    with suppress(ConnectionRefusedError):
        return socket.create_connection(("127.0.0.1", port))


def relay(server, port, heard):
    """Passes one connection on to `port`, and keeps what went either way."""

    def copy(source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                heard.append(data)
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    with server.accept()[0] as near, until(lambda: connect(port)) as far:
        back = threading.Thread(target=copy, args=(far, near), daemon=True)
        back.start()
        copy(near, far)
        back.join()


def test_the_runs_name_admits_nobody_and_no_secret_crosses_the_network(two_nodes):
    (run, start), port, heard = two_nodes, free_port(), []
    first = start(0, port)
    with until(lambda: connect(port)) as stranger:
        hello = {"name": f"{run.name}/training/", "rank": 1}
        stranger.sendall(b"%s\n" % json.dumps(hello).encode() * 2)
        answer = b""
        with suppress(ConnectionResetError):
            while b"welcome" not in answer and (more := stranger.recv(4096)):
                answer += more
    assert len(answer) <= 32  # a challenge, and nothing else
    [file] = (run / "training").glob(".secret-*")
    secret = file.read_bytes().strip()
    assert file.stat().st_mode & 0o777 == 0o600

    with socket.create_server(("127.0.0.1", 0)) as server:
        second = start(1, server.getsockname()[1])
        relay(server, port, heard)
    assert (first.wait(), second.wait(), file.exists()) == (0, 0, False)
    [token] = {path.read_bytes() for path in (run / "training/output").iterdir()}
    traffic = b"".join(heard)
    assert b"MASTER_PORT" in traffic and token not in traffic and secret not in traffic


def test_an_agent_with_another_secret_is_turned_away(two_nodes):
    (run, start), port, heard = two_nodes, free_port(), []
    first = start(0, port, LAUNCHER_GROUP_SECRET="ours")
    with socket.create_server(("127.0.0.1", 0)) as server:
        start(1, server.getsockname()[1], LAUNCHER_GROUP_SECRET="theirs")
        relay(server, port, heard)
    assert not (run / "training/status.json").exists()
    assert (start(1, port, LAUNCHER_GROUP_SECRET="ours").wait(), first.wait()) == (0, 0)


def test_nodes_that_can_share_no_secret_say_so_at_once(two_nodes):
    run, start = two_nodes
    assert start(0, free_port(), LAUNCHER_SHARED_STORAGE="0").wait() == 1
    assert "LAUNCHER_GROUP_SECRET" in json.loads((run / "training/status.json").read_text())["reason"]
