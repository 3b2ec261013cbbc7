"""Time limits, pre-emption, cancelling and lost nodes on a real Slurm, against scripts that import no torch."""

import os
import signal
from contextlib import ExitStack

import pytest

from launcher import api
from tests.support import faults
from tests.support.faults import STEPPER, Victim, submitted
from tests.support.waiting import until

pytestmark = pytest.mark.cluster

ON_SLURM = ("cluster=slurm", "max_restarts=0")
TWO_NODES = "training_cfg.run.nodes=2"
DEAF = STEPPER.replace("signal.signal(number, lambda *_: warned.append(True))", "pass")


@pytest.fixture(scope="module")
def slurm():
    with faults.preempting_slurm("MinJobAge=2") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def limited(slurm, shared_launcher):
    """Runs that meet the real limit of a partition which allows one minute, all at the same time."""
    launcher, later = (
        shared_launcher,
        ("stages=[custom,conversion]", "conversion=generic/tiny", "custom.makes=model"),
    )
    cases = {
        "a week": (STEPPER, "custom", "custom.run.time_limit=7d", "custom.run.nodes=2", *later),
        "no limit given": (STEPPER, "training_cfg"),
        "hears no warning": (DEAF, "training_cfg"),
        "saves nothing": ("import time; time.sleep(600)", "training_cfg"),
    }
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(
                submitted(
                    launcher,
                    *(*ON_SLURM, "cluster.partition=short", *launcher.script(script, key), *more),
                    stage=key.removesuffix("_cfg"),
                )
            )
            for name, (script, key, *more) in cases.items()
        }


def forgotten(slurm, run):
    until(lambda: run.folder.name not in slurm.run("squeue", "--states=all", "--format=%j"))
    return api.status(run).stages[0]


@pytest.mark.usefixtures("limited")  # so that their minute passes during the tests that do not need them
def test_status_works_after_slurm_has_forgotten_the_jobs(launcher, slurm):
    chain = "stages=[custom,fine_tuning,evaluation]", "fine_tuning=tiny/default", "custom.makes=model"
    script = launcher.script("raise OSError('disk')", "custom")
    run = api.find(launcher.launch("cluster=slurm", *chain, *script, "dependency=afterok"))
    forgotten(slurm, run)
    assert [stage["state"] for stage in launcher.status(run.folder)["stages"]] == [
        "failed",
        "skipped",
        "skipped",
    ]
    assert "OSError: disk" in launcher.cli("status", run.folder).stdout


@pytest.mark.parametrize("flags", [[], ["--signal=TERM"]], ids=["scancel", "with a signal"])
def test_cancelled_stays_cancelled_until_it_is_resumed(launcher, slurm, flags):
    with submitted(launcher, *launcher.script(STEPPER), "cluster=slurm", TWO_NODES) as (run, victim):
        victim.at_work(1)
        slurm.run("scancel", *flags, run.job_id("training"))
        stage = forgotten(slurm, run)
        assert (stage.state, stage.attempts) == ("failed" if flags else "cancelled", 1)
        victim.finish()
        launcher.cli("resume", run.folder, "cluster.partition=short", "training_cfg.run.time_limit=2h")
        assert api.wait(api.find(run.folder)).state == "succeeded"


def test_the_last_task_of_an_array_is_requeued_alone(launcher, slurm):
    sweep = "-m", "env_vars.POINT=1,2", "training_cfg.run.time_limit=1d"
    launcher.cli(*sweep, *launcher.script(STEPPER), *ON_SLURM)
    runs = {
        api.find(file.parent).job_id("training"): file.parent for file in launcher.results.glob("*/run.json")
    }
    (_, other), (job, warned) = ((job, Victim(runs[job] / "training")) for job in sorted(runs))
    try:
        other.at_work(1)
        warned.at_work(1)
        slurm.run("scancel", "--batch", "--signal=USR1", job)
        warned.at_work(2)
        assert other.outcomes == [None]
    finally:
        other.finish()
        warned.finish()


def test_a_week_goes_on_over_short_jobs_while_later_stages_wait(slurm, limited):
    run, victim = limited["a week"]
    victim.at_work(2)
    assert "TimeLimit=00:01:00" in slurm.job(run.job_id("custom"))
    assert (victim.outcomes[0], victim.steps_redone()) == ("interrupted", 0)
    assert [(stage.state, stage.attempts > 0) for stage in api.status(run).stages][1] == ("pending", False)
    api.cancel(run)


@pytest.mark.parametrize("case", ["no limit given", "hears no warning"])
def test_the_partitions_own_limit_is_outlived(limited, case):
    run, victim = limited[case]
    victim.at_work(2)
    victim.finish()
    assert api.wait(run).state == "succeeded"
    assert victim.steps_redone() <= (0 if case == "no limit given" else 4 * len(victim.attempts))


def test_a_script_that_saves_nothing_is_not_requeued(slurm, limited):
    stage = forgotten(slurm, limited["saves nothing"][0])
    assert (stage.state, stage.cause, stage.attempts) == ("failed", "time_limit", 1)


def test_preemption_a_requeue_and_a_signal_to_every_process_use_up_no_restart(launcher, slurm):
    with submitted(launcher, *launcher.script(STEPPER), *ON_SLURM, "cluster.partition=low") as (run, victim):
        job = run.job_id("training")
        victim.at_work(1)
        faults.preempt(slurm)
        victim.at_work(2)
        slurm.run("scancel", "--signal=USR1", job)
        victim.at_work(3)
        assert victim.steps_redone() == 0
        slurm.run("scontrol", "requeue", job)
        victim.at_work(4)
        victim.finish()
        api.wait(run)
    assert victim.outcomes == [*["interrupted"] * 3, "succeeded"]


def test_a_killed_agent_and_a_killed_slurmd_whose_tasks_live_on(launcher, slurm):
    with submitted(launcher, *launcher.script(STEPPER), "cluster=slurm") as (run, victim):
        victim.at_work(1)
        os.kill(victim.agent_of(0), signal.SIGKILL)
        victim.at_work(2)
        with faults.without_slurmd(slurm, run.job_id("training"), 0):
            victim.at_work(3)
            assert victim.processes(1) + victim.processes(2) == []
            victim.finish()
            api.wait(run)
    assert victim.outcomes == ["lost", "lost", "succeeded"]
    attempts = [line["attempt"] for line in victim.steps()]
    assert attempts == sorted(attempts)
