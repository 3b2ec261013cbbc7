"""`status`, `runs`, `compare` and the report show what was spent, the time left, and what a stage did by itself."""

import json
import time

import pytest

from launcher.agent import records
from launcher.agent.events import add_event
from launcher.agent.records import State
from launcher.bootstrap.k8s.start import as_message
from launcher.runs.run import Run
from launcher.runs.status import Observation, run_status
from tests.cli.test_remarks import shown

HOUR = 3600
ATTEMPTS = [
    {"number": 1, "started": 10 * HOUR, "ended": 12 * HOUR, "outcome": "failed", "useful": HOUR},
    {"number": 2, "started": 20 * HOUR, "ended": 21 * HOUR, "outcome": "failed", "useful": HOUR, "nodes": 1},
]
ROLLBACK = "went back to step <b>10</b>"


def log(folder, *lines):
    names = ("attempt", "step", "time")
    text = "".join(
        json.dumps({"total_steps": 100, **dict(zip(names, line, strict=True))}) + "\n" for line in lines
    )
    (folder / "metrics.jsonl").write_text(text)


@pytest.fixture
def stopped(launcher):
    """Has held two nodes for two hours and one for an hour, at $10 each. 60 steps of a minute are left."""

    def write():
        priced = "cluster=slurm", "instance_type=h100x8", "prices.h100x8=10", "training_cfg.run.nodes=2"
        run = launcher.dry_run(*launcher.script(""), *priced)
        log(run / "training", (2, 30, 600), (2, 40, 1200))
        add_event(run / "training", "rollback", ROLLBACK, step=10)
        records.write_record(run / "training", {"state": "failed", "attempts": ATTEMPTS})
        return run

    return write


def test_every_verb_gives_the_same_tally(launcher, stopped, capsys):
    run, other = stopped(), stopped()
    expected = {"hours": 3, "dollars": 50, "useful_share": 0.667, "hours_left": 1}
    listing, comparison = ("runs", f"base_results_dir={launcher.results}"), ("compare", run, other)
    status = json.loads(shown(capsys, "status", run, "--json"))
    for data in (
        status,
        status["stages"][0],
        json.loads(shown(capsys, *listing, "--json"))[0],
        json.loads(shown(capsys, *comparison, "--json"))["runs"][0],
    ):
        assert {name: data[name] for name in expected} == expected
    assert "3h $50.00 67% 1h" in " ".join(shown(capsys, *listing).split())
    assert "cost $50.00 $50.00 useful 67% 67% left 1h 1h" in " ".join(shown(capsys, *comparison).split())
    shown(capsys, "report", run)
    text, page = shown(capsys, "status", run), (run / "report.html").read_text()
    for each in (text, page):
        assert "Spent: 3h, $50.00, 67% useful. Left: about 1h." in each
    assert ROLLBACK in text
    assert "went back to step &lt;b&gt;10" in page
    shown(capsys, "report", run, other)
    assert "Spent: 6h, $100.00" in (run / "comparison.html").read_text()


@pytest.mark.parametrize(
    ("lines", "seconds"),
    [
        ([(1, 10, 0), (1, 20, 50)], 400),
        ([(1, 10, 0), (1, 20, 50), (2, 30, 9000), (2, 40, 9010)], 60),
        ([(1, 10, 0), (1, 50, 50), (1, 20, 500), (1, 30, 510)], 70),
        ([(1, 10, 0), (2, 20, 50)], None),
        ([(1, 10, 0), (1, 100, 50)], None),
        ([(1, "a", 0), (1, 20, "noon")], None),
    ],
)
def test_the_pace_counts_from_the_last_restart_or_rollback(tmp_path, lines, seconds):
    log(tmp_path, *lines)
    assert records.latest_metrics(tmp_path).get("seconds_left") == seconds


def test_an_attempt_counts_until_now_only_while_it_runs(launcher):
    run, began = Run.open(launcher.dry_run(*launcher.script(""))), time.time() - 10 * HOUR
    log(run.folder / "training", (1, 10, began + HOUR))
    records.write_record(run.folder / "training", {"state": "running", "attempts": [{"started": began}]})
    assert run_status(run, {"training": Observation(State.RUNNING)}).tally.hours >= 10
    assert run_status(run, {}).tally.hours == pytest.approx(1)


def test_a_record_that_kubernetes_has_cut_still_has_its_time(launcher):
    run = Run.open(launcher.dry_run(*launcher.script("")))
    record = {"state": "failed", "reason": "", "started": HOUR, "ended": 3 * HOUR, "attempts": ATTEMPTS * 40}
    record["events"] = [{"kind": "rollback", "message": "x" * 200, "step": 1, "attempt": 1, "time": 0}] * 50
    message = as_message(record)
    assert len(message) <= 4096
    status = run_status(run, {"training": Observation(State.FAILED, record=json.loads(message))})
    assert status.tally.hours == 2
    assert status.stages[0].events


def test_a_stage_with_no_pace_yet_has_what_is_left_of_its_forecast(launcher):
    recipe = "recipes=llama3/8b_finetune", "recipes.trainer.max_steps=100"
    run = Run.open(launcher.dry_run(*recipe, "cluster=slurm", "instance_type=p5.48xlarge"))
    whole = run.stage("training").forecast.hours.middle
    assert run_status(run, {}).tally.hours_left == whole
    log(run.folder / "training", (1, 75, 0))
    assert run_status(run, {}).tally.hours_left == pytest.approx(whole / 4)
