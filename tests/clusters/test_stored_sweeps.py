"""A sweep that the first release wrote, and had begun to submit point by point, goes on."""

import json
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from launcher import api
from launcher.clusters.registry import cluster_of
from launcher.runs.sweep import Sweep
from tests.runs.test_stored_format import first_release  # noqa: F401
from tests.support.kubernetes import kubernetes_cluster
from tests.support.ray import ray_testbed
from tests.support.sweeps import states
from tests.support.waiting import until

pytestmark = [pytest.mark.cluster, pytest.mark.campaign]


@contextmanager
def on_pods(folder, patch):
    with kubernetes_cluster() as k8s:
        yield k8s.lax_overrides()


@contextmanager
def on_ray(folder, patch):
    with ray_testbed() as ray:
        patch.setenv("RAY_AUTH_TOKEN", ray.token)
        ray.add_node()
        yield "cluster=ray", f"cluster.results_dir={folder / 'shared'}"


@pytest.mark.parametrize("testbed", [on_pods, on_ray])
def test_the_rest_is_submitted(launcher, first_release, testbed, tmp_path, monkeypatch):  # noqa: F811
    def earlier(*arguments):
        command = [sys.executable, first_release, *arguments]
        return subprocess.run(command, cwd=launcher.folder, capture_output=True, text=True, check=True).stdout

    with testbed(tmp_path, monkeypatch) as cluster:
        points = *launcher.script(""), "training_cfg.script_args=a,b", "training_cfg.run.nodes=1"
        written = earlier("-m", *points, "sweep.max_parallel=1", *cluster, "dry_run=true", "json=true")
        first = json.loads(written.splitlines()[0])
        earlier("submit", first["run_dir"])
        sweep = api.submit(Sweep.open(Path(first["sweep_dir"])))
        assert api.wait(sweep).state == "succeeded"

        for run in sweep.runs:
            until(partial(cluster_of(run).leftovers, run))  # a Ray job outlives its stage by a moment
            cluster_of(run).remove_leftovers(run)
            assert cluster_of(run).leftovers(run) == []
        assert states(sweep) == ["succeeded"] * 2
