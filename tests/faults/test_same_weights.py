"""Real deterministic training ends with the very bits of an undisturbed run, whatever befalls it."""

import signal
import tempfile
from pathlib import Path

import pytest

from launcher import api
from launcher.clusters.registry import cluster_of
from tests.support import faults
from tests.support.fault_programs import Program
from tests.support.fault_trials import BACKGROUND, SAVING, STARTING, Trial, has_struck
from tests.support.faults import Victim, digest, paced_by, pacing_folder, recipe, submitted
from tests.support.waiting import until

pytestmark = pytest.mark.slow

STEPS = 14


@pytest.fixture(scope="module")
def trained(shared_launcher):
    with submitted(shared_launcher, *recipe(STEPS, nodes=1), "max_restarts=0") as (run, victim):
        assert api.wait(run).state == "succeeded", victim.log()
    return victim.folder / "output"


@pytest.fixture(scope="module")
def undisturbed(trained):
    return digest(trained)


def await_hold(victim, pacing):
    victim.until((pacing / "held").exists)
    (pacing / "held").unlink()


def assert_survives(program, kinds, models):
    """This is a sample of the fault campaign in benchmarks/faults.py."""
    with faults.small_disk() as disk:
        trial = Trial(program, "local", None, disk, models, seed=1)
        try:
            trial.suffer(kinds)
            ending, suffered = trial.finish(), trial.account()["faults"]
        finally:
            api.cancel(trial.run, now=True)
    assert ending == {"state": "succeeded", "weights": program.undisturbed(models, models), "left": []}
    assert [fault["fault"] for fault in suffered if has_struck(fault)] == kinds


@pytest.mark.cluster
def test_grpo_survives_a_kill_in_a_background_write_and_a_full_disk(tmp_path, trained):
    (tmp_path / "policy").symlink_to(trained)
    assert_survives(Program("grpo", 32), [BACKGROUND, "disk full"], tmp_path)


@pytest.mark.cluster
def test_a_script_on_two_nodes_survives_kills_damage_and_a_warning(tmp_path):
    kinds = [STARTING, SAVING, "checkpoint damaged", "agent killed", "warned", "rank killed"]
    assert_survives(Program("script", 80, nodes=2), kinds, tmp_path)


def test_a_stopped_rank_is_a_hang_with_its_stack_in_the_log(launcher, undisturbed):
    pacing = pacing_folder(launcher.folder / "pacing", "step-10")
    with submitted(launcher, *recipe(STEPS, nodes=1), *paced_by(pacing), "hang_timeout=15s") as (run, victim):
        await_hold(victim, pacing)
        victim.kill(1, signal.SIGSTOP)
        (pacing / "step-10").unlink()
        stage = api.wait(run).stages[0]
    assert [(attempt["reason"], attempt["checkpoint"]) for attempt in stage.history] == [
        ("made no progress for 15 seconds", 8),
        ("", STEPS),
    ]
    stack = victim.log().partition("which was stopped:")[2].partition("[launcher]")[0]
    assert "in train_to_end" in stack
    assert digest(victim.folder / "output") == undisturbed


@pytest.mark.cluster
@pytest.mark.campaign
def test_a_slurm_time_limit_and_a_killed_slurmd(launcher, slurm, undisturbed):
    pacing = pacing_folder(launcher.folder / "pacing", "step-5", "step-11")
    where = "cluster=slurm", "recipes.run.time_limit=1h", "max_restarts=1"
    with submitted(launcher, *recipe(STEPS, nodes=2), *paced_by(pacing), *where) as (run, victim):
        job = run.job_id("training")
        # The limit is drawn near only now, so that a slow start cannot use it up.
        await_hold(victim, pacing)
        slurm.run("scontrol", "update", f"JobId={job}", "EndTime=now+4minutes")
        until(lambda: "Restarts=1" in slurm.job(job))
        slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=60")
        await_hold(victim, pacing)
        assert victim.steps_redone() == 0
        with faults.without_slurmd(slurm, job, 0):
            victim.until(lambda: len(victim.attempts) == 3 and not victim.processes(2))
        (pacing / "step-11").unlink()
        stage = api.wait(run).stages[0]
    assert stage.history[0]["reason"] == "was warned that its time is nearly up, and saved its work"
    assert stage.state == "succeeded"
    assert digest(victim.folder / "output") == undisturbed


@pytest.mark.cluster
@pytest.mark.campaign
def test_a_deleted_pod_and_resume_on_kubernetes(launcher, undisturbed):
    from tests.support.kubernetes import kubernetes_cluster

    with kubernetes_cluster() as k8s:
        pacing = pacing_folder(k8s.volume / "pacing", "step-5")
        later = "stages=[training,custom]", *launcher.script("import os; os.environ['WANTED']", "custom")
        job = *recipe(STEPS, nodes=2), *paced_by("/data/pacing"), *later, "max_restarts=0"
        with submitted(launcher, *k8s.lax_overrides(), *job) as (run, _):
            victim = Victim(until(lambda: list(k8s.volume.glob(f"**/{run.folder.name}/training")))[0])
            await_hold(victim, pacing)
            pods = sorted(
                pod["metadata"]["name"] for pod in k8s.objects(run.folder, "pods", stage="training")
            )
            k8s.kubectl("delete", "pod", pods[1], "--wait=false")
            assert [stage.state for stage in api.wait(run).stages] == ["succeeded", "failed"]
            resumed = api.wait(api.resume(run, "env_vars.WANTED=1"))
        assert [(stage.state, stage.attempts) for stage in resumed.stages] == [("succeeded", 2)] * 2
        assert (victim.outcomes, victim.steps_redone()) == (["interrupted", "succeeded"], 0)
        assert digest(victim.folder / "output") == undisturbed


def test_sigterm_and_resume_under_sagemakers_layout(launcher, undisturbed):
    from tests.support.sagemaker import ACCOUNT, THIS_PYTHON, Job, moto_service, run_job, sent_requests

    # The hosts have a /tmp of their own.
    with moto_service(), tempfile.TemporaryDirectory(dir="/var/tmp") as outside:
        pacing = pacing_folder(Path(outside, "pacing"), "step-5")
        job = *recipe(STEPS, nodes=2), *paced_by(pacing), "max_restarts=0"
        run = api.submit(api.find(launcher.dry_run(*ACCOUNT, *THIS_PYTHON, *job)))
        with Job(sent_requests(run.folder)["training"], launcher) as hosts:
            until((pacing / "held").exists, 600)
            hosts.terminate()
            assert hosts.wait() == [75, 75]
        run = api.resume(run, "recipes.run.time_limit=2h")
        request = sent_requests(run.folder)["training"]
        assert request["StoppingCondition"]["MaxRuntimeInSeconds"] == 7200
        run_job(request, launcher)
        cluster_of(run).fetch(run, ["training"])
    victim = Victim(run.folder / "training")
    assert (victim.outcomes, victim.steps_redone()) == (["interrupted", "succeeded"], 0)
    assert digest(victim.folder / "output") == undisturbed
