"""`budget.hours` and `budget.dollars`, with real agents on this machine."""

import json
import os
import signal
import time

import pytest

from launcher import api
from launcher.agent import records
from launcher.agent.spending import Spend, spend_of
from launcher.bootstrap.k8s.start import as_message
from launcher.clusters.local import LocalCluster
from tests.support import budgets, faults, sweeps, webhook
from tests.support.waiting import until
from validations.errors import UsageError

SECOND = 1 / 3600
CLAIM = "cluster.persistent_volume_claims=[{claimName: a, mountPath: /data}]"
NEVER_STOPS = """
import os, pathlib, time
pathlib.Path(os.environ["LAUNCHER_HEEDS_STOP_FILE"]).write_text("1")
pathlib.Path(os.environ["LAUNCHER_OUTPUT_DIR"], "at-work-0").touch()
time.sleep(3600)
"""


def until_at_work(*stage_folders):
    until(lambda: all((folder / "output/at-work-0").exists() for folder in stage_folders))


def test_preparation_is_paid_for_and_an_attempt_keeps_its_own_price():
    attempts = [
        {"started": 1000, "ended": 2800, "prepared": 1800, "nodes": 4, "dollars_per_hour": 10},
        {"outcome": "cut from a pod's message"},
        {"started": 9000},
    ]
    assert spend_of(attempts, 2, 3, now=16200) == Spend(3, 1 * 4 * 10 + 2 * 2 * 3)
    assert spend_of(attempts, 2, None, now=16200) == Spend(3, None)


def test_a_pods_message_keeps_the_spend_of_a_stage_with_many_events():
    attempt = {"outcome": "failed", "started": 1, "ended": 3601, "nodes": 2, "reason": "x" * 300}
    events = [{"kind": "rollback", "message": "y" * 500, "step": 1, "attempt": 1, "time": 1}] * 50
    message = as_message({"state": "failed", "reason": "", "attempts": [attempt] * 10, "events": events})
    assert len(message) <= 4096
    assert spend_of(json.loads(message)["attempts"], 1, 1, now=0) == Spend(10, 20)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["budget.hours=0"], "budget.hours = 0: must be greater than 0"),
        (["budget.dollars=5", "instance_type=h100x8", "cluster=slurm"], "Set it in `prices`"),
        (
            ["budget.hours=5", "cluster=k8s"],
            "a restart would forget what was spent. Put the results on a volume",
        ),
    ],
)
def test_a_budget_that_cannot_be_held_is_refused(launcher, overrides, message):
    assert message in launcher.refused(*launcher.script("pass"), *overrides)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["budget.hours=1,2"], "one value for the whole sweep"),
        (["budget.hours=1", "cluster=k8s", CLAIM, "cluster.namespace=a,b"], "in different places"),
    ],
)
def test_a_sweep_has_one_budget_in_one_place(launcher, overrides, message):
    with pytest.raises(UsageError, match=message):
        sweeps.written_sweep(launcher, *launcher.script("pass"), *overrides)


def test_neither_budget_nor_notify_is_in_a_fingerprint(launcher):
    plain, watched = launcher.plan(), launcher.plan("budget.hours=1", "notify=https://example.invalid/hook")
    assert watched.jobs[0].fingerprint.value == plain.jobs[0].fingerprint.value is not None


@pytest.mark.slow
def test_stages_side_by_side_share_the_budget_by_the_clock(launcher):
    scripts = [word for name in "abc" for word in launcher.script("import time; time.sleep(3600)", name)]
    graph = "stages=[custom@a,custom@b,custom@c]", "schedule=graph", "c.needs=[a]", "a.run.nodes=2"
    before = time.time()
    run = launcher.launch(*scripts, *graph, f"budget.hours={4 * SECOND}", "prices.cpu=3600", expect=1)
    wall, stages = time.time() - before, launcher.stages(run)
    assert all("is used up" in stage["reason"] for stage in stages.values())
    assert (stages["c"]["state"], stages["c"]["attempts"]) == ("skipped", 0)
    jobs = {file.name.split(".")[1]: json.loads(file.read_text()) for file in run.glob(".board/spend/*.json")}
    seconds = {name: job["hours"] * 3600 for name, job in jobs.items()}
    assert max(seconds.values()) < wall
    assert sum(seconds.values()) >= 4
    spent = records.read_record(run / "c")["budget_spent"]
    assert spent["dollars"] > spent["hours"] * 3600, "the two nodes of `a` cost twice"


