"""`class@name` in `stages`: what a named stage inherits, chooses and saves."""

import json
from contextlib import chdir

import pytest
import yaml

from launcher.cli.main import main
from launcher.config.compose import Collection
from launcher.verbs.sweep_writing import write_sweep

TWICE = "stages=[training,evaluation@first,evaluation]"
MODEL = "model.hf_model_name_or_path"


def configs(launcher, *overrides, **collection):
    return {job.name: job.config for job in launcher.plan(*overrides, **collection).jobs}


def classes(launcher, *overrides, **collection):
    return {job.name: job.stage_class for job in launcher.plan(*overrides, **collection).jobs}


def saved(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def test_a_named_stage_has_its_own_keys_over_those_of_its_class(launcher):
    found = configs(
        launcher,
        "first.limit=5",
        "evaluation.limit=9",
        "evaluation.devices=1",
        "evaluation=generic/tiny",
        TWICE,
    )

    assert [found["first"][key] for key in ("limit", "devices", "batch_size")] == [5, 1, 32]
    assert found["evaluation"]["limit"] == 9
    assert configs(launcher, TWICE, "evaluation.limit=9", "~first.limit")["first"]["limit"] is None
    assert configs(launcher, TWICE, "evaluation.limit=9", "first.inherits=false")["first"]["limit"] is None


def test_text_stays_text_and_interpolations_see_a_named_stage(launcher):
    found = configs(
        launcher,
        "stages=[custom@a,custom@b]",
        f"custom.entry_script={launcher.write('code/a.py', '')}",
        "a.run.name=1.10",
        "b.script_args=[007,'${a.run.name}','${a.launcher}']",
        "b.launcher=ray",
    )

    assert found["b"]["script_args"] == ["007", "1.10", "torchrun"]


@pytest.mark.parametrize("choice", ["first", "evaluation@first", "+evaluation@first"])
def test_a_chosen_config_replaces_the_inherited_section(launcher, choice):
    overrides = (f"{choice}=llama/mmlu", TWICE, "evaluation=generic/tiny", "first.limit=3")
    first = configs(launcher, *overrides)["first"]

    assert (first["tasks"], first["batch_size"], first["limit"]) == (["mmlu"], 8, 3)
    assert list(classes(launcher, *overrides).values())[1:] == ["HarnessEvaluation", "LossEvaluation"]


def test_a_pipeline_names_stages_and_the_command_line_goes_over_it(launcher):
    text = """# @package _global_
defaults:
  - /evaluation@quiz: llama/mmlu
  - _self_
stages: [training, evaluation@quiz]
quiz: {limit: 4}
"""
    launcher.write("mine/pipeline/quiz.yaml", text)
    mine = {"config_dirs": (launcher.folder / "mine",)}

    assert configs(launcher, "pipeline=quiz", **mine)["quiz"]["tasks"] == ["mmlu"]
    quiz = configs(launcher, "pipeline=quiz", "quiz=llama/gsm8k", **mine)["quiz"]
    assert (quiz["tasks"], quiz["limit"]) == (["gsm8k"], 4)
    assert list(configs(launcher, "pipeline=quiz", "stages=[training]", **mine)) == ["training"]
    assert "add evaluation@quiz to" in launcher.refused(
        "pipeline=quiz", "stages=training", "quiz.limit=1", **mine
    )


def test_each_named_training_is_served_by_the_class_of_its_own_recipe(launcher):
    overrides = ("stages=[training@sft,training@align]", "recipes=smollm2/135m_lora")

    assert classes(launcher, *overrides, "training@align=generic/dpo") == {
        "sft": "CpuTraining",
        "align": "Dpo",
    }
    assert classes(launcher, "stages=[training@x]", "recipes=smollm2/135m_grpo") == {"x": "Grpo"}
    assert "x=generic/finetune" in launcher.refused("stages=[training@x]", f"x.{MODEL}=a/b")


def test_a_recipe_for_another_trainer_runs_under_a_name(launcher):
    launcher.write(
        "theirs.yaml", "run: {name: theirs, model_type: hf}\ntrainer: {num_nodes: 1}\nmodel: {lr: 1}"
    )
    script = f"git.entry_script={launcher.write('code/train.py', '')}"
    common = ("recipes=./theirs.yaml", "git.use_default=false", script)
    [plain] = launcher.plan(*common, "recipes.model.lr=2").jobs
    [named] = launcher.plan(*common, "stages=[training@x]", "x.model.lr=2").jobs

    assert (named.name, named.stage_class, named.config) == ("x", "ExternalTraining", plain.config)


def test_precedence_and_demo_limits_hold_for_each_stage(launcher):
    data = launcher.write("data.jsonl", '{"text": "a"}\n')
    found = configs(
        launcher,
        "stages=[training@a,training@b,training@c]",
        *(f"{name}.model.do_finetune=false" for name in "bc"),
        "b.trainer.max_epochs=2",
        f"c.model.data.train_dir={data}",
    )

    assert [found[name]["trainer"]["max_steps"] for name in "abc"] == [120, None, None]
    typed = configs(launcher, "stages=[training@a]", "a.trainer.max_epochs=2", "recipes.trainer.max_steps=7")
    assert typed["a"]["trainer"]["max_steps"] is None


def test_a_key_of_the_class_needs_to_have_an_effect_in_only_one_stage(launcher):
    common = ("recipes=smollm2/135m_lora", "recipes.model.peft.rank=4", "full.model.peft.peft_type=null")

    assert (
        configs(launcher, *common, "stages=[training@full,training]")["training"]["model"]["peft"]["rank"]
        == 4
    )
    assert "recipes.model.peft.rank: has no effect" in launcher.refused(*common, "stages=[training@full]")


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["stages=[evaluation@cluster]"], "cluster is a top-level key already. Choose another name"),
        (["stages=[evaluation@after]"], "after is a top-level key"),
        (["stages=[evaluation@debug]"], "debug is a top-level key"),
        (["stages=[evaluation@export]"], "the name of another class"),
        (["stages=[evaluation@submitted]"], "a run's folder has its own submitted"),
        (["stages=[evaluation@from_x]"], "kept for the inputs that from_run brings"),
        (["stages=[evaluation@Big]"], "lower-case letters"),
        (["stages=[evaluation@]"], "lower-case letters"),
        (["stages=['evaluation@../x']"], "lower-case letters"),
        (["stages=[training@a,export@a]"], "is listed twice"),
        (["stages=[training,training]"], "such as training@second"),
        (["stages=[before@evaluation]"], "The class comes first: evaluation@before"),
        ([TWICE, "first.limt=1"], "first.limt = 1: unknown key. Did you mean limit?"),
        ([TWICE, "frist.limit=1"], "Did you mean first?"),
        ([TWICE, "evaluation.limit=0"], "has a fault:\n  - evaluation.limit = 0"),
        ([TWICE, "first=llama/mmul"], "Did you mean llama/mmlu?"),
        ([TWICE, "export@first=generic/onnx"], "`stages` lists first as evaluation@first"),
        (["evaluation@first=llama/mmlu"], "add evaluation@first to `stages`"),
        (["stages=[training,evaluation@a]", "a=llama/mmlu", "evaluation.limit=1"], "a.KEY=VALUE"),
    ],
)
def test_a_mistake_is_refused_with_its_cure(launcher, overrides, said):
    assert said in launcher.refused(*overrides)


