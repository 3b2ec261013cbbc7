"""Starts the real clusters of tests/testbeds/."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

IN_CI = os.environ.get("CI") == "true"
TESTBEDS = Path(__file__).parents[1] / "testbeds"


def unavailable(why):
    """In CI everything must run. Elsewhere, say why it cannot."""
    (pytest.fail if IN_CI else pytest.skip)(why)


@contextmanager
def running(script, *arguments, env=None):
    """Yields the folder of a cluster that `<script> up` has started."""
    # Not under pytest's own folder: sockets need short paths.
    folder = Path(tempfile.mkdtemp(prefix="testbed-"))
    try:
        up = [TESTBEDS / script, "up", folder, *arguments]
        done = subprocess.run(up, env={**os.environ, **(env or {})}, capture_output=True, text=True)
        if done.returncode:
            unavailable(f"the test bed cannot start: {done.stderr.strip()[-1000:]}")
        yield folder
    finally:
        subprocess.run([TESTBEDS / script, "down", folder], capture_output=True)
        shutil.rmtree(folder, ignore_errors=True)


@dataclass
class Slurm:
    folder: Path

    def run(self, *command):
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    def job(self, job_id):
        """What scontrol shows, as text."""
        return self.run("scontrol", "show", "job", job_id)


@contextmanager
def slurm_cluster(extra=""):
    with (
        running("slurm.sh", "4", env={"SLURM_TESTBED_EXTRA": extra}) as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        yield Slurm(folder)
