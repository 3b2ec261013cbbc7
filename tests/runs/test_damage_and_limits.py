"""Damaged records, full disks, odd locales and huge inputs get a message or a bound, and never a guess."""

import json
import shutil
import subprocess
import sys

import pytest

from launcher import api
from launcher.agent import checkpoints
from launcher.bootstrap.sagemaker.s3 import files_under
from launcher.clusters.registry import cluster_of
from launcher.settings.data_source import Reading
from launcher.settings.files import formats
from tests.support.driver import ROOT
from tests.support.local_verbs import verb
from tests.support.sweeps import written_sweep
from tests.support.testbeds import unavailable

WRITES_NAN = "import os; open(os.environ['LAUNCHER_METRICS_FILE'], 'w').write('{\"step\": 1, \"loss\": NaN}')"


@pytest.fixture(scope="module")
def finished(shared_launcher):
    return shared_launcher.launch(*shared_launcher.script(WRITES_NAN))


def test_a_figure_that_is_not_finite_is_null(finished):
    printed = json.loads(verb(finished, "status", finished, "--json"), parse_constant=pytest.fail)
    assert printed["stages"][0]["metrics"] == {"step": 1, "loss": None}


@pytest.mark.parametrize(
    ("name", "text", "action"),
    [
        ("training/status.json", "null", "resume"),
        ("training/job.json", "", "rerun"),
        ("run.json", '{"form', "status"),
    ],
)
def test_a_damaged_record_is_named_and_other_runs_are_still_listed(launcher, finished, name, text, action):
    broken, _ = (shutil.copytree(finished, launcher.results / folder) for folder in ("broken", "whole"))
    (broken / name).write_text(text)
    assert str(broken / name) in verb(launcher.folder, action, broken, expect=2)
    listed = launcher.cli("runs")
    assert "whole" in listed.stdout and "broken" in listed.stdout + listed.stderr


@pytest.mark.parametrize("ending", ["raise", "raise SystemExit(1)"])
def test_a_disk_that_stays_full_is_the_cause_at_once(launcher, ending):
    fills = f"""
import os
try:
    with open(os.environ["LAUNCHER_OUTPUT_DIR"] + "/big", "wb", 0) as file:
        while True: file.write(bytes(4096))
except OSError:
    {ending}
"""
    launcher.results.mkdir()
    on_a_small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    mounts = "mount -t tmpfs -o size=8m small results"
    if subprocess.run([*on_a_small_disk, mounts], cwd=launcher.folder, capture_output=True).returncode:
        unavailable("this machine cannot mount a small disk")
    shell = f'{mounts}; "$@" >&2 || true; "$1" "$2" status results/* --json'
    command = [*on_a_small_disk, shell, "sh", sys.executable, ROOT / "main.py", *launcher.script(fills)]
    (stage,) = json.loads(
        subprocess.run(command, cwd=launcher.folder, capture_output=True, check=True).stdout
    )["stages"]
    assert (stage["state"], stage["cause"]) == ("failed", "disk_full")
    assert stage["attempts"] <= 2


def test_a_name_that_the_locale_cannot_hold_gets_a_message(launcher):
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = launcher.cli("training_cfg.run.name=Zoë", "dry_run=true", env=locale, expect=2)
    assert "PYTHONUTF8=1" in done.stderr and not list(launcher.results.glob("*"))


def test_a_log_of_carriage_returns_is_read_in_bounded_pieces(launcher):
    run, text = api.find(launcher.dry_run(*launcher.script(""))), "étape 1\r" * 700_000
    launcher.write(run.folder / "training/logs/node-0.log", text)
    pieces, cursor = [], None
    while (chunk := cluster_of(run).logs(run, "training", 0, cursor)).text:
        pieces, cursor = [*pieces, chunk.text], chunk.cursor
    assert "".join(pieces) == text and max(map(len, pieces)) <= 2**21


def test_interpolations_that_multiply_are_refused(launcher):
    keys = [f"env_vars.A{n}=" + f"${{env_vars.A{n - 1}}}" * 9 for n in range(1, 12)]
    assert "expands to over" in launcher.refused("env_vars.A0=x", *reversed(keys))


def test_commas_separate_values_that_hold_an_equals_sign(launcher):
    values = ["/a/epoch=1.ckpt", "/a/epoch=2.ckpt"]
    sweep = written_sweep(launcher, *launcher.script(""), f"env_vars.CK={','.join(values)}")
    assert [point.overrides["env_vars.CK"] for point in sweep.points] == values


def test_sagemakers_upload_markers_are_no_part_of_a_checkpoint(launcher):
    folder = launcher.write("checkpoint-1/weights", "1").parent
    marker = launcher.write("checkpoint-1/weights.sagemaker-uploading", "")
    assert list(files_under(folder)) == [folder / "weights"]
    for entries in (None, checkpoints.settle(folder, folder.iterdir())):
        marker.touch()
        checkpoints.seal(folder, 1, entries)
        marker.unlink()
        assert checkpoints.damage(folder) is None


@pytest.mark.parametrize(
    ("kind", "text"),
    [("txt", "a " * 50_000), ("json", json.dumps({"data": [{"text": "a"}] * 20_000}))],
    ids=["txt", "json"],
)
def test_a_line_past_the_limit_is_refused(launcher, monkeypatch, kind, text):
    monkeypatch.setattr(formats, "_LONGEST_RECORD", 70_000)
    with (
        launcher.write("data", text).open("rb") as file,
        pytest.raises(formats.UnreadableError, match="a line has over"),
    ):
        list(formats.parse(file, kind, Reading()))