def test_a_saved_config_launches_the_same_run_also_as_a_plain_file(launcher):
    stages = "stages=[training@sft,evaluation@quiz,training@align,evaluation]"
    run = launcher.dry_run(stages, "quiz=llama/mmlu", "align=generic/dpo", "evaluation=generic/tiny")
    launcher.write("copy/config.yaml", (run / "config.yaml").read_text())

    assert saved(run)["stages"] == ["training@sft", "evaluation@quiz", "training@align", "evaluation"]
    assert saved(launcher.dry_run(config_path=run)) == saved(run)
    assert saved(launcher.dry_run(config_path=launcher.folder / "copy")) == saved(run)
    assert configs(launcher, "quiz=generic/loss", config_path=run)["quiz"].get("tasks") is None
    assert list(configs(launcher, "stages=[training@sft]", config_path=run)) == ["sft"]


def test_a_saved_stage_keeps_its_section_and_the_launch_says_so(launcher):
    again = launcher.dry_run("evaluation.limit=3", config_path=launcher.dry_run(TWICE))

    assert (saved(again)["first"]["limit"], saved(again)["evaluation"]["limit"]) == (None, 3)
    assert "first keeps its saved settings" in (again / "run.json").read_text()


def test_cfg_shows_the_whole_section(launcher, capsys):
    assert (
        main([TWICE, "evaluation=generic/tiny", "first.limit=2", "--cfg", "job", "--package", "first"]) == 0
    )
    shown = yaml.safe_load(capsys.readouterr().out)
    assert (shown["batch_size"], shown["limit"]) == (32, 2)


def test_a_sweep_varies_a_named_stages_config_and_keys(launcher):
    overrides = [TWICE, "first=llama/mmlu,llama/gsm8k", "first.limit=1,2", "dry_run=true"]
    with chdir(launcher.folder):
        written = write_sweep(overrides, Collection(), ["main.py"], overrides)

    found = [
        (job.config["tasks"], job.config["limit"])
        for p in written.plans
        for job in p.jobs
        if job.name == "first"
    ]
    assert found == [(["mmlu"], 1), (["mmlu"], 2), (["gsm8k"], 1), (["gsm8k"], 2)]


@pytest.mark.slow
def test_named_stages_run_and_resume_in_folders_of_their_own(launcher):
    script = launcher.script(
        "import sys; print('got', sys.argv[1]); sys.exit(sys.argv[1] == 'bad')", "custom"
    )
    arguments = ("stages=[custom@a,custom@b]", "custom.script_args=[good]", "b.script_args=[bad]")
    run = launcher.launch(*script, *arguments, "max_restarts=0", expect=1)

    assert "chooses a whole config" in launcher.cli("resume", run, "b=x", expect=2).stderr
    launcher.cli("resume", run, "b.script_args=[mended]")

    assert "got mended" in launcher.cli("logs", run, "b").stdout
    assert [stage["name"] for stage in json.loads((run / "run.json").read_text())["stages"]] == ["a", "b"]
    assert launcher.status(run)["state"] == "succeeded"
