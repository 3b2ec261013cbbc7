"""Runs that the first release of format 1 wrote still open, resume and launch again."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from launcher import api
from launcher.verbs import resuming
from tests.support.driver import ROOT, metrics

pytestmark = pytest.mark.slow

RELEASE = "efb51fa"


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    """Its main.py, from the repository's history."""
    parts = ("main.py", "constraints.txt", "launcher", "recipes_collection", "templates", "validations")
    archive = subprocess.run(
        ["git", "-C", ROOT, "archive", RELEASE, *parts], capture_output=True, check=False
    )
    if archive.returncode:
        pytest.skip(f"this checkout has no commit {RELEASE}")
    folder = tmp_path_factory.mktemp("first_release")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "main.py"


@pytest.fixture
def stored(launcher, first_release):
    def launch(*overrides):
        command = [sys.executable, first_release, *overrides, "json=true"]
        environment = {**os.environ, **launcher.env}
        done = subprocess.run(command, cwd=launcher.folder, env=environment, capture_output=True, check=False)
        assert done.stdout, done.stderr
        return Path(json.loads(done.stdout)["run_dir"])

    return launch


def test_a_failed_run_shows_its_status_and_goes_on_from_its_checkpoint(launcher, stored):
    brief = ("recipes.trainer.log_every_n_steps=1", "recipes.trainer.limit_val_batches=1")
    both = ("recipes.trainer.max_steps=3", "recipes.trainer.max_epochs=2")
    run = stored(*brief, *both, "post_script=false", "max_restarts=0")
    assert launcher.status(run)["state"] == "failed"

    launcher.cli("resume", run, "post_script=[]", "recipes.trainer.max_steps=5")
    assert launcher.status(run)["state"] == "succeeded"
    assert [line["step"] for line in metrics(run / "training") if "loss" in line] == [1, 2, 3, 4, 5]


def test_a_saved_config_keeps_its_model_data_and_limit(launcher, stored):
    given = (
        "recipes.model.data.train_dir=team/data",
        "recipes.trainer.max_epochs=3",
        "recipes.model.revision=v1",
    )
    run = stored("recipes=smollm2/135m_lora", *given, "cluster=slurm", "dry_run=true")
    config = launcher.plan(config_path=run).jobs[0].config
    model = config["model"]
    assert (model["hf_model_name_or_path"], model["revision"]) == ("HuggingFaceTB/SmolLM2-135M", "v1")
    assert (model["data"]["train_dir"], config["trainer"]["max_steps"]) == ("team/data", 30)


def test_an_edited_script_is_known_by_its_time(launcher, stored):
    run = api.find(stored(*launcher.script("raise SystemExit(3)"), "max_restarts=0"))
    script = run.folder / "training/run.sh"
    later = script.stat().st_mtime + 60
    script.write_text(script.read_text() + "echo edited\n")
    os.utime(script, (later, later))
    with pytest.raises(api.UsageError, match="has been edited"):
        resuming.reopen(run, [], [])

    script.unlink()
    assert api.wait(api.resume(run, launcher.script("pass")[0])).state == "succeeded"


def test_a_run_on_a_table_goes_on_with_its_own_tokens_and_without_them_is_refused(launcher, stored):
    import pyarrow as pa

    from tests.support.templates import byte_tokenizer, tiny_model

    model = tiny_model(launcher.folder / "model", byte_tokenizer("phi4"))
    launcher.write("table.csv", "prompt,completion\n" + "".join(f"q{n:02},a{n:02}\n" for n in range(40)))
    given = (f"recipes.model.hf_model_name_or_path={model}", "recipes.model.data.train_dir=table.csv")
    brief = ("recipes.trainer.max_steps=2", "recipes.trainer.log_every_n_steps=1")
    run = stored("stages=[training,evaluation]", *given, *brief, "post_script=false", "max_restarts=0")
    going_on = ("resume", run, "post_script=[]", "recipes.trainer.max_steps=4")

    (tokens := run / "training/tokens").rename(launcher.folder / "tokens")
    refusal = " ".join(launcher.cli(*going_on, expect=2).stderr.split())
    assert f"hf_model_name_or_path={run}/training/checkpoints/checkpoint-2" in refusal

    (launcher.folder / "tokens").rename(tokens)
    launcher.cli(*going_on)
    (file,) = tokens.glob("*/validation.arrow")
    held_out = pa.ipc.open_file(file).read_all().num_rows
    scores = json.loads((run / "evaluation/output/results.json").read_text())["metrics"]
    assert scores["tokens"] == held_out * len(["a", "0", "0", "<EOS>"])
    assert scores["loss"] == pytest.approx(metrics(run / "training")[-1]["eval_loss"], abs=1e-5)
    assert json.loads((run / "training/output/tokenizer_config.json").read_text())["prompt_format"] == "plain"
