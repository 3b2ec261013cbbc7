"""The keys that keep the best checkpoint and stop early take effect, or are refused at launch."""

import pytest

from launcher.settings.experiment import ExperimentSettings
from tests.support.rlhf_runs import tiny_stage

CHECKPOINTS = "exp_manager.checkpoint_callback_params"
STOPPING = "exp_manager.early_stopping_callback_params"
SWITCH = "exp_manager.create_early_stopping_callback"
WAYS = [f"{CHECKPOINTS}.monitor=val_loss", f"{STOPPING}.patience=2", f"{SWITCH}=true"]


@pytest.mark.parametrize(
    ("typed", "keeps_best", "patience"),
    [
        ([], False, None),
        ([f"{CHECKPOINTS}.monitor=step", f"{CHECKPOINTS}.mode=max"], False, None),
        ([f"{CHECKPOINTS}.monitor=eval_loss", f"{CHECKPOINTS}.mode=min"], True, None),
        ([f"{STOPPING}.patience=5"], True, 5),
        ([f"{STOPPING}.min_delta=0"], True, 3),
        ([f"{SWITCH}=true", f"{CHECKPOINTS}.monitor=step"], False, 3),
    ],
)
def test_what_is_typed_reaches_the_job(launcher, typed, keeps_best, patience):
    (job,) = launcher.plan(*(f"recipes.{each}" for each in typed)).jobs
    settings = ExperimentSettings.model_validate(job.config["exp_manager"])
    assert (settings.keeps_best, settings.patience) == (keeps_best, patience)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("typed", "message"),
    [
        (["trainer.limit_val_batches=0"], "limit_val_batches=0 turns off"),
        ([f"{CHECKPOINTS}.save_top_k=0"], "Set save_top_k=1"),
        (["model.data.val_share=0"], "needs validation data"),
        (["model.data.val_share=0", "model.data.train_dir=lines.txt"], "needs validation data"),
        (["trainer.args.eval_steps=5"], "Use trainer.val_check_interval"),
        ([f"{CHECKPOINTS}.mode=max"], "does not suit monitor=val_loss"),
    ],
)
def test_settings_that_leave_no_loss_to_follow_are_refused(launcher, way, typed, message):
    launcher.write("lines.txt", "one line\nand another\n")
    assert message in launcher.refused(*(f"recipes.{each}" for each in (way, *typed)))


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ([f"{CHECKPOINTS}.monitor=accuracy"], "val_loss"),
        ([f"{STOPPING}.patience=0"], f"recipes.{STOPPING}.patience"),
        ([f"{STOPPING}.patience=2", f"{SWITCH}=false"], "early stopping is off"),
        (["trainer.args.load_best_model_at_end=true"], "monitor=val_loss"),
    ],
)
def test_a_wrong_value_is_refused_with_its_cure(launcher, typed, message):
    assert message in launcher.refused(*(f"recipes.{each}" for each in typed))


def test_prepared_data_may_bring_its_own_validation(launcher):
    plan = launcher.plan("pipeline=tiny", "recipes.model.data.val_share=0", f"recipes.{WAYS[0]}")
    assert ExperimentSettings.model_validate(plan.jobs[1].config["exp_manager"]).keeps_best


@pytest.mark.parametrize("stage", ["grpo", "rlhf_ppo"])
def test_reinforcement_learning_refuses_them(launcher, stage):
    reward = {"ppo.reward_model.hf_model_name_or_path": "some/rm"} if stage == "rlhf_ppo" else {}
    message = launcher.refused(*tiny_stage(stage, "some/model", reward), f"{stage}.{WAYS[0]}")
    assert f"{stage}.{CHECKPOINTS}.monitor" in message
    assert "no validation loss" in message


def test_trainium_refuses_them(launcher):
    overrides = "recipes=llama3/8b_lora_trn1", "cluster=slurm", "instance_type=trn1.32xlarge"
    assert "no validation on Trainium" in launcher.refused(*overrides, f"recipes.{WAYS[1]}")
