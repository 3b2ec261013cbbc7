"""Sweeps in namespaces with little room. They go on side by side."""

import base64
import gzip
import json
import sys
import time

import pytest

from launcher.bootstrap.k8s.chains import SWEEP_KEY
from launcher.clusters.k8s import quota
from launcher.clusters.k8s.results import Results
from launcher.clusters.k8s.site import Site
from launcher.runs.run import Run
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


@pytest.mark.campaign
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
    with pytest.raises(ClusterError, match=r"cannot hold a stage.*3 nodes x 1 = 3 pods, and they leave"):
        submit(launcher.dry_run(*stuck, TWO_STAGES, "custom.run.nodes=3"))

    sweep = written_sweep(launcher, *stuck, "stages=[custom]", "custom.run.nodes=2", "custom.script_args=a,b")
    control.submit(sweep)
    [files] = [item for item in k8s.objects(sweep.folder, "configmaps") if SWEEP_KEY in item["binaryData"]]
    assert json.loads(gzip.decompress(base64.b64decode(files["binaryData"][SWEEP_KEY])))["cap"] == 1
    control.cancel(sweep, now=True)


def test_a_strict_quota_refuses_what_can_never_start_and_lets_an_older_run_be_read(
    k8s, launcher, monkeypatch
):
    site = *k8s.overrides(), k8s.site("strict"), *launcher.script("", "custom")
    lone = *site, "stages=[custom]"
    older = launcher.dry_run(*lone)
    k8s.quota("strict", "requests.cpu=1,limits.memory=8Gi,requests.nvidia.com/gpu=2", name="small")
    with pytest.raises(ClusterError, match=r"must specify.*set cluster\.cpu and cluster\.memory"):
        submit(older)
    results = Results(Site.open(older))
    assert results.stored_record("custom") is None
    results.dismiss_reader()

    large = "cluster.memory=1Gi", "cluster.cpu=1500m"
    words = "custom can never start.*needs 1.5 requests.cpu, and the quota small allows 1 in all"
    sweep = written_sweep(launcher, *lone, *large, "custom.script_args=a,b")
    chain = Run.open(launcher.dry_run(*site, *large, TWO_STAGES))
    for target in (sweep, chain):
        with pytest.raises(ClusterError, match=words):
            control.submit(target)
    assert "the quota small allows 1 in all" in launcher.cli("doctor", *lone, *large, expect=3).stdout
    monkeypatch.setattr(quota, "_QUOTA", quota.Resource("v1", "Unreadable"))
    with pytest.raises(ClusterError, match=words):
        control.submit(chain)
    assert not held(k8s, "strict", "jobs,configmaps")


def test_an_early_cancel_stops_a_pod_that_misses_the_signal(k8s, launcher):
    # This interpreter starts only after the pod's SIGTERM, as a slow one may.
    deaf = k8s.volume / "deaf-python"
    swallow = "trap 'missed=1' TERM; until [[ $1 != -c || $missed ]]; do sleep 0.1; done"
    deaf.write_text(f'#!/bin/bash\n{swallow}\nexec {sys.executable} "$@"\n')
    deaf.chmod(0o755)
    site = [override for override in k8s.overrides() if not override.startswith("python=")]
    script = launcher.script("import time; time.sleep(600)", "custom")
    run = submit(launcher.dry_run(*site, "python=/data/deaf-python", *script, "stages=[custom]"))
    until(lambda: [pod for pod in k8s.objects(run, "pods") if pod["status"]["phase"] == "Running"])
    started = time.monotonic()
    assert control.cancel(Run.open(run)).state == "cancelled"
    assert time.monotonic() - started < Site.open(run).settings.grace()
    assert k8s.objects(run) == []
