"""The verb `resume`, on this machine. tests/faults/ has it on the other back ends."""

import json
import shutil

import pytest
import yaml

from launcher import api
from launcher.agent import records
from launcher.verbs import resuming
from tests.support.faults import STEPPER, submitted

NEEDS_A_VARIABLE = "import os; print('version 1 sees', os.environ['WANTED'])"
CHAIN = ("stages=[training,custom]", "custom.launcher=python")


def ended_after_training(launcher, state, *overrides):
    """A run whose training has ended so, with a checkpoint, and whose script has not run."""
    folder = launcher.dry_run(*CHAIN, launcher.script(NEEDS_A_VARIABLE, "custom")[0], *overrides)
    attempt = {"number": 1, "outcome": state, "reason": "", "step": 9, "checkpoint": 8}
    records.write_record(folder / "training", {"state": state, "reason": "", "attempts": [attempt]})
    return api.find(folder)


def contents(run):
    return {
        path: path.read_bytes() for path in run.folder.rglob("*") if path.is_file() and path.suffix != ".lock"
    }


def test_resume_keeps_what_succeeded_and_the_snapshot(launcher):
    run = ended_after_training(
        launcher, "succeeded", "max_restarts=0", "custom.entry_script=custom/script.py"
    )
    before = (run.folder / "training/status.json").read_text()
    shutil.rmtree(launcher.folder / "custom")
    assert api.wait(api.resume(run)).stages[1].reason == "KeyError: 'WANTED'"

    done = launcher.cli("resume", run.folder, "env_vars.WANTED=1.10", cwd="/")
    assert "Resuming custom; keeping training." in done.stdout
    assert "version 1 sees 1.10" in done.stdout
    assert (run.folder / "training/status.json").read_text() == before
    assert [attempt["outcome"] for attempt in api.status(run).stages[1].history] == ["failed", "succeeded"]
    assert yaml.safe_load((run.folder / "config.yaml").read_text())["env_vars"] == {"WANTED": "1.10"}
    assert resuming.reopen(run, [], []) is None


def test_naming_the_script_again_takes_a_new_snapshot(launcher):
    with submitted(launcher, *launcher.script("syntax error")) as (run, victim):
        api.wait(run)
        api.wait(api.resume(run))
        mended = launcher.script("print('mended')")[0]
        assert api.wait(api.resume(run, mended)).state == "succeeded"
    assert victim.outcomes == ["failed", "failed", "succeeded"]


def test_a_run_that_is_going_is_refused_and_a_cancelled_one_goes_on_with_more_nodes(launcher):
    with submitted(launcher, *launcher.script(STEPPER)) as (run, victim):
        victim.at_work(1)
        with pytest.raises(api.UsageError, match="still going"):
            api.resume(run)
        assert api.cancel(run).state == "cancelled"
        run = api.resume(run, "training_cfg.run.nodes=2")
        victim.at_work(2)
        victim.finish()
        assert api.wait(run).state == "succeeded"
    assert victim.steps(2)[0]["step"] > 4
    assert "attempt 2" in victim.log(node=1)


@pytest.mark.parametrize(
    ("state", "override", "words"),
    [
        ("succeeded", "recipes.trainer.max_steps=500", "was 120, and training has finished with that"),
        (
            "failed",
            "recipes.model.architecture.hidden_size=128",
            "the checkpoints of training were made with that",
        ),
        ("failed", "recipes.model.seed=1", "the checkpoints of training were made with that"),
        ("failed", "recipes.exp_manager.exp_dir=/elsewhere", "has its folders already"),
        ("failed", "stages=[training]", "cannot change within a run"),
        ("failed", "cluster=slurm", "chooses a whole config"),
        ("failed", "recipes.trainer.num_nodez=2", "num_nodes"),
    ],
)
def test_a_change_that_would_spoil_work_is_refused_and_changes_nothing(launcher, state, override, words):
    run = ended_after_training(launcher, state)
    before = contents(run)
    with pytest.raises(api.UsageError, match=words):
        api.resume(run, override)
    assert contents(run) == before


