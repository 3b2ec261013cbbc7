"""A RayJob against its CRD, with no operator; and node set-up on real pods."""

import json

import pytest

from launcher.cli.logs import LogReader
from launcher.clusters.k8s.api import Api
from launcher.runs.run import Run
from tests.support.waiting import until

pytestmark = pytest.mark.cluster


def test_a_rayjob_passes_its_crd_and_can_be_submitted_and_cancelled(launcher, k8s):
    k8s.install_crd("rayjobs")
    shape = ("instance_type=h100x8", "recipes.trainer.num_nodes=3", "env_vars.A_TOKEN=t0ps3cret")
    run = launcher.launch("pipeline=tiny", *k8s.overrides(), "cluster.kind=RayJob", *shape)
    specs = {
        item["metadata"]["name"].rpartition("-")[2]: item["spec"] for item in k8s.objects(run, "rayjobs")
    }
    assert len(specs) == 3
    cluster = specs["training"]["rayClusterSpec"]
    assert (cluster["authOptions"]["mode"], cluster["workerGroupSpecs"][0]["replicas"]) == ("token", 2)
    assert launcher.status(run)["state"] == "pending"
    launcher.cli("cancel", run)
    assert k8s.objects(run, "rayjobs") == []

    manifest = (run / "training/manifest.yaml").read_text()
    strict = ("create", "--dry-run=server", "--validate=strict", "-f", "-")
    assert k8s.kubectl(*strict, stdin=manifest)
    assert not k8s.kubectl(*strict, stdin=manifest.replace("minReplicas", "leastReplicas"), check=False)


def test_on_nodes_puts_a_pod_on_each_node_that_is_wanted(launcher, k8s):
    visit = ("on-nodes", "command", *k8s.overrides(volume=False))
    [node] = json.loads(launcher.cli(*visit, "run=echo hello", "--gpus-only", "--json").stdout)["nodes"]
    assert (node["state"], node["output"][0]) == ("succeeded", "hello")
    assert "node 0 (on-nodes-" in launcher.cli(*visit, "run=false", expect=1).stderr
    assert (
        "no live node"
        in launcher.cli(*visit, "run=true", "cluster.label_selector.required.a=b", expect=3).stderr
    )


def test_a_short_pod_whose_phase_is_still_pending_gives_its_log(launcher, k8s, monkeypatch):
    """Kubernetes shows this for a second or so. The test holds a finished run in that moment."""
    once = (*launcher.script("print('hello')"), "training_cfg.run.nodes=1")
    run = launcher.launch(*once, *k8s.overrides(volume=False))
    launcher.cli("wait", run)
    until(lambda: k8s.objects(run, "pods")[0]["status"]["phase"] == "Succeeded")
    call = Api.call

    def a_moment_earlier(*arguments, **query):
        answer = call(*arguments, **query)
        if answer["kind"] == "Job":
            answer["status"] = {"active": 1}
        for pod in answer["items"] if answer["kind"] == "PodList" else ():
            pod["status"]["phase"] = "Pending"
        return answer

    monkeypatch.setattr(Api, "call", a_moment_earlier)
    assert "hello" in LogReader(Run.open(run), ["training"]).new_lines()
