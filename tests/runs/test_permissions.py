"""A run is no more open than the code and data that it is made from."""

import json
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from launcher.agent.records import State
from launcher.cli.main import main
from launcher.clusters.ray.cluster import RayCluster
from launcher.runs.status import Observation
from tests.support.sweeps import written_sweep

DATA = "recipes.model.data.train_dir"
TEXT = "".join(f'{{"text": "The secret number {n} is {n * n}."}}\n' for n in range(60))
WRITES = "import os\nopen(os.environ['LAUNCHER_OUTPUT_DIR'] + '/result', 'w')\n"


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode) & 0o777


def open_to_others(run):
    return [path for path in (run, *run.rglob("*")) if mode(path) & 0o077 and path.name != "runtime.zip"]


def data_file(launcher, name="data/a.jsonl", file_mode=0o644):
    path = launcher.write(name, TEXT)
    path.chmod(file_mode)
    return path


def test_open_sources_give_a_run_that_colleagues_can_read(launcher):
    script = launcher.script(WRITES)
    run = launcher.launch(*script, f"training_cfg.script_args={data_file(launcher)}")
    assert (mode(run), mode(run / "training/output/result")) == (0o755, 0o644)
    assert mode(launcher.dry_run(f"{DATA}={launcher.folder}/data")) == 0o755


def test_a_script_in_a_private_folder_gives_a_private_run(launcher):
    script = launcher.script(WRITES)
    (launcher.folder / "training_cfg").chmod(0o700)
    done = launcher.cli(*script)
    (run,) = launcher.results.iterdir()
    assert (run / "training/output/result").exists() and open_to_others(run) == []
    assert f"since {launcher.folder}/training_cfg is private" in " ".join(done.stdout.split())
    assert mode(launcher.dry_run(*script, "permissions=umask")) == 0o755


@pytest.mark.parametrize("private", ["top", "top/data", "top/data/deep/b.jsonl"])
@pytest.mark.parametrize("given", ["top/data", "top/data/**/*.jsonl", "link"])
def test_every_file_of_a_source_counts_and_every_folder_above_it(launcher, private, given):
    data_file(launcher, "top/data/a.jsonl")
    data_file(launcher, "top/data/deep/b.jsonl")
    (launcher.folder / "link").symlink_to("top/data")
    (launcher.folder / private).chmod(0o700)
    assert open_to_others(launcher.dry_run(f"{DATA}={launcher.folder}/{given}")) == []


def test_data_of_a_group_gives_a_run_of_that_group(launcher):
    others = [4242, 4243] if os.geteuid() == 0 else [gid for gid in os.getgroups() if gid != os.getegid()]
    if not others:
        pytest.skip("needs a second group")
    train, val = (data_file(launcher, name, 0o640) for name in ("a.jsonl", "b.jsonl"))
    os.chown(train, -1, others[0])
    run = launcher.dry_run(f"{DATA}={train}")
    assert [(mode(p), p.stat().st_gid) for p in (run, run / "config.yaml")] == [
        (0o750, others[0]),
        (0o640, others[0]),
    ]
    assert mode(launcher.dry_run(f"{DATA}={train}", f"recipes.model.data.val_dir={val}")) == 0o700


@pytest.mark.slow
def test_a_sweep_is_as_private_as_its_most_private_point(launcher):
    files = f"{data_file(launcher, 'open.jsonl')},{data_file(launcher, 'private.jsonl', 0o600)}"
    printed = launcher.cli("-m", f"{DATA}={files}", "dry_run=true", "json=true").stdout
    points = [json.loads(line) for line in printed.splitlines()]
    folders = [*(point["run_id"] for point in points), points[0]["sweep"]]
    assert [mode(launcher.results / name) for name in folders] == [0o755, 0o700, 0o700]


@pytest.mark.slow
def test_a_resume_that_names_a_private_script_closes_the_run(launcher):
    run = launcher.launch(*launcher.script("exit(1)"), "max_restarts=0", expect=1)
    assert mode(run) == 0o755
    launcher.write("mine/new.py", WRITES).chmod(0o600)
    launcher.cli("resume", run, "training_cfg.entry_script=mine/new.py", "--no-submit")
    assert open_to_others(run) == []


def without_its_workload(launcher, *overrides):
    """A run whose agent starts one line of shell in place of the trainer."""
    run = launcher.dry_run(*overrides, "skip_checks=[paths,data]")
    (run / "training/run.sh").write_text(f"touch {run}/training/output/result\n")
    return run


