"""Sweeps in namespaces with little room. They go on side by side."""

import base64
import gzip
import json

import pytest

from launcher.bootstrap.k8s.chains import SWEEP_KEY
from launcher.verbs import control
from tests.support.kubernetes import submit
from tests.support.sweeps import states, written_sweep
from tests.support.waiting import until
from validations.errors import ClusterError

pytestmark = pytest.mark.cluster

TWO_STAGES = "stages=[custom,custom@second]"


@pytest.fixture(scope="module")
def three_pods(k8s):
    return [*k8s.overrides(), k8s.site("three-pods", quota="pods=3")]


def held(k8s, namespace, kinds):
    return k8s.kubectl("get", kinds, "-n", namespace, "-l", "recipe-launcher/run", "-o", "name").split()


def test_five_chains_finish_on_three_pods_and_five_points_on_three_jobs(k8s, three_pods, launcher):
    script = launcher.script("", "custom")
    five = *script, "custom.script_args=range(5)"
    chains = written_sweep(launcher, *three_pods, *five, TWO_STAGES, "env_vars.MY_TOKEN=x")
    control.submit(chains, {"MY_TOKEN": "x"})
    assert held(k8s, "three-pods", "secrets")

    three_jobs = k8s.site("three-jobs", quota="count/jobs.batch=3")
    points = written_sweep(launcher, *k8s.overrides(), three_jobs, *five, "stages=[custom]")
    assert "one by one" in launcher.cli("submit", points.folder).stdout
    assert control.wait(points).state == "succeeded"
    assert "custom succeeded" in launcher.cli("logs", points.runs[0].folder).stdout

    until(lambda: not held(k8s, "three-pods", "secrets"), what="the Secrets to go, with no launcher at work")
    assert control.wait(chains).state == "succeeded"
    for sweep, namespace in ((chains, "three-pods"), (points, "three-jobs")):
        launcher.cli("cancel", sweep.folder)
        kinds = "jobs,pods,services,configmaps,secrets,serviceaccounts,roles,rolebindings"
        until(lambda namespace=namespace, kinds=kinds: not held(k8s, namespace, kinds))
        assert states(sweep) == ["succeeded"] * 5


def test_nothing_goes_in_that_would_hold_a_part_of_the_quota_and_wait_for_the_rest(k8s, three_pods, launcher):
    stuck = (
        *three_pods,
        *launcher.script("", "custom"),
        "container=localhost/absent:1",
        "cluster.pullPolicy=Never",
    )
    with pytest.raises(ClusterError, match="cannot hold a stage"):
        submit(launcher.dry_run(*stuck, TWO_STAGES, "custom.run.nodes=3"))

    sweep = written_sweep(launcher, *stuck, "stages=[custom]", "custom.run.nodes=2", "custom.script_args=a,b")
    control.submit(sweep)
    [files] = [item for item in k8s.objects(sweep.folder, "configmaps") if SWEEP_KEY in item["binaryData"]]
    assert json.loads(gzip.decompress(base64.b64decode(files["binaryData"][SWEEP_KEY])))["cap"] == 1
    control.cancel(sweep, now=True)