@pytest.mark.slow
def test_the_budget_outlasts_a_killed_agent_and_ends_a_program_that_does_not_save(launcher):
    overrides = *launcher.script(NEVER_STOPS), "budget.hours=1", "cluster.grace_period=1s"
    with faults.submitted(launcher, *overrides) as (run, victim):
        until_at_work(victim.folder)
        (victim.folder / "output/at-work-0").unlink()
        os.kill(victim.agent_of(0), signal.SIGKILL)
        until_at_work(victim.folder)
        assert len(list(run.folder.glob(".board/spend/*.json"))) == 2
        budgets.spend(run.folder, 1)
        (stage,) = api.wait(run).stages
        until(lambda: not victim.processes())
    assert [attempt["outcome"] for attempt in stage.history] == ["lost", "interrupted"]
    assert (stage.state, stage.cause, stage.history[1]["reason"]) == ("failed", "budget", "met its budget")
    assert "Cure: Resume with a larger budget" in launcher.cli("status", run.folder).stdout


@pytest.mark.slow
def test_a_set_up_that_never_ends_is_ended(launcher):
    stuck = "node_setup=[{step: command, run: 'sleep 3600'}]", "cluster.grace_period=1s"
    stage = faults.outcome(launcher, *launcher.script("pass"), *stuck, f"budget.hours={2 * SECOND}")
    assert (stage.state, stage.attempts, [event["kind"] for event in stage.events]) == (
        "skipped",
        0,
        ["budget"],
    )


@pytest.mark.slow
def test_what_was_spent_before_there_was_a_budget_counts(launcher):
    folder = launcher.launch(*launcher.script("raise SystemExit(3)"), "max_restarts=0", expect=1)
    record = records.read_record(folder / "training")
    record["attempts"][0]["started"] -= 2 * 3600
    records.write_record(folder / "training", record)
    with pytest.raises(
        UsageError, match=r"budget.dollars = 20.0: is used up: the run has spent 20\.\d+ dollars"
    ):
        api.resume(api.find(folder), "budget.dollars=20", "prices.cpu=10")
    api.wait(api.resume(api.find(folder), "budget.dollars=30", "prices.cpu=10"))
    assert 20 < records.read_record(folder / "training")["budget_spent"]["dollars"] < 30


@pytest.mark.slow
def test_a_sweep_stops_at_its_budget_and_goes_on_with_a_larger_one(launcher):
    with webhook.listening(launcher.folder / "posts") as hook:
        budgets.take_a_sweep_through_its_budget(
            launcher, launcher.results, hook.url(), lambda: webhook.posts_in(hook.file)
        )


@pytest.mark.slow
def test_a_launcher_that_feeds_a_sweep_sends_no_point_past_the_budget(launcher, monkeypatch):
    stages = "stages=[custom@first,custom]", *launcher.script("pass", "custom"), "first.script_args=same"
    sweep = sweeps.written_sweep(launcher, *stages, "custom.script_args=a,b", "budget.hours=1")
    budgets.spend(sweep.folder, 1)
    # As on SageMaker, where a job that only skips itself is paid for.
    monkeypatch.setattr(LocalCluster, "single_machine", False)
    ended = api.wait(api.submit(sweep))
    assert [(run.stages[0].state, bool(run.stages[0].job_id)) for run in ended.runs] == [
        ("skipped", True),
        *[("skipped", False)] * 2,
    ]
    assert api.wait(api.resume(sweep, "budget.hours=2")).state == "succeeded"
