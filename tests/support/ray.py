"""Keeps the Ray of tests away from every network but loopback, and from the user's home."""

import ctypes
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from launcher.agent import process_tree
from tests.support.testbeds import unavailable
from tests.support.waiting import until

_CLONE_NEWNET = 0x40000000


@contextmanager
def loopback_only():
    """Moves this thread to a new network namespace, and gives it an empty HOME.

    Every socket and process that it makes meanwhile is in there too: a Driver's calls, or a `slurm_cluster()`.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as outside:
        if libc.unshare(_CLONE_NEWNET):
            unavailable(
                f"Ray's tests need a network namespace, and so root: {os.strerror(ctypes.get_errno())}"
            )
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            # With 127.0.0.1 alone, getaddrinfo takes the machine for one without IPv4.
            subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
            assert [name for _, name in socket.if_nameindex() if _is_up(name)] == ["lo"]
            with tempfile.TemporaryDirectory(prefix="home-") as home, pytest.MonkeyPatch.context() as patch:
                for name in [
                    name for name in os.environ if name.startswith("RAY_") or "proxy" in name.lower()
                ]:
                    patch.delenv(name)
                patch.setenv("HOME", home)
                patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
                yield
        finally:
            assert libc.setns(outside.fileno(), _CLONE_NEWNET) == 0


def _is_up(interface):
    """Some kernels give each namespace idle tunnel devices."""
    return bool(subprocess.check_output(["ip", "link", "show", "dev", interface, "up"]))


@pytest.fixture(scope="module")
def loopback():
    """`loopback_only` for a module: import it, and put `pytest.mark.usefixtures("loopback")` in `pytestmark`."""
    with loopback_only():
        yield


class RayTestbed:
    """Real Ray nodes behind a token, as `ray start` makes them. Use it within `loopback_only`."""

    address = "http://127.0.0.1:8265"

    def __init__(self, folder):
        self.folder = folder
        self.token = secrets.token_hex(16)
        self.nodes = []

    def add_node(self, *flags, hidden=None):
        """The first is the head. A node sees an empty folder in place of `hidden`."""
        folder = self.folder / str(len(self.nodes))
        folder.mkdir()
        role = ("--address=127.0.0.1:6379",) if self.nodes else ("--head", "--no-monitor")
        ports = ("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0")
        hide = ("unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', hidden)
        command = [
            *(hide if hidden else ()),
            *(sys.executable, "-m", "ray.scripts.scripts", "start", "--block", f"--temp-dir={folder}"),
            *("--num-cpus=2", "--object-store-memory=100000000", *role, *ports, *flags),
        ]
        env = {
            **os.environ,
            "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}",
            "HF_HUB_OFFLINE": "1",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.token,
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "TESTBED_NODE": folder.name,
        }
        with (folder / "start.log").open("wb") as log:
            node = subprocess.Popen(command, env=env, cwd=folder, stdout=log, stderr=log)
        self.nodes.append(node)
        until(lambda: node.poll() is not None or (folder / "ray_current_cluster").exists())
        assert node.poll() is None, (folder / "start.log").read_text()

    def kill_node(self, index):
        """With all that runs on it, as when a machine loses power."""
        node = self.nodes[index]
        if node.poll() is None:
            process_tree.send([node.pid, *process_tree.descendants(node.pid)], signal.SIGKILL)
        node.wait()


@contextmanager
def ray_testbed():
    # Not under pytest's own folder: sockets need short paths.
    with loopback_only(), tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as folder:
        testbed = RayTestbed(Path(folder))
        try:
            yield testbed
        finally:
            for index in reversed(range(len(testbed.nodes))):
                testbed.kill_node(index)
