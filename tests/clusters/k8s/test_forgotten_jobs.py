"""On real pods: a Job that the cluster no longer has is not taken for an outcome."""

import pytest

from launcher import api
from launcher.agent import records
from launcher.clusters.k8s.cluster import KubernetesCluster
from launcher.runs.run import Run
from launcher.verbs import control
from tests.support.kubernetes import ended, selector, submit
from tests.support.waiting import until

pytestmark = pytest.mark.cluster

COUNTS_AND_WAITS = """
import os, pathlib, time
env = os.environ
with open(env["LAUNCHER_OUTPUT_DIR"] + "/runs", "a") as file:
    file.write("x")
while env["LAUNCHER_STAGE_DIR"].endswith("second") and env["LAUNCHER_ATTEMPT"] == "1":
    time.sleep(0.2)
"""


def expire_unseen(k8s, run, stage):
    """Waits for the stage's success and removes its Job, all without the launcher."""
    until(lambda: any(job["status"].get("succeeded") for job in k8s.objects(run, "jobs", stage=stage)))
    k8s.kubectl("delete", "jobs", "-l", selector(run, stage), "--cascade=foreground")


def test_a_stage_that_succeeded_unseen_does_not_run_again(k8s, launcher):
    site = *k8s.overrides(), k8s.site("forgets")
    run = submit(
        launcher.dry_run(*site, *launcher.script(COUNTS_AND_WAITS, "custom"), "stages=[custom,custom@second]")
    )
    there = k8s.volume / "results" / run.name
    until((there / "second/output/runs").exists)
    k8s.kubectl("delete", "jobs", "-n", "forgets", "-l", selector(run, "custom"), "--cascade=foreground")
    launcher.cli("cancel", run, "--now")

    k8s.quota("forgets", "pods=0", name="full")
    assert "only the volume says how it ended" in launcher.cli("resume", run, expect=3).stderr
    k8s.kubectl("delete", "quota", "full", "-n", "forgets")

    launcher.cli("resume", run)
    assert [stage.state for stage in ended(run).values()] == ["succeeded"] * 2
    assert [(there / stage / "output/runs").read_text() for stage in ("custom", "second")] == ["x", "xx"]
    assert records.round_of(run / "custom") == 0


def test_afterok_holds_for_a_run_whose_job_is_gone(k8s, write):
    first = submit(write(""))
    later = write("", f"after={first}", "dependency=afterok")
    expire_unseen(k8s, first, "training")
    assert ended(submit(later))["training"].state == "succeeded"


def test_another_cluster_under_the_same_name_is_not_acted_on(k8s, write, launcher):
    run = submit(write("import time; time.sleep(600)"))
    noted = (file := run / "k8s/identity").read_text()
    assert noted.strip()
    file.write_text("of another cluster")
    for verb in ("cancel", "resume"):
        assert "went to another cluster" in launcher.cli(verb, run, expect=3).stderr
    assert k8s.objects(run, "jobs") and not api.find(run).cancelled
    file.write_text(noted)
    launcher.cli("cancel", run, "--now")


def test_a_cancel_during_the_submission_holds(k8s, write, monkeypatch):
    run, real = Run.open(write("import time; time.sleep(600)")), KubernetesCluster.submit

    def cancelled_on_its_way(self, run, secrets):
        control.cancel(run, now=True)
        real(self, run, secrets)

    monkeypatch.setattr(KubernetesCluster, "submit", cancelled_on_its_way)
    control.submit(run, {})
    assert k8s.objects(run.folder, "jobs") == []


def test_a_missing_image_is_named_when_the_time_is_up(k8s, write):
    run = submit(
        write(
            "", "container=localhost/absent:1", "cluster.pullPolicy=Never", "training_cfg.run.time_limit=1h"
        )
    )
    (job,) = k8s.objects(run, "jobs")
    k8s.kubectl("patch", "job", job["metadata"]["name"], "-p", '{"spec": {"activeDeadlineSeconds": 1}}')
    assert "localhost/absent:1" in ended(run)["training"].reason
