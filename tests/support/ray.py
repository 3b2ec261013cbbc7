"""Keeps the Ray of tests away from every network but loopback, and from the user's home."""

import ctypes
import os
import socket
import subprocess
import tempfile
from contextlib import contextmanager

import pytest

from tests.support.testbeds import unavailable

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
