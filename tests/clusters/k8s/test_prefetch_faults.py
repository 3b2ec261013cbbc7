"""On real pods: a prefetch Job that is refused, fails or is cancelled. test_submitting.py has the plain cases."""

import pytest

from launcher import api
from launcher.clusters.k8s.names import PREFETCH
from launcher.clusters.registry import cluster_of
from launcher.runs.run import Run
from launcher.verbs import control
from tests.support.hub_mirror import APPROVED, BOTH_MODELS, FROM_THE_HUB
from tests.support.kubernetes import ended, stages, submit
from tests.support.sweeps import written_sweep
from tests.support.waiting import until

pytestmark = [pytest.mark.cluster, pytest.mark.campaign]


def until_it_fetches(k8s, run):
    until(
        lambda: [
            pod for pod in k8s.objects(run, "pods", part=PREFETCH) if pod["status"]["phase"] == "Running"
        ]
    )
    assert stages(run)["peft"].reason.endswith("to fetch from the hub")


def test_a_refusal_outlives_its_pod_and_resume_fetches_again_or_not(k8s, shared_launcher, hub, monkeypatch):
    launch = (*k8s.overrides(), *FROM_THE_HUB, f"env_vars.HF_ENDPOINT={hub.url}")
    chain = ("stages=[peft,evaluation]", "evaluation=generic/loss", "dependency=afterok")
    runs = cleaned, switched_off, mended = [
        submit(shared_launcher.dry_run(*launch, *more)) for more in (chain, (), ())
    ]
    assert all("has no access yet" in stage.reason for run in runs for stage in ended(run).values())
    cluster = cluster_of(Run.open(cleaned))
    assert f"job/{cleaned.name}-prefetch" in cluster.leftovers(Run.open(cleaned))
    cluster.remove_leftovers(Run.open(cleaned))
    assert k8s.objects(cleaned) == []
    assert "has no access yet" in shared_launcher.cli("wait", cleaned, expect=1).stdout

    shared_launcher.cli("resume", switched_off, "cluster.prefetch=false")
    until(lambda: k8s.objects(switched_off, "pods", stage="peft"))
    monkeypatch.setenv("HF_TOKEN", APPROVED)
    for run in (cleaned, mended):
        until_it_fetches(k8s, api.resume(Run.open(run)).folder)
    assert control.cancel(Run.open(cleaned)).state == "cancelled"
    assert k8s.objects(cleaned) == []
    hub.let_go()
    until(lambda: k8s.objects(mended, "pods", stage="peft"))
    assert list(k8s.volume.glob("results/.cache/huggingface/hub/*/snapshots/*/model.safetensors"))
    for run in (switched_off, mended):
        control.cancel(Run.open(run), now=True)
        assert k8s.objects(run) == []


def test_the_stage_starts_after_a_fetch_that_has_run_out_of_time(k8s, shared_launcher, hub):
    own_hub = (f"env_vars.HF_ENDPOINT={hub.url}", "env_vars.HF_HOME=/data/slow", "dependency=afterok")
    run = submit(shared_launcher.dry_run(*k8s.lax_overrides(), *FROM_THE_HUB, *own_hub), HF_TOKEN=APPROVED)
    until_it_fetches(k8s, run)
    k8s.kubectl(
        "patch", "job", "-n", "lax", f"{run.name}-prefetch", "-p", '{"spec": {"activeDeadlineSeconds": 1}}'
    )
    until(lambda: k8s.objects(run, "pods", stage="peft"))
    control.cancel(Run.open(run), now=True)


def test_a_refusal_starts_no_point_of_a_sweep_and_a_resumed_one_fetches_for_itself(k8s, shared_launcher, hub):
    own_hub = (f"env_vars.HF_ENDPOINT={hub.url}", "env_vars.HF_HOME=/data/of-a-sweep")
    sweep = written_sweep(shared_launcher, *k8s.overrides(), *FROM_THE_HUB, *own_hub, BOTH_MODELS)
    control.submit(sweep, {})
    for run in sweep.runs:
        assert "lab/gated is gated" in ended(run.folder)["peft"].reason
        assert k8s.objects(run.folder, "pods", stage="peft") == []
    run = api.resume(sweep.runs[1]).folder
    until(lambda: k8s.objects(run, "pods", stage="peft"))
    assert list(k8s.volume.glob("of-a-sweep/hub/models--lab--open/snapshots/*/model.safetensors"))
    control.cancel(sweep, now=True)
    assert until(lambda: k8s.objects(sweep.folder) == [])


@pytest.mark.parametrize("quota", ["count/secrets=2", "count/jobs.batch=3"])
def test_a_sweep_goes_in_whole_where_the_quota_has_no_room_to_fetch_ahead(
    k8s, shared_launcher, capsys, quota
):
    site = k8s.site(f"sweep-{len(quota)}", quota), "cluster.queue_name=busy"
    sweep = written_sweep(shared_launcher, *k8s.overrides(), *site, *FROM_THE_HUB, BOTH_MODELS)
    control.submit(sweep, {"HF_TOKEN": APPROVED})
    assert "nothing is fetched ahead" in capsys.readouterr().err
    assert [job["metadata"]["name"][-9:] for job in k8s.objects(sweep.folder, "jobs,secrets")] == [
        "sequencer"
    ]
    control.cancel(sweep, now=True)
