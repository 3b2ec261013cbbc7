import json
import re
import shlex
import subprocess
from contextlib import chdir

import pytest

from launcher.config.compose import Collection
from launcher.runs.names import dns_label
from launcher.verbs import launching

NAMES = ["My_Run.v1", "x" * 200, "7b", "実験", "語" * 200, "a/b c", "../up", "-"]


def test_a_dry_run_writes_the_documented_files_and_prints_its_record(launcher):
    arguments = ["pipeline=tiny", "cluster=slurm", "--dry-run", "json=true"]
    (line,) = launcher.cli(*arguments).stdout.splitlines()
    printed = json.loads(line)
    (run,) = launcher.results.iterdir()
    assert printed == json.loads((run / "run.json").read_text()) | {"run_dir": str(run)}
    assert (printed["format"], printed["name"], printed["cluster"]) == (1, "tiny", "slurm")
    assert re.fullmatch(r"tiny-[a-z0-9]{5}", run.name)
    wanted = {"name": "training", "device": "cpu", "nodes": 1, "processes_per_node": 2, "job_id": None}
    assert wanted.items() < printed["stages"][1].items()
    assert printed["stages"][2]["depends_on"] == ["data_preparation", "training"]
    assert shlex.split((run / "launcher_cmd.log").read_text())[-4:] == arguments
    for name in (
        "config.yaml",
        "submit.sh",
        "training/run.sh",
        "training/config.yaml",
        "training/job.sbatch",
    ):
        assert (run / name).is_file()


@pytest.mark.parametrize("name", NAMES, ids=lambda name: name[:10])
def test_any_name_is_kept_for_display_and_gives_valid_ones(launcher, name):
    run = launcher.dry_run(f"recipes.run.name={name}", "cluster=slurm")
    assert json.loads((run / "run.json").read_text())["name"] == name
    assert run.parent == launcher.results
    assert re.fullmatch(rf"[a-z][a-z0-9-]{{0,23}}(?<!-)-{run.name[-5:]}", dns_label(run.name, 30))


def test_a_taken_folder_is_never_overwritten(launcher):
    suffixes = iter(["aaaaa", "aaaaa", "bbbbb"])
    with chdir(launcher.folder):
        runs = [
            launching.write(launching.draft([], Collection()), [str(n)], suffixes.__next__).target
            for n in (1, 2)
        ]
    assert [(run.folder.name, (run.folder / "launcher_cmd.log").read_text()) for run in runs] == [
        ("tiny-aaaaa", "1\n"),
        ("tiny-bbbbb", "2\n"),
    ]


def test_a_record_from_a_newer_release_is_refused_plainly(launcher):
    run = launcher.dry_run()
    (run / "run.json").write_text('{"format": 99}')
    assert "newer release" in launcher.cli("status", run, expect=2).stderr


@pytest.mark.parametrize("in_git", [False, True])
def test_the_snapshot_holds_the_code_but_no_credentials_environments_or_runs(launcher, in_git):
    for name in ("train.py", "lib/model.py", ".env", "venv/pyvenv.cfg", "venv/big.py"):
        launcher.write(name, "")
    launcher.write("weights.bin", b"\0" * (11 * 2**20))
    if in_git:
        subprocess.run(["git", "init", "-q", launcher.folder], check=True)
    launcher.dry_run()
    done = launcher.cli("training_cfg.entry_script=train.py", "dry_run=true")
    (code,) = launcher.results.glob("train-*/training/code")
    assert {str(path.relative_to(code)) for path in code.rglob("*") if path.is_file()} == {
        "train.py",
        "lib/model.py",
    }
    assert "weights.bin" in done.stderr
