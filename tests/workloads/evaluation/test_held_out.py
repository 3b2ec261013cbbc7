"""Evaluation scores what training held out, and nothing that it trained on."""

import json
import shutil

import pytest

from launcher.workloads.stage_run import StageRun, WorkloadError
from tests.support.finished_models import results, write_lines
from tests.support.training_runs import _training, attempt

PAIRS = [{"prompt": f"What follows {n}?", "completion": f" It is {n + 1}."} for n in range(200)]
BRIEF = ("recipes=tiny/pretrain", "instance_type=cpu", "recipes.trainer.max_steps=2")
BOTH = "stages=[training,evaluation]"


def evaluated(job, folder, monkeypatch, **inputs):
    """Runs the planned job here. As on SageMaker, it sees copies of its inputs and no other stage's files."""
    from launcher.stages.evaluation.stages import EVALUATION
    from launcher.workloads.evaluation import generation, harness, loss

    stage = next(kind for kind in EVALUATION.classes.values() if kind.__name__ == job.stage_class)
    for taken in job.inputs:
        monkeypatch.setenv(taken.variable, str(shutil.copytree(inputs[taken.stage], folder / taken.name)))
    workload = {"loss": loss, "generation": generation, "harness": harness}[stage.workload]
    folder.mkdir(parents=True, exist_ok=True)
    workload.evaluate(StageRun(stage.settings_model.model_validate(job.config), folder))
    return results(folder / "output")["metrics"]


@pytest.fixture(scope="module")
def trained(shared_launcher):
    """The overrides of a training that holds out 2 of 200 records, the file, and what came of it."""
    file = write_lines(shared_launcher.folder / "pairs.jsonl", PAIRS)
    overrides = (*BRIEF, f"recipes.model.data.train_dir={file}", "recipes.model.data.val_share=0.01")
    (job,) = shared_launcher.plan(*overrides).jobs
    return overrides, file, attempt(shared_launcher.folder / "training", job.config, _training)


@pytest.mark.slow
@pytest.mark.parametrize(
    "given",
    [
        "",
        "train_dir: {file}",
        "train_dir: {file}, val_share: 0.5",
        "val_dir: {file}",
        "val_dir: {folder}/*.jsonl",
    ],
)
def test_the_loss_is_the_one_that_training_ended_on(launcher, trained, tmp_path, monkeypatch, given):
    overrides, file, training = trained
    data = [f"evaluation.data.{key.replace(': ', '=')}" for key in given.split(", ") if key]
    data = [key.format(file=file, folder=training.folder.parent) for key in data]
    _, job = launcher.plan(BOTH, *overrides, *data).jobs
    figures = evaluated(job, tmp_path / "evaluation", monkeypatch, training=training.output)
    assert figures["loss"] == pytest.approx(training.figures("eval_loss")[-1], abs=1e-5)
    assert json.loads((tmp_path / "evaluation/data.json").read_text())["held_out"] == 2
    assert file in {path for paths in job.reads.values() for path in paths}


@pytest.mark.slow
@pytest.mark.parametrize(("more", "scored"), [((), 2), (("evaluation.trained_on=[]",), 5)])
def test_a_custom_task_on_the_training_file_scores_only_the_held_out(
    launcher, trained, tmp_path, monkeypatch, more, scored
):
    overrides, file, training = trained
    task = f"evaluation.custom_tasks={{own: {{path: {file}, type: generation}}}}"
    _, job = launcher.plan(
        BOTH, *overrides, "evaluation=llama/custom", task, "evaluation.limit=5", *more
    ).jobs
    evaluated(job, tmp_path / "evaluation", monkeypatch, training=training.output)
    counts = json.loads((tmp_path / "evaluation/output/lm_eval.json").read_text())["n-samples"]
    assert counts["own"]["effective"] == scored


@pytest.mark.slow
def test_a_later_run_on_the_same_file_leaves_out_the_trained_records_too(
    launcher, trained, tmp_path, monkeypatch
):
    _, file, training = trained
    model = f"evaluation.model.hf_model_name_or_path={training.output}"
    (job,) = launcher.plan("stages=[evaluation]", model, f"evaluation.data.train_dir={file}").jobs
    figures = evaluated(job, tmp_path / "evaluation", monkeypatch)
    assert figures["loss"] == pytest.approx(training.figures("eval_loss")[-1], abs=1e-5)


