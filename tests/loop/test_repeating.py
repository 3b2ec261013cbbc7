"""Which code a rerun, a repeat and a resume get, and when a script's result is reused."""

import json
import shutil
import zipfile
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from launcher import api
from launcher.agent import adoption, records
from launcher.planning.continuing import has_grown, schedule_note
from launcher.planning.hub_changes import what_may_have_changed
from tests.support.driver import Driver

WRITES = "import os; open(os.environ['LAUNCHER_OUTPUT_DIR'] + '/said', 'w').write({!r})"


def said(run, stage="training"):
    return (run / stage / "output/said").read_text()


@pytest.mark.slow
def test_rerun_takes_todays_script_and_a_repeat_takes_the_runs_own(launcher, tmp_path_factory):
    launcher.write("code/train.py", WRITES.format("then"))
    run = launcher.launch("training_cfg.entry_script=code/train.py", "training_cfg.launcher=python")
    launcher.write("code/train.py", WRITES.format("today"))
    with Driver(tmp_path_factory.mktemp("colleague")) as colleague:
        copy = shutil.copytree(run, tmp_path_factory.mktemp("theirs") / run.name)
        repeated = colleague.launch("--config-path", copy)
        assert (said(repeated), repeated.parent) == ("then", colleague.results)
        assert said(colleague.launch("rerun", run)) == "today"

    shutil.rmtree(launcher.folder / "code")
    done = launcher.cli("rerun", run, "--json")
    assert "is gone, so training runs the copy" in done.stderr


@pytest.mark.slow
def test_a_script_is_reused_only_if_it_says_so_and_until_it_is_edited(launcher):
    script = launcher.script(WRITES.format("one"))
    run = launcher.launch(*script, "training_cfg.run.reusable=true")
    assert launcher.stages(launcher.launch("rerun", run))["training"]["reused_from"] == str(run)

    for change in ("env_vars.MODE=2", "training_cfg.run.reusable=null"):
        assert "Reused" not in launcher.cli("rerun", run, change, "--dry-run").stdout
    launcher.script(WRITES.format("two"))
    assert said(launcher.launch("rerun", run)) == "two"


@pytest.mark.slow
def test_from_run_waits_for_a_run_that_is_still_going(launcher):
    gate = launcher.folder / "gate"
    waits = (
        f"import os, time\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.05)\n{WRITES.format('made')}"
    )
    first = launcher.dry_run("stages=[custom]", *launcher.script(waits, "custom"), "custom.makes=[corpus]")
    api.submit(api.find(first))
    reads = "from os import environ as e; import shutil\n"
    reads += "shutil.copy(e['LAUNCHER_INPUT_CORPUS'] + '/said', e['LAUNCHER_OUTPUT_DIR'])"
    second = launcher.dry_run(
        "stages=[custom]", *launcher.script(reads, "custom"), "custom.takes=[corpus]", f"from_run={first}"
    )
    submitting = launcher.start("submit", second)
    gate.touch()
    assert submitting.wait() == 0
    assert said(second, "custom") == "made"


@pytest.mark.slow
def test_a_dry_resume_changes_nothing_and_says_that_the_runs_code_is_older(launcher):
    run = launcher.launch(*launcher.script("raise SystemExit(3)"), "max_restarts=0", expect=1)
    assert "older" not in launcher.cli("resume", run, "--dry-run").stderr
    with zipfile.ZipFile(run / "runtime.zip", "a") as archive:
        archive.writestr("launcher/agent/gone.py", "")
    before = {path: path.stat().st_mtime_ns for path in (run, *run.rglob("*"))}

    done = launcher.cli("resume", run, "max_restarts=2", "--dry-run")
    assert "Would resume training" in done.stdout and "is older than this launcher's" in done.stderr
    assert {path: path.stat().st_mtime_ns for path in (run, *run.rglob("*"))} == before


def test_a_repeat_keeps_the_bases_commit_and_names_the_data_that_has_changed(launcher):
    data = launcher.write("data.jsonl", '{"text": "one"}\n')
    run = launcher.dry_run("recipes=smollm2/135m_lora", f"recipes.model.data.train_dir={data}")
    (run / "hub_commits").mkdir()
    (run / "hub_commits/HuggingFaceTB%2FSmolLM2-135M@main").write_text("c0ffee" * 6 + "c0ff\n")
    data.write_text('{"text": "other"}\n')

    repeated = launcher.dry_run(config_path=run)
    (stage,) = json.loads((repeated / "run.json").read_text())["stages"]
    assert f"revision: {'c0ffee' * 6}c0ff" in (repeated / "training/config.yaml").read_text()
    assert f"{data} has another size or time" in " ".join(stage["warnings"])


def test_large_files_are_linked_and_those_that_grow_are_copied(tmp_path):
    old, new = tmp_path / "old/training", tmp_path / "new"
    (old / "output").mkdir(parents=True)
    new.mkdir()
    for name in ("output/model.safetensors", "metrics.jsonl"):
        (old / name).write_bytes(bytes(2 << 20))
    records.write_record(old, {"state": "succeeded"})
    place = {
        "run": "old",
        "folder": "/on/the/launching/machine",
        "stage": "training",
        "part": adoption.RESULT,
    }

    adoption.take_all(new, {"tuned": place}, print)
    assert [
        (new / "tuned" / name).stat().st_nlink for name in ("output/model.safetensors", "metrics.jsonl")
    ] == [2, 1]
    assert records.read_record(new / "tuned")["state"] == "succeeded"


def trains(schedule="cosine", **length):
    return {
        "trainer": {"max_epochs": 1, **length},
        "model": {"optim": {"lr": 0.1, "sched": {"name": schedule, "warmup_steps": 0}}},
    }


def test_only_a_longer_run_goes_on_and_the_note_gives_the_jump_of_the_rate():
    assert has_grown(trains(), trains(max_epochs=2), 50) and has_grown(trains(), trains(max_steps=60), 50)
    assert not has_grown(trains(), trains(max_steps=40), 50)
    assert not has_grown(trains(max_steps=50), trains(max_epochs=9), 50)

    note, is_exact = schedule_note(trains(max_steps=20), trains(max_steps=40), 20)
    assert "jumps from 0 to 0.05" in note and not is_exact
    assert schedule_note(trains("constant", max_steps=20), trains("constant", max_steps=40), 20)[1]


@pytest.mark.parametrize(("days", "doubt"), [(-1, None), (1, "has changed on the hub")])
def test_a_model_that_has_changed_on_the_hub_is_not_reused(launcher, monkeypatch, days, doubt):
    now, asked = datetime.now(UTC), []

    def repo_info(self, name, **options):
        asked.append((name, options["repo_type"]))
        return SimpleNamespace(last_modified=now + timedelta(days))

    monkeypatch.setattr("huggingface_hub.HfApi.repo_info", repo_info)
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    (job,) = launcher.plan("recipes=smollm2/135m_lora").jobs
    found = what_may_have_changed(job, now)
    assert asked == [("HuggingFaceTB/SmolLM2-135M", "model")]
    assert found is None if doubt is None else doubt in found
