"""`status` shows a stage's results beside the base model's, and the step that was published."""

import json

import pytest

from launcher.agent import records
from launcher.agent.files import write_json
from launcher.agent.records import State
from launcher.bootstrap.k8s.start import as_message
from launcher.runs.run import Run
from launcher.runs.status import Observation, run_status
from launcher.workloads.history import PastStage
from tests.cli.test_remarks import page_of, shown, text_of

OWN = {"loss": 1.25, "accuracy": 0.75, "accuracy_stderr": 0.01, "pearson": None, "f1": 0.5, "tokens": 63000}
BASE = {"loss": 2.0, "accuracy": 0.5, "accuracy_stderr": 0.02, "pearson": 0.1, "tokens": 63000}
SELECTION = {
    "published_step": 10,
    "last_step": 20,
    "stopped_early": True,
    "summary": "published step 10, the best",
    "figures": {"eval_loss": 1.5},
}

REPORTS = f"""
import json, os, pathlib
stage = pathlib.Path(os.environ["LAUNCHER_STAGE_DIR"])
(stage / "output/results.json").write_text(json.dumps({{"metrics": {OWN}, "base": {{"metrics": {BASE}}}}}))
(stage / "selection.json").write_text(json.dumps({SELECTION}))
lines = {{"step": 10, "eval_loss": 1.5}}, {{"step": 20, "eval_loss": 3.5}}
(stage / "metrics.jsonl").write_text("".join(json.dumps(line) + "\\n" for line in lines))
"""


@pytest.fixture(scope="module")
def finished(shared_launcher):
    return shared_launcher.launch(*shared_launcher.script(REPORTS))


def seen_remotely(run, stage, record):
    status = run_status(Run.open(run), {stage: Observation(State.SUCCEEDED, record=record)})
    return next(each for each in status.stages if each.name == stage)


def test_status_has_a_table_of_the_results_and_the_bases(finished, capsys):
    assert (
        "The results of training:\n"
        "            model       base   change\n"
        "  loss      1.25        2      -0.75\n"
        "  accuracy  0.75        0.5    +0.25\n"
        "  pearson   not finite  0.1\n"
        "  f1        0.5         -\n"
        "  tokens    63000       63000\n"
        "  and 1 more, which --json shows\n"
    ) in shown(capsys, "status", finished)
    (stage,) = json.loads(shown(capsys, "status", finished, "--json"))["stages"]
    assert (stage["results"], stage["base_results"], stage["selection"]) == (OWN, BASE, SELECTION)


def test_the_figures_that_describe_a_stage_are_those_of_the_published_step(finished, capsys):
    text = shown(capsys, "status", finished)
    assert "step 20, eval_loss 1.5" in text
    assert "training: published step 10, the best" in text
    assert "training published step 10, the best." in text_of(page_of(capsys, finished))
    assert PastStage(finished / "training").last_figures() == {"step": 10, "eval_loss": 1.5}


def test_the_record_alone_carries_both_to_a_launcher_that_has_no_files(finished, launcher):
    record = json.loads(as_message(records.read_record(finished / "training")))
    stage = seen_remotely(launcher.dry_run(*launcher.script("")), "training", record)
    assert (stage.results, stage.base_results, stage.selection.published_step) == (OWN, BASE, 10)


def test_many_results_are_cut_to_fit_a_termination_message_and_are_whole_once_fetched(launcher):
    many = {f"mmlu_subject_{n}/accuracy": n / 7 for n in range(200)}
    record = {"state": "succeeded", "reason": "", "attempts": [], "results": many, "base_results": many}
    message, run = as_message(record), launcher.dry_run(*launcher.script(""))
    assert len(message.encode()) <= 4096
    stage = seen_remotely(run, "training", json.loads(message))
    assert list(stage.results) == list(stage.base_results) == list(many)[:12]
    write_json(run / "training/output/results.json", {"metrics": many, "base": {"metrics": many}})
    assert seen_remotely(run, "training", json.loads(message)).results == many


def test_an_earlier_releases_record_gives_an_evaluations_results_by_its_metrics(launcher, capsys):
    run = launcher.dry_run("pipeline=tiny")
    logged = {"step": 0, "time": 1.0, "loss": 1.0, "stopped": 0.9, "base_loss": 2.0}
    for name in ("training", "evaluation"):
        records.write_record(run / name, {"state": "succeeded", "attempts": [], "metrics": logged})
    _, training, evaluation = json.loads(shown(capsys, "status", run, "--json"))["stages"]
    assert (evaluation["results"], evaluation["base_results"]) == ({"loss": 1, "stopped": 0.9}, {"loss": 2})
    assert (training["results"], training["base_results"]) == (None, None)
    assert "base_loss" not in shown(capsys, "status", run)


@pytest.mark.parametrize(
    "text", ["[1]", "{", '{"metrics": [1], "base": 2}', '{"metrics": {"a": "b", "c": true}}']
)
def test_a_scripts_own_files_by_these_names_are_passed_over(launcher, capsys, text):
    run = launcher.dry_run(*launcher.script(""))
    (run / "training/output").mkdir(exist_ok=True)
    for name in (records.RESULTS_FILE, records.SELECTION_FILE):
        (run / "training" / name).write_text(text)
    (stage,) = json.loads(shown(capsys, "status", run, "--json"))["stages"]
    assert (stage["results"], stage["base_results"], stage["selection"]) == (None, None, None)
