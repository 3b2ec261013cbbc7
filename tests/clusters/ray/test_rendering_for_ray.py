"""What `cluster=ray`, `launcher=ray` and a RayJob refuse or write, with no cluster."""

import json
import socket

import pytest

from launcher.bootstrap.k8s import turns
from tests.support import awkward


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["cluster=ray", "cluster.address=ray://head:10001"], "Write http://HOST:8265"),
        (["cluster=ray", "cluster.results_dir=results"], "absolute path"),
        (["cluster=ray", "cluster.resources.GPU=1"], "instance_type"),
        (["cluster=ray", "container=some/image"], "Start the Ray cluster on that image"),
        (["recipes.launcher=ray"], "use cluster=ray"),
        (["training_cfg.launcher=ray"], "needs a Python program"),
        (["cluster=k8s", "cluster.kind=RayJob"], "KubeRay needs Ray in the image"),
        (["cluster=k8s", "cluster.kind=RayJob", "container=some/image"], "no volume holds the results"),
    ],
)
def test_what_cannot_work_is_refused(launcher, overrides, message):
    assert message in launcher.refused(*overrides)


def test_each_stage_reserves_its_own_devices_and_submit_sh_is_clean(launcher):
    run = launcher.dry_run(
        "pipeline=tiny",
        "cluster=ray",
        "instance_type=h100x8",
        "cluster.resources.ssd=1",
        "env_vars.A_TOKEN=t0ps3cret",
    )
    bundles = [stage["bundle"] for stage in json.loads((run / "chain.json").read_text())["stages"]]
    assert bundles[:2] == [{"CPU": 1, "ssd": 1}, {"CPU": 1, "GPU": 2, "ssd": 1}]
    awkward.shellcheck(run)


def test_a_cluster_that_is_away_is_named_and_the_run_stays_unsubmitted(launcher):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        run = launcher.dry_run("cluster=ray", f"cluster.address=http://127.0.0.1:{closed.getsockname()[1]}")
        done = launcher.cli("submit", run, expect=3, env={"no_proxy": "127.0.0.1"})
    assert "no Ray dashboard answers" in done.stderr
    assert not (run / "training/job_id").exists()


@pytest.mark.parametrize(
    ("deployment", "job", "over", "succeeded"),
    [
        ("Running", "SUCCEEDED", False, False),
        ("Complete", "SUCCEEDED", True, True),
        ("Complete", "STOPPED", True, False),
        ("Failed", "FAILED", True, False),
    ],
)
def test_the_sequencer_sees_how_a_rayjob_ended(deployment, job, over, succeeded):
    item = {"metadata": {}, "status": {"jobDeploymentStatus": deployment, "jobStatus": job}}
    assert (turns.is_over(item), turns.succeeded(item)) == (over, succeeded)