def test_status_says_what_a_cancelled_stage_had_not_saved(launcher):
    run = ended_after_training(launcher, "cancelled")
    run.mark_cancelled()
    assert (
        "got to step 9, but its newest checkpoint is of step 8" in launcher.cli("status", run.folder).stdout
    )


def test_a_new_shape_limit_and_partition_are_rendered_and_a_secret_stays_out(launcher, monkeypatch):
    run = ended_after_training(launcher, "failed", "cluster=slurm", "env_vars.A_TOKEN=hunter2hunter2")
    changes = ["recipes.trainer.num_nodes=2", "recipes.run.time_limit=4:00:00", "cluster.partition=big"]
    with pytest.raises(api.UsageError, match="A_TOKEN"):
        resuming.reopen(run, changes, [])
    monkeypatch.setenv("A_TOKEN", "hunter2hunter2")
    written = resuming.reopen(run, changes, [])
    script = (run.folder / "training/job.sbatch").read_text()
    assert all(f"#SBATCH --{line}\n" in script for line in ("nodes=2", "time=04:00:00", "partition=big"))
    model = written.plans[0].jobs[0].config["model"]
    assert (model["global_batch_size"], model["train_batch_size"], written.warnings) == (8, 4, [])
    assert json.loads((run.folder / "run.json").read_text())["stages"][0]["nodes"] == 2
    assert not any(b"hunter2" in data for data in contents(run).values())
    assert api.status(written.target).state == "pending"


def test_a_recipes_tokens_that_grew_with_the_ranks_stay_on_fewer(launcher):
    own = ("recipes.model.tokens_per_step=64", "recipes.model.fit_tokens_per_step=true")
    run = ended_after_training(launcher, "failed", "cluster=slurm", "recipes.trainer.num_nodes=2", *own)
    written = resuming.reopen(run, ["recipes.trainer.num_nodes=1"], [])
    assert (written.plans[0].jobs[0].config["model"]["tokens_per_step"], written.warnings) == (128, [])


def test_a_batch_that_the_new_ranks_do_not_divide_changes_with_a_warning(launcher):
    run = ended_after_training(launcher, "failed", "cluster=slurm")
    (warning,) = resuming.reopen(run, ["recipes.trainer.num_nodes=3"], []).warnings
    assert "global batch of training goes from 8 to 24" in warning
    assert warning in api.status(api.find(run.folder)).stages[0].warnings


def test_an_edit_of_run_sh_is_used_or_the_resume_is_refused(launcher):
    with submitted(launcher, *launcher.script(NEEDS_A_VARIABLE), "max_restarts=0") as (run, victim):
        api.wait(run)
        script = run.folder / "training/run.sh"
        script.write_text(
            script.read_text().replace("set -eo pipefail", "set -eo pipefail; export WANTED=edit")
        )
        before = contents(run)
        with pytest.raises(api.UsageError, match=r"training/run.sh: has been edited"):
            api.resume(run, "env_vars.OTHER=1")
        assert contents(run) == before
        assert api.wait(api.resume(run)).state == "succeeded"
    assert "version 1 sees edit" in victim.log()


def test_a_resume_says_that_a_mended_original_is_not_what_runs(launcher):
    run = ended_after_training(launcher, "succeeded")
    mended = launcher.script("print('mended')", "custom")[0]
    (warning,) = resuming.reopen(run, [], []).warnings
    assert f"resume with {mended}" in warning


def test_a_resume_takes_epochs_over_saved_steps_and_no_key_of_another_stage(launcher):
    run = ended_after_training(launcher, "failed")
    with pytest.raises(api.UsageError, match="dpo: is configured, but no stage"):
        resuming.reopen(run, ["dpo.trainer.max_steps=3"], [])
    trainer = resuming.reopen(run, ["recipes.trainer.max_epochs=2"], []).plans[0].jobs[0].config["trainer"]
    assert (trainer["max_steps"], trainer["max_epochs"]) == (None, 2)