def test_a_source_that_only_the_job_sees_closes_the_run_and_its_exp_dir(launcher):
    experiments = launcher.folder / "experiments"
    run = without_its_workload(
        launcher, f"{DATA}={launcher.folder}/data/a.jsonl", f"recipes.exp_manager.exp_dir={experiments}"
    )
    assert mode(run) == 0o755
    data_file(launcher, file_mode=0o600)
    subprocess.run([sys.executable, run / "runtime.zip", run / "training"], check=True)
    assert (experiments / run.name / "training/output/result").exists()
    assert open_to_others(run) == open_to_others(experiments / run.name) == []
    assert mode(experiments) == 0o755


@pytest.mark.slow
def test_all_that_is_made_from_a_private_file_is_private(launcher):
    data = data_file(launcher, file_mode=0o600)
    run = launcher.launch(f"{DATA}={data}", "recipes.trainer.max_steps=2", "recipes.trainer.devices=1")
    launcher.cli("report", run)
    launcher.cli("report", run, "-o", "copy.html")
    assert (run / "training/output/model.safetensors").exists()
    assert (open_to_others(run), mode(launcher.folder / "copy.html")) == ([], 0o600)


def test_the_launchers_folder_follows_what_a_remote_job_has_read(launcher, monkeypatch):
    """The job runs in a copy of the run folder, as on a volume, and sees data that the launcher did not."""
    run = without_its_workload(launcher, f"{DATA}={launcher.folder}/volume/a.jsonl", "cluster=ray")
    remote = shutil.copytree(run, launcher.folder / "volume" / run.name)
    (remote / "training/run.sh").write_text("true\n")
    data_file(launcher, "volume/a.jsonl", 0o600)
    subprocess.run([sys.executable, remote / "runtime.zip", remote / "training"], check=True)
    assert (mode(run), mode(remote)) == (0o755, 0o700)

    record = json.loads((remote / "training/status.json").read_text())
    arrived = []

    def fetch(*_):
        arrived.append(mode(run))
        (run / "training/metrics.jsonl").write_text("{}\n")

    monkeypatch.setattr(
        RayCluster, "observe", lambda *_: {"training": Observation(State.SUCCEEDED, record=record)}
    )
    monkeypatch.setattr(RayCluster, "fetch", fetch)
    assert main(["fetch", str(run)]) == 0
    assert (arrived, open_to_others(run)) == ([0o700], [])


def test_the_status_of_a_sweep_closes_a_point_whose_remote_job_has_read_something_private(
    launcher, monkeypatch
):
    sweep = written_sweep(launcher, *launcher.script(""), "env_vars.N=1,2", "cluster=ray")
    records = [{"state": "succeeded", "private": is_private} for is_private in (False, True)]
    observed = [{"training": Observation(State.SUCCEEDED, record=record)} for record in records]
    monkeypatch.setattr(RayCluster, "observe_many", lambda *_: observed)
    assert main(["status", str(sweep.folder)]) == 0
    assert [mode(run.folder) for run in sweep.runs] == [0o755, 0o700]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs two users")
def test_a_job_that_runs_as_root_does_not_lock_the_owner_out(launcher):
    experiments = launcher.folder / "experiments"
    data = data_file(launcher, file_mode=0o600)
    run = without_its_workload(launcher, f"{DATA}={data}", f"recipes.exp_manager.exp_dir={experiments}")
    for path in (run, *run.rglob("*")):
        os.chown(path, 4242, 4242)
    subprocess.run([sys.executable, run / "runtime.zip", run / "training"], check=True)
    assert [(mode(gate), gate.stat().st_uid) for gate in (run, experiments / run.name)] == [(0o700, 4242)] * 2
    assert mode(run / "training/status.json") == mode(run / "training/output/result") == 0o644


def test_a_disk_that_keeps_no_permissions_is_refused_with_the_key_that_accepts_it(launcher, monkeypatch):
    given = f"{DATA}={data_file(launcher, file_mode=0o600)}"
    monkeypatch.setattr(Path, "chmod", lambda *_: None)
    with tempfile.TemporaryDirectory(dir="/tmp") as results:
        os.chmod(results, 0o755)
        assert "permissions=umask" in launcher.refused(given, f"base_results_dir={results}")
        assert os.listdir(results) == []
        launcher.dry_run(given, f"base_results_dir={results}", "permissions=umask")
