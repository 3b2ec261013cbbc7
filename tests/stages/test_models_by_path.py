"""An adapter or a checkpoint serves wherever a model does, and a recipe of ours follows the model that it is given."""

import runpy
import sys
from contextlib import chdir

import pytest

from launcher.agent import contract
from launcher.agent.causes import cause_of
from launcher.agent.failure import explain
from launcher.config.compose import Collection
from launcher.verbs import launching
from validations.errors import ConfigError, Fault

MODEL = "model.hf_model_name_or_path"
GRPO = "recipes=smollm2/135m_grpo"
TUNING = ("fine_tuning", "peft", "prompt_learning", "dpo", "rlhf_rm", "grpo", "rlhf_ppo")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    from tests.support.finished_models import write_model
    from tests.support.trained_here import tune

    folder = tmp_path_factory.mktemp("trained")
    base = write_model(folder / "base")
    return tune(folder / "lora", base, "lora"), tune(folder / "reward", base, "lora", reward=True)


@pytest.fixture
def run_here(launcher, monkeypatch):
    """Makes every check of a launch, and then runs the one stage's workload in this process."""

    def run(*overrides):
        with chdir(launcher.folder):
            written = launching.write(launching.draft(overrides, Collection()), ["main.py"])
        [job] = written.plans[0].jobs
        start = max(n for n, word in enumerate(job.command) if str(word).startswith("launcher.workloads"))
        monkeypatch.setenv(contract.STAGE_DIR, str(folder := written.target.folder / job.name))
        monkeypatch.setattr(sys, "argv", list(job.command[start:]))
        for name in ("show_stacks_when_hung", "defer_sigterm", "hide_unused_deepspeed"):
            monkeypatch.setattr(f"launcher.workloads.stage_run.{name}", lambda *_: None)
        runpy.run_module(sys.argv[0], run_name="__main__")
        return job, folder

    return run


@pytest.mark.slow
@pytest.mark.parametrize("form", ["output", "checkpoint", "checkpoints"])
@pytest.mark.parametrize(
    "stage",
    [
        TUNING[0],
        "export",
        *(pytest.param(s, marks=pytest.mark.campaign) for s in (*TUNING[1:], "conversion")),
    ],
)
def test_a_stage_starts_from_an_adapter_in_any_form(run_here, trained, stage, form):
    from launcher.workloads import models

    lora, reward = trained
    source = lora.checkpoint if form == "checkpoint" else lora.folder / form
    keys = [f"{MODEL}={source}"]
    if stage in TUNING:
        keys += ["model.max_context_width=60", "model.data.max_lost_share=1", "model.optim.lr=1e-7"]
        keys += ["trainer.max_steps=1", "trainer.limit_val_batches=0"]
    if method := {"grpo": "grpo", "rlhf_ppo": "ppo"}.get(stage):
        keys += [f"{method}.reward_model.hf_model_name_or_path={reward.checkpoint}"]
        keys += ["grpo.rewards=[model]"] if stage == "grpo" else []
    choice = [f"{stage}=tiny/default"] if stage in TUNING else []
    job, folder = run_here(f"stages=[{stage}]", *choice, *(f"{stage}.{key}" for key in keys))

    assert "peft" in job.packages
    # A learned prompt changes the outputs, so its merged base is judged. A reward model gets a language head back.
    model = models.load(
        folder / ("output/base" if stage == "prompt_learning" else "output"), dtype="float32"
    ).model
    if stage == "rlhf_rm":
        body, model = model.model, models.load(lora.folder.parent / "base").model
        model.model = body
    assert lora.lost_share(model) < 0.05


@pytest.mark.slow
def test_preview_reads_a_folder_of_checkpoints(launcher, trained):
    from tests.support.local_verbs import verb

    data = (
        "recipes.model.data.train_dir=builtin:python_reference_completions",
        "recipes.model.data.max_lost_share=1",
    )
    lora = trained[0]
    shown = {
        verb(launcher.folder, "preview", "recipes=generic/lora", f"recipes.{MODEL}={source}", *data, "--json")
        for source in (lora.output, lora.folder / "checkpoints")
    }
    assert len(shown) == 1


@pytest.mark.slow
def test_the_width_of_our_recipe_follows_the_model(launcher, run_here):
    from tests.support.driver import metrics
    from tests.support.finished_models import write_lines, write_model

    model = write_model(launcher.folder / "gpt2", "gpt2")
    data = write_lines(launcher.folder / "texts.jsonl", [{"text": f"a list of {n}"} for n in range(40)])
    common = ("recipes=generic/finetune", f"recipes.{MODEL}={model}", f"recipes.model.data.train_dir={data}")

    _, folder = run_here(*common, "recipes.trainer.max_steps=2")
    assert metrics(folder)[-1]["step"] == 2
    with pytest.raises((SystemExit, ConfigError), match="max_position_embeddings is 64"):
        run_here(*common, "recipes.model.max_context_width=128")


def test_only_a_width_that_nobody_asked_for_gives_way(launcher):
    def gives_way(*overrides, **collection):
        return launcher.plan(*overrides, **collection).jobs[0].config["model"]["fit_context_width"]

    other = ("recipes=llama/7b_lora", f"recipes.{MODEL}=distilbert/distilgpt2", "cluster=slurm")
    assert gives_way(*other)
    assert not gives_way(*other, "recipes.model.max_context_width=512")
    assert not gives_way("recipes=llama/7b_lora", "cluster=slurm")
    assert not gives_way("recipes.model.max_context_width=512", config_path=launcher.dry_run(*other))


@pytest.mark.parametrize("rank", ["", "[rank1]: "])
def test_a_fault_that_only_the_job_finds_is_told_whole_and_not_retried(rank):
    error = ConfigError([Fault("model.a", "is too wide", "Lower it"), Fault("model.b", "is odd")])
    reason = explain([rank + line for line in f"error: {error}".splitlines()], 1).reason

    assert reason.endswith("the config has 2 faults: model.a: is too wide. Lower it. model.b: is odd.")
    assert cause_of(reason).tries == 1


def test_a_typed_batch_wins_over_the_recipes_accumulation(launcher):
    [job] = launcher.plan(GRPO, "recipes.model.global_batch_size=4", "recipes.grpo.num_generations=4").jobs

    assert (job.config["model"]["global_batch_size"], job.config["trainer"]["accumulate_grad_batches"]) == (
        4,
        2,
    )


@pytest.mark.parametrize(
    "text",
    [
        "def score(): ...",
        "if True:\n    from os import getcwd as score",
        "score = print",
        "def define():\n    global score\n    score = print\ndefine()",
        "from elsewhere import *",
        "globals()['score'] = print",
    ],
)
def test_a_reward_is_looked_up_without_running_its_file(launcher, text):
    launcher.write("rewards/mine.py", f"raise SystemExit('was run')\n{text}")
    common = (GRPO, "recipes.grpo.rewards=[function]")

    assert launcher.plan(*common, "recipes.grpo.function=rewards/mine.py:score").jobs
    if "*" not in text and "globals" not in text:
        message = launcher.refused(*common, "recipes.grpo.function=rewards/mine.py:scroe")
        assert "defines no scroe. Did you mean score?" in message
