"""Runs that the first release of format 1 wrote still open, resume and launch again."""

import json
import os
import subprocess
import sys
import textwrap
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
        if "-m" in overrides:
            return Path(json.loads(done.stdout.splitlines()[-1])["sweep_dir"])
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


@pytest.mark.campaign
@pytest.mark.parametrize(
    ("family", "method"),
    [("gemma3", "lora"), ("gemma3", "bottleneck"), ("qwen3_5", "lora"), ("qwen3_5", "null")],
)
def test_a_model_that_also_sees_goes_on_with_the_layers_that_it_began_with(launcher, stored, family, method):
    from launcher.workloads import models
    from tests.support.families import RECORDS, publish
    from tests.support.finished_models import write_lines

    given = {
        "hf_model_name_or_path": publish(launcher.folder, family),
        "data.train_dir": write_lines(launcher.folder / "data.jsonl", RECORDS),
        "peft.peft_type": method,
    }
    own = (*(f"recipes.model.{key}={value}" for key, value in given.items()), "recipes.trainer.max_steps=2")
    run = stored("recipes=generic/finetune", *own, "instance_type=cpu", "post_script=false", "max_restarts=0")
    assert models.load(run / "training/output").provenance is None

    launcher.cli("resume", run, "post_script=[]", "recipes.trainer.max_steps=3")
    assert "after step 2" in (run / "training/logs/node-0.log").read_text()
    assert models.load(run / "training/output").provenance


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


def test_a_half_finished_sweep_answers_every_verb(launcher, stored):
    source = """
        import os, pathlib, sys
        pathlib.Path(os.environ["LAUNCHER_OUTPUT_DIR"], "seen").write_text(sys.argv[1])
        sys.exit(sys.argv[1] == "bad")
    """
    stages = ("stages=[data_preparation,custom]", "data_preparation=generic/tiny", "custom.takes=dataset")
    script = (*launcher.script(textwrap.dedent(source), "custom"), "custom.script_args=good,bad")
    folder = stored("-m", *stages, *script, "max_restarts=0")
    good, bad = (point.run.folder for point in api.find_sweep(folder).points)
    assert [run.state for run in api.status(api.find_sweep(folder)).runs] == [
        "succeeded",
        "succeeded",
        "failed",
    ]
    assert bad.name in api.report(api.find_sweep(folder)).read_text()

    again = launcher.launch("rerun", folder)
    assert launcher.status(again)["state"] == "succeeded"
    assert (again / "custom/output/seen").read_text() == "good"
    other = launcher.launch("rerun", bad, "custom.script_args=other")
    assert (other / "custom/output/seen").read_text() == "other"
    launcher.cli("resume", bad, "custom.script_args=mended")
    assert [(run / "custom/output/seen").read_text() for run in (good, bad)] == ["good", "mended"]


def test_a_finished_run_is_run_again_and_serves_another(launcher, stored):
    run = stored("pipeline=tiny", "recipes.trainer.max_steps=2", "recipes.trainer.devices=1")
    loss = json.loads((run / "evaluation/output/results.json").read_text())["metrics"]["loss"]
    assert "evaluation" in api.report(api.find(run)).read_text()
    for new in (launcher.launch("rerun", run), launcher.launch("stages=[evaluation]", f"from_run={run}")):
        scores = json.loads((new / "evaluation/output/results.json").read_text())["metrics"]
        assert scores["loss"] == pytest.approx(loss, abs=1e-4)