@pytest.mark.slow
def test_prepared_data_is_scored_in_trainings_window_which_is_named(launcher, tmp_path, monkeypatch):
    widths = ("data_preparation.sequence_length=128", "recipes.model.max_context_width=256")
    stages = "stages=[data_preparation,training,evaluation]"
    prepare = ("data_preparation=generic/tiny", widths[0], "instance_type=cpu")
    data = launcher.launch("stages=[data_preparation]", *prepare) / "data_preparation/output"
    _, training, job = launcher.plan(stages, prepare[0], *BRIEF, *widths).jobs
    training = attempt(tmp_path / "training", training.config, _training, env={"LAUNCHER_INPUT_DATA": data})
    inputs = {"training": training.output, "data_preparation": data}
    figures = evaluated(job, tmp_path / "evaluation", monkeypatch, **inputs)
    assert figures["perplexity"] == pytest.approx(training.figures("eval_perplexity")[-1], rel=1e-4)
    assert figures["window"] == 256


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["stages=[training,peft,conversion,evaluation]", "peft=tiny/default"], "that peft holds out"),
        (
            ["pipeline=tiny_rlhf"],
            "rlhf_ppo holds out no records that this evaluation can score. Scores the records that training",
        ),
        (["stages=[training,dpo,evaluation]", "dpo=tiny/default"], "that dpo holds out"),
        (
            [
                "stages=[training,peft,dpo,evaluation]",
                "peft=tiny/default",
                "dpo=tiny/default",
                "evaluation=generic/answers",
            ],
            "that peft holds out",
        ),
        (
            ["stages=[grpo,evaluation]", "grpo=smollm2/135m"],
            "Scores the held-out share of builtin:python_reference.",
        ),
        ([BOTH, "evaluation=t5/held_out"], "share of builtin:python_reference_completions"),
    ],
)
def test_the_plan_says_what_is_scored(launcher, overrides, said):
    assert said in " ".join(launcher.plan(*overrides).jobs[-1].notes)


def test_a_filtered_corpus_reaches_the_evaluation_as_an_input(launcher):
    stages = ("stages=[quality_filtering,training,evaluation]", "quality_filtering=generic/tiny")
    for data, name in (
        ((), "data"),
        (("evaluation.data.val_dir=builtin:python_reference",), "trained_quality_filtering"),
    ):
        inputs = {taken.name: taken.stage for taken in launcher.plan(*stages, *data).jobs[-1].inputs}
        assert inputs == {"model": "training", name: "quality_filtering"}


def test_data_that_training_holds_nothing_out_of_is_refused(launcher):
    refusal = launcher.refused(BOTH, "recipes.model.data.val_share=0")
    assert "training trains on every record of builtin:python_reference" in refusal


@pytest.mark.parametrize("holding_out", ["val_share=0", "val_dir=builtin:python_reference_completions"])
@pytest.mark.parametrize(
    "scoring",
    [
        ["evaluation.data.val_dir={}"],
        ["evaluation=llama/custom", "evaluation.custom_tasks={{own: {{path: {}, type: generation}}}}"],
    ],
    ids=["val_dir", "task"],
)
def test_a_file_that_is_trained_on_whole_is_scored_only_on_request(launcher, holding_out, scoring):
    file = write_lines(launcher.folder / "pairs.jsonl", PAIRS)
    training = f"recipes.model.data.train_dir={file}", f"recipes.model.data.{holding_out}"
    overrides = BOTH, *training, *(override.format(file) for override in scoring)
    assert f"training trains on every record of {file}" in launcher.refused(*overrides)
    assert launcher.plan(*overrides, "evaluation.trained_on=[]").jobs[-1].config["trained_on"] == []


@pytest.mark.slow
def test_a_job_that_finds_only_trained_records_scores_none(launcher, trained, tmp_path, monkeypatch):
    _, file, training = trained
    model = f"evaluation.model.hf_model_name_or_path={training.output}"
    whole = f"evaluation.trained_on=[{{train_dir: {file}, val_share: 0}}]"
    (job,) = launcher.plan("stages=[evaluation]", model, f"evaluation.data.val_dir={file}", whole).jobs
    with pytest.raises(WorkloadError, match=r"trained on every record .* trained_on=\[\]"):
        evaluated(job, tmp_path / "evaluation", monkeypatch)
