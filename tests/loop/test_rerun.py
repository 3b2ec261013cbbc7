"""The daily loop on real training: change one thing, go on for longer, and start from another run."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest

from launcher.verbs import launching
from tests.support.driver import metrics
from tests.support.finished_models import results, write_lines
from tests.support.sweeps import written_sweep

pytestmark = pytest.mark.slow

STEPS = "recipes.trainer.max_steps"
TINY = (
    *("pipeline=tiny", "recipes.trainer.devices=1", "recipes.trainer.deterministic=true"),
    *("recipes.model.optim.sched.name=constant", "recipes.trainer.log_every_n_steps=1"),
    "data_preparation.data.train_dir=text.jsonl",
)


def contents(folder):
    return {
        path: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.rglob("*") if path.is_file()
    }


def planned(run, *overrides):
    """Writes the rerun without submitting it, and returns its plan."""
    from launcher.runs.run import Run

    drafted = launching.draft_rerun(Run.open(run), [*overrides, "dry_run=true"])
    return launching.write(drafted, []).plans[0]


def notes(plan):
    return " ".join(note for job in plan.jobs for note in job.notes)


@pytest.fixture(scope="module")
def first(shared_launcher):
    from launcher.settings.builtin_data import BUILTINS

    write_lines(shared_launcher.folder / "text.jsonl", BUILTINS["python_reference"]())
    return shared_launcher.launch(*TINY, f"{STEPS}=20")


@pytest.fixture
def copy(first, tmp_path):
    """A copy of the first run that a test may delete."""
    return shutil.copytree(first, tmp_path / "results" / first.name)


def test_a_changed_evaluation_runs_alone_and_outlives_the_old_run(launcher, copy):
    before = contents(copy)
    new = launcher.launch("rerun", copy, "evaluation.limit=3")
    assert contents(copy) == before
    shutil.rmtree(copy)

    stages = launcher.stages(new)
    assert [(stage["state"], stage["reused_from"]) for stage in stages.values()] == [
        *[("succeeded", str(copy))] * 2,
        ("succeeded", None),
    ]
    assert [stage["job_id"] is None for stage in stages.values()] == [True, True, False]
    assert results(new / "evaluation/output")["metrics"]["tokens"] == 3 * 63
    again = launcher.launch("rerun", new, "evaluation.limit=2")
    assert results(again / "evaluation/output")["metrics"]["tokens"] == 2 * 63


def test_twenty_steps_and_twenty_more_end_on_the_bits_of_forty(shared_launcher, first):
    longer = shared_launcher.launch("rerun", first, f"{STEPS}=40")
    at_once = shared_launcher.launch(*TINY, f"{STEPS}=40", "stages=[data_preparation,training]")

    weights = [(run / "training/output/model.safetensors").read_bytes() for run in (longer, at_once, first)]
    assert weights[0] == weights[1] != weights[2]
    assert "after step 20" in (longer / "training/logs/node-0.log").read_text()
    assert [line["step"] for line in metrics(longer / "training") if "loss" in line] == list(range(1, 41))
    reusing = shared_launcher.dry_run(*TINY, f"{STEPS}=40", "reuse=true", "evaluation.limit=1")
    assert [stage["reused_from"] for stage in shared_launcher.stages(reusing).values()] == [
        *[str(at_once)] * 2,
        None,
    ]


def test_the_plan_says_what_is_reused_and_why_the_rest_runs(first):
    assert planned(first).kept == {"data_preparation", "training", "evaluation"}
    assert planned(first, "recipes.run.time_limit=2h", "recipes.trainer.log_every_n_steps=5").to_run == ()

    other_rate = planned(first, "recipes.model.optim.lr=0.02", f"{STEPS}=40")
    assert list(other_rate.taken) == ["data_preparation"]
    assert "its settings or inputs have changed" in notes(other_rate) and "since training does" in notes(
        other_rate
    )
    assert "training" not in planned(first, f"{STEPS}=10").taken
    assert "Goes on from step 20" in notes(planned(first, f"{STEPS}=30"))


def test_editing_the_data_reruns_all_that_follows_from_it(shared_launcher, first):
    file = shared_launcher.folder / "text.jsonl"
    text, stat = file.read_bytes(), file.stat()
    try:
        file.write_bytes(text + b'{"text": "One more."}\n')
        plan = planned(first)
    finally:
        file.write_bytes(text)
        os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert not plan.taken and f"{file} has changed" in notes(plan)


def test_a_plan_is_not_submitted_once_the_data_of_a_reused_stage_has_changed(shared_launcher, first):
    file, plan = shared_launcher.folder / "text.jsonl", planned(first, "evaluation.limit=4")
    assert "have changed (limit)" in notes(plan)
    stat = file.stat()
    try:
        file.touch()
        assert f"{file} has changed since" in shared_launcher.cli("submit", plan.run_dir, expect=2).stderr
    finally:
        os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def test_a_name_does_not_mean_a_dry_run(launcher, copy):
    launcher.cli("rerun", copy, "evaluation.limit=4", "--dry-run")
    assert "Every stage is reused" in launcher.cli("rerun", "tiny", "--dry-run").stdout


def test_a_run_with_nothing_to_do_succeeds_at_once(launcher, copy):
    assert launcher.status(launcher.launch("rerun", copy))["state"] == "succeeded"


def test_from_run_gives_the_model_and_the_data_that_it_held_out(launcher, copy):
    expected = results(copy / "evaluation/output")["metrics"]["loss"]
    new = launcher.launch("stages=[evaluation]", f"from_run={copy.name}", "dry_run=true")
    shutil.rmtree(copy)
    launcher.cli("submit", new)

    assert results(new / "evaluation/output")["metrics"]["loss"] == pytest.approx(expected, abs=1e-6)
    assert [stage["name"] for stage in json.loads((new / "run.json").read_text())["stages"]] == ["evaluation"]
    assert planned(new).to_run == ()
    plan = planned(new, "stages=[peft,export]", "peft=tiny/default", "peft.model.data.train_dir=null")
    assert {taken.stage for taken in plan.jobs[0].inputs} == {"from_training", "from_data_preparation"}
    assert any(Path(plan.run_dir).glob("from_training/output/*.safetensors"))


def test_a_recipes_limit_for_its_demo_does_not_hold_for_the_data_of_from_run(shared_launcher, first):
    def steps(*overrides):
        return (
            shared_launcher.plan("recipes=tiny/pretrain", *overrides).jobs[0].config["trainer"]["max_steps"]
        )

    prepared = shared_launcher.launch("rerun", first, "stages=[data_preparation]")
    assert (steps(), steps(f"from_run={prepared}")) == (120, None)


def test_the_card_shows_a_reused_evaluation_and_is_written_again_after_a_new_one(shared_launcher, first):
    exported = shared_launcher.launch("rerun", first, "stages=[data_preparation,training,evaluation,export]")
    assert shared_launcher.stages(exported)["evaluation"]["reused_from"]
    assert "## Evaluation" in (exported / "export/output/README.md").read_text()
    assert [job.name for job in planned(exported, "evaluation.limit=3").to_run] == ["evaluation", "export"]


@pytest.mark.campaign
def test_a_sweep_starts_from_a_run_and_its_best_point_goes_on(shared_launcher, first):
    tuning = (
        "stages=[peft]",
        "peft=tiny/default",
        "peft.trainer.max_steps=2",
        "peft.model.optim.lr=1e-9,1e-2",
    )
    assert (
        "does not work for a sweep"
        in shared_launcher.cli("-m", *tuning, f"from_run={first}", "reuse=true", expect=2).stderr
    )
    sweep = written_sweep(shared_launcher, *tuning, f"from_run={first}")
    shared_launcher.cli("submit", sweep.folder)
    losses = {point.run.folder: metrics(point.run.folder / "peft")[-1]["eval_loss"] for point in sweep.points}
    best = min(losses, key=losses.get)

    longer = shared_launcher.launch("rerun", sweep.folder, "peft.trainer.max_steps=3")
    assert "after step 2" in (longer / "peft/logs/node-0.log").read_text()
    assert json.loads((longer / "run.json").read_text())["taken"]["peft"]["place"]["folder"] == str(best)
    further = shared_launcher.plan("stages=[peft]", "peft=tiny/default", f"from_run={sweep.folder}")
    assert further.taken["from_peft"].place.folder == str(best)
    assert "from_peft" in {taken.stage for taken in further.jobs[0].inputs}


def test_a_from_run_that_cannot_serve_is_refused(launcher, copy):
    def refusal(*overrides):
        return launcher.refused(*overrides, f"from_run={copy}")

    assert "has no effect" in refusal("recipes.model.data.train_dir=builtin:python_reference")
    assert "do not look" in refusal("stages=[export]", "cluster=sm_jobs")
    assert "neither a run folder" in launcher.refused("stages=[export]", "from_run=other")
    assert "from_run=RUN" in launcher.refused("stages=[export]", f"after={copy}")
    shutil.rmtree(copy / "training/output")
    assert "is empty here" in refusal("stages=[export]")
