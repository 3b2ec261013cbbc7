"""Warnings, the account of the data and the leading figure, wherever a user looks."""

import html
import json
import re
from pathlib import Path

import pytest

from launcher.agent import records
from launcher.agent.records import State
from launcher.cli.main import main
from launcher.runs.run import Run
from launcher.runs.status import Observation, run_status
from launcher.runs.sweep import Sweep

WARNING = "left out <b>a.pdf</b>"
COUNTS = {"records": 1200, "trained": 1130, "held_out": 60, "dropped": 10, "cut": 7}
REASONS = [
    {"fate": "dropped", "reason": "broken", "count": 10, "file": "/data/a.jsonl", "line": 41},
    {"fate": "cut", "reason": "too long", "count": 7, "file": "/data/b.jsonl", "line": 3},
]
DATA = {"format": 1, **COUNTS, "reasons": REASONS, "identity": "0f"}
ACCOUNT = "1,200 records read: 1,130 trained on, 60 held out, 10 dropped; 7 cut"

WARNS_AND_WAITS = f"""
import os, pathlib, sys, time
stage = pathlib.Path(os.environ["LAUNCHER_STAGE_DIR"])
with open(stage / "warnings.txt", "a") as file:
    print({WARNING!r}, file=file)
while not os.path.exists(sys.argv[1]):
    time.sleep(0.05)
"""


def shown(capsys, *arguments):
    assert main(list(map(str, arguments))) == 0
    return capsys.readouterr().out


def page_of(capsys, folder):
    page = Path(json.loads(shown(capsys, "report", folder, "--json"))["report"]).read_text()
    return page[page.index("<main>") : page.index("</main>")]


def text_of(page):
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", page)).split())


def finished_sweep(launcher, capsys, *figures, **remarks):
    points = f"env_vars.N=range(0,{len(figures)})"
    shown(capsys, "-m", *launcher.script(""), points, f"base_results_dir={launcher.results}", "dry_run=true")
    sweep = Sweep.open(next(launcher.results.glob("*/sweep.json")).parent)
    for point, metrics in zip(sweep.points, figures, strict=True):
        record = {"state": "succeeded", "attempts": [], "metrics": metrics, **remarks}
        records.write_record(point.run.folder / "training", record)
    return sweep.folder


def test_status_and_the_report_give_the_warnings_and_the_fate_of_the_records(launcher, capsys):
    run = launcher.dry_run(*launcher.script(""))
    (run / "training/warnings.txt").write_text(f"{WARNING}\n{WARNING}\n")
    (run / "training/data.json").write_text(json.dumps(DATA))
    (stage,) = json.loads(shown(capsys, "status", run, "--json"))["stages"]
    assert (stage["warnings"], stage["data"], stage["data_reasons"]) == ([WARNING], COUNTS, REASONS)
    for text in (" ".join(shown(capsys, "status", run).split()), text_of(page_of(capsys, run))):
        assert f"training: {WARNING}" in text
        assert ACCOUNT in text
        assert "10 dropped broken /data/a.jsonl, line 41 7 cut too long /data/b.jsonl, line 3" in text


def test_a_stage_that_only_passes_data_on_does_not_say_that_it_trained(launcher, capsys):
    run = launcher.dry_run("pipeline=tiny")
    (run / "data_preparation/data.json").write_text(json.dumps(DATA))
    assert "1,130 kept for training" in shown(capsys, "status", run)


def test_a_remote_jobs_remarks_come_with_its_record_and_join_those_of_the_launch(launcher):
    run = launcher.dry_run(*launcher.script(""))
    (run / "training/warnings.txt").write_text("of the launch\n")
    record = {"state": "running", "warnings": ["of the launch", WARNING], "data": DATA}
    (stage,) = run_status(Run.open(run), {"training": Observation(State.RUNNING, record=record)}).stages
    assert (stage.warnings, stage.data.held_out) == (["of the launch", WARNING], 60)


@pytest.mark.parametrize("content", ["[1, 2]", '{"records": "many"}', "{", "7"])
def test_a_scripts_own_data_json_is_no_account(launcher, capsys, content):
    run = launcher.dry_run(*launcher.script(""))
    (run / "training/data.json").write_text(content)
    assert json.loads(shown(capsys, "status", run, "--json"))["stages"][0]["data"] is None


@pytest.mark.slow
def test_a_warning_reaches_the_console_while_the_job_runs(launcher):
    go_on = launcher.folder / "go-on"
    launch = launcher.start(*launcher.script(WARNS_AND_WAITS), f"training_cfg.script_args=[{go_on}]")
    assert launch.stderr.readline() == f"warning: training: {WARNING}\n"
    go_on.touch()
    stdout, stderr = launch.communicate()
    assert (launch.returncode, stderr, stdout.count(f"warning: training: {WARNING}")) == (0, "", 1)


def test_a_sweep_gives_each_warning_and_account_once(launcher, capsys):
    sweep = finished_sweep(launcher, capsys, {}, {}, warnings=[WARNING], data=DATA)
    for text in (shown(capsys, "status", sweep), text_of(page_of(capsys, sweep))):
        assert f"training: {WARNING} (2 runs)" in text
        assert f"training: {ACCOUNT} (2 runs)" in text


@pytest.mark.parametrize(
    ("figures", "leader", "order"),
    [
        (
            {"loss": 0.1, "reward": 0.9, "kl": 0.1, "eval_loss": 0.2, "eval_reward": 0.4},
            "eval_reward",
            "descending",
        ),
        ({"loss": 0.1, "reward": 0.9}, "reward", "descending"),
        ({"reward": 3, "margin": 1, "eval_reward": 2, "eval_accuracy": 0.7}, "eval_accuracy", "descending"),
        ({"loss": 0.1, "eval_loss": 0.2}, "eval_loss", "ascending"),
    ],
    ids=["grpo", "ppo", "dpo", "supervised"],
)
def test_a_sweep_leads_with_the_held_out_figure(launcher, capsys, figures, leader, order):
    sweep = finished_sweep(launcher, capsys, figures, figures)
    assert shown(capsys, "status", sweep).count(f"training: {leader} {figures[leader]}") == 2
    assert f'aria-sort="{order}"><button><small>training</small>{leader}<' in page_of(capsys, sweep)


def test_a_count_is_shown_whole_and_a_measure_to_four_digits(launcher, capsys):
    figures = {"loss": 0.123456, "parameters": 1234567}
    point = Sweep.open(finished_sweep(launcher, capsys, figures, figures)).runs[0]
    assert "loss 0.1235, parameters 1234567" in shown(capsys, "status", point.folder)
