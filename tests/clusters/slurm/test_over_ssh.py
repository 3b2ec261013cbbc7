"""From a laptop: a real sshd in front of real Slurm. Neither side sees the other's folder."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.driver import Driver, metrics
from tests.support.faults import STEPPER
from tests.support.testbeds import running
from tests.support.waiting import until

pytestmark = pytest.mark.cluster

SSH = ("cluster=slurm", "cluster.ssh=login")
WITH_TORCH = (*SSH, f"python={sys.executable}")
SECRET = "hf_" + "s3cr3tT0ken" * 3
CUTS_THE_LINE = """#!/bin/bash
/usr/bin/sbatch "$@" || exit
[[ $1 != --test-only ]] || exit 0
echo >>~/submissions
[[ $(wc -l <~/submissions) != 2 ]] || pgrep -P "$(<{folder}/sshd.pid)" | xargs kill -KILL
"""


@dataclass
class Login:
    folder: Path

    @property
    def pid(self):
        return int((self.folder / "sshd.pid").read_text())

    @property
    def home(self):
        """The home folder by its name there."""
        return self.folder / "home"

    def file(self, name):
        """A file of that home, through the back door that only the tests know."""
        return Path(f"/proc/{self.pid}/root{self.home}/{name}")

    def run_folder(self, run):
        return self.file(f"recipe-launcher/results/{run.name}")

    def cut(self):
        for pid in subprocess.run(["pgrep", "-P", str(self.pid)], capture_output=True).stdout.split():
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)

    def logins(self):
        return (self.folder / "sshd.log").read_text().count("Accepted publickey")

    def jobs(self, run):
        env = {**os.environ, "SLURM_CONF": str(self.folder / "slurm/slurm.conf")}
        names = subprocess.run(["squeue", "-h", "-tall", "-o%j"], env=env, capture_output=True, text=True)
        return sorted(name for name in names.stdout.split() if name.startswith(run.name))


@pytest.fixture(scope="module")
def login():
    oldest = Path.home() / ".cache/oldest-python-testbed/bin"
    with running("login.sh", env={"LOGIN_PYTHON": str(oldest)} if oldest.exists() else {}) as folder:
        yield Login(folder)


@pytest.fixture
def laptop(login):
    with Driver(Path(tempfile.mkdtemp(dir=login.folder / "laptop"))) as driver:
        path = f"{login.folder}/bin:{os.environ['PATH']}"
        driver.env |= {
            "PATH": path,
            "XDG_RUNTIME_DIR": str(login.folder / "sockets"),
            "SLURM_CONF": "/dev/null",
        }
        yield driver
    login.file("bin/sbatch").unlink(missing_ok=True)


def test_a_pipeline_outlives_cut_connections_and_is_fetched_and_rerun(laptop, login):
    login.file("bin/sbatch").write_text(CUTS_THE_LINE.format(folder=login.folder))
    login.file("bin/sbatch").chmod(0o755)
    before = login.logins()
    run = laptop.launch("pipeline=tiny", *WITH_TORCH)
    stages = [stage["name"] for stage in json.loads((run / "run.json").read_text())["stages"]]
    assert login.logins() == before + 2
    assert login.jobs(run) == sorted(f"{run.name}-{stage}" for stage in stages)
    assert not any(login.home.iterdir())

    follower = laptop.start("logs", run, "-f", "--json")
    lines = [follower.stdout.readline()]
    login.cut()
    lines += follower.stdout
    assert follower.wait() == 0, follower.stderr.read()
    for stage in stages:
        shown = [entry["line"] for entry in map(json.loads, lines) if entry["stage"] == stage]
        log = (login.run_folder(run) / stage / "logs/node-0.log").read_bytes().decode()
        assert "\n".join(shown) + "\n" == log
    assert laptop.status(run)["state"] == "succeeded"
    assert metrics(run / "training") == metrics(login.run_folder(run) / "training")
    assert laptop.stages(run)["evaluation"]["results"]["loss"] < 6
    assert not laptop.cli("report", run).stderr

    assert "fetch" in laptop.cli("chat", run, "--prompt", "a", expect=2).stderr
    laptop.cli("fetch", run)
    for file in login.run_folder(run).glob("*/output/**/*.*"):
        assert (run / file.relative_to(login.run_folder(run))).read_bytes() == file.read_bytes()
    assert json.loads(laptop.cli("chat", run, "--prompt", "The", "--max-new-tokens=4", "--json").stdout)[
        "answer"
    ]

    again = Path(
        json.loads(laptop.cli("rerun", run, "evaluation.batch_size=3", "json=true").stdout)["run_dir"]
    )
    laptop.cli("wait", again)
    assert metrics(again / "training") == metrics(run / "training")
    assert f"{again.name}-evaluation" in login.jobs(again) and f"{again.name}-training" not in login.jobs(
        again
    )
    laptop.cli("clean", run, "--yes")
    kept = [
        [file.name for file in login.run_folder(one).glob("training/checkpoints/*/*")] for one in (run, again)
    ]
    assert set(kept[0]) < set(kept[1])
    assert login.logins() == before + 3


def test_local_data_travels_once_and_data_on_the_cluster_stays(laptop, login):
    rows = "".join(json.dumps({"text": f"the cat number {n} sat on the mat"}) + "\n" for n in range(200))
    train = laptop.write("my data/träin.jsonl", rows)
    train.chmod(0o600)
    login.file("val.jsonl").write_text(rows.replace("cat", "dog"))
    recipe = (*WITH_TORCH, "recipes.trainer.max_steps=2", f"recipes.model.data.train_dir={train}")

    absent = laptop.cli(*recipe, f"recipes.model.data.val_dir={login.home}/absent.jsonl", expect=2).stderr
    assert "exists neither here nor on login" in absent and not laptop.results.exists()
    run = laptop.launch(*recipe, f"recipes.model.data.val_dir={login.home}/val.jsonl")
    laptop.cli("wait", run)
    assert laptop.stages(run)["training"]["data"] == {
        "records": 400,
        "trained": 200,
        "held_out": 200,
        "dropped": 0,
        "cut": 0,
    }
    (copy,) = login.file("recipe-launcher/results/.inputs").iterdir()
    assert [folder.stat().st_mode & 0o77 for folder in (copy, login.run_folder(run))] == [0, 0]

    assert "Every stage is reused" in laptop.cli("rerun", run).stdout
    login.file("val.jsonl").write_text(rows.replace("cat", "goose"))
    assert "val.jsonl has changed" in laptop.cli("rerun", run).stdout
    laptop.cli("cancel", "--now", max(laptop.results.glob("*/run.json"), key=os.path.getmtime).parent)
    assert len(list(copy.parent.iterdir())) == 1


def test_a_path_that_both_sides_have_with_other_contents_is_refused(laptop, login):
    login.file("both.txt").write_text("there\n")
    try:
        (login.home / "both.txt").write_text("here, and longer\n")
        launch = (*WITH_TORCH, f"recipes.model.data.train_dir={login.home}/both.txt")
        assert "cluster.send_inputs" in laptop.cli(*launch, expect=2).stderr
    finally:
        (login.home / "both.txt").unlink()


def test_a_script_is_cancelled_with_a_checkpoint_and_resumed_and_its_secret_stays_out_of_files(laptop, login):
    script = laptop.script(STEPPER)
    env = {"MY_TOKEN": SECRET}
    run = laptop.launch(*script, *SSH, "env_vars.MY_TOKEN=${oc.env:MY_TOKEN}", "env_vars.RANK=0", env=env)
    there = login.run_folder(run)
    until(lambda: any(there.glob("training/checkpoints/checkpoint-*")))
    processes = list(Path("/proc").glob("[0-9]*"))
    assert any(SECRET.encode() in read(process / "environ") for process in processes)
    assert not any(SECRET.encode() in read(process / "cmdline") for process in processes)
    assert json.loads(laptop.cli("cancel", run, "--json").stdout)["state"] == "cancelled"

    last = metrics(run / "training")[-1]["step"]
    assert (there / f"training/checkpoints/checkpoint-{last}/work").exists()

    laptop.cli("resume", run, env=env)
    until(lambda: metrics(there / "training")[-1]["attempt"] == 2)
    (there / "finish").touch()
    laptop.cli("wait", run)
    assert next(line["step"] for line in metrics(run / "training") if line["attempt"] == 2) == last + 1
    assert not any(SECRET.encode() in read(file) for folder in (run, there) for file in folder.rglob("*"))


def read(file):
    with suppress(OSError):
        return file.read_bytes()
    return b""


MAKES_AWKWARD_FILES = """
import os, random
os.chdir(os.environ["LAUNCHER_OUTPUT_DIR"])
open("large", "wb").write(random.Random(0).getrandbits(8 * 30_000_000).to_bytes(30_000_000, "big"))
for n in range(500): open(f"tiny-{n}", "w").write(str(n))
open(b"caf\\xe9", "w").close()
os.symlink("tiny-7", "link"), os.symlink("nothing", "dangling"), os.symlink(".", "loop")
"""


def test_fetch_brings_every_file_or_names_it_and_goes_on_after_a_cut(laptop, login):
    place = f"cluster.results_dir={login.home}/it's [here]"
    run = laptop.launch(*laptop.script(MAKES_AWKWARD_FILES), *SSH, place)
    laptop.cli("wait", run)
    output, there = run / "training/output", login.file(f"it's [here]/{run.name}/training/output")
    # This ssh passes on 10 MB of answers, and no more.
    real = f"{login.folder}/bin/ssh"
    cutting = f'#!/bin/bash\n{real} "$@" <&0 | stdbuf -o0 head -c 10000000 &\nexec >&-\nwait'
    laptop.write("bin/ssh", cutting).chmod(0o755)

    warnings = laptop.cli("fetch", run, env={"PATH": f"{laptop.folder}/bin:{os.environ['PATH']}"}).stderr
    assert "dangling was not fetched" in warnings and "loop was not fetched" in warnings
    assert set(os.listdir(os.fsencode(there))) - set(os.listdir(os.fsencode(output))) == {
        b"dangling",
        b"loop",
    }
    assert ((output / "link").read_text(), (output / "tiny-499").read_text()) == ("7", "499")
    assert (output / "large").read_bytes() == (there / "large").read_bytes()


def test_a_sweep_goes_in_as_an_array_and_a_later_run_waits_for_it(laptop, login):
    script = laptop.script("import os; print('point', os.environ['POINT'])")
    lines = laptop.cli("-m", *script, *SSH, "env_vars.POINT=a,b", "json=true").stdout.splitlines()
    points = [json.loads(line) for line in lines]
    assert [point["stages"][0]["job_id"][-2:] for point in points] == ["_0", "_1"]
    later = laptop.launch(*script, *SSH, "env_vars.POINT=c", f"after={points[1]['run_dir']}")
    laptop.cli("wait", points[0]["sweep_dir"])
    laptop.cli("wait", later)
    for run, letter in zip((*(point["run_dir"] for point in points), later), "abc", strict=True):
        assert f"point {letter}" in laptop.cli("logs", run).stdout


def test_what_the_login_node_lacks_is_said_before_the_queue(laptop, login):
    assert "install_stack=true" in laptop.cli(*SSH, "python=/usr/bin/python3", expect=2).stderr
    absent = laptop.cli(*SSH, "training_cfg.entry_script=/absent/train.py", expect=2).stderr
    assert "training_cfg.entry_script" in absent and "neither here nor on login" in absent
    local = laptop.cli(*SSH, *laptop.script(""), "--", f"--in={laptop.write('a.txt', '')}", expect=2).stderr
    assert "a.txt" in local and "does not exist on login" in local
    findings = json.loads(laptop.cli("doctor", *SSH, "--json", expect=3).stdout)["findings"]
    assert [finding["subject"] for finding in findings if not finding["ok"]] == ["the interpreter python3"]
    refusal = laptop.cli(*laptop.script(""), "cluster=slurm", "cluster.ssh=nobody@stranger", expect=3).stderr
    assert "Permission denied" in refusal and "Traceback" not in refusal


def test_a_dry_run_does_not_connect_and_is_submitted_later(laptop, login):
    login.cut()
    before = login.logins()
    run = laptop.launch(*laptop.script("print('hello')"), *SSH, "dry_run=true")
    assert (laptop.status(run)["state"], login.logins()) == ("pending", before)
    laptop.cli("submit", run)
    assert "submitted already" in laptop.cli("submit", run, expect=2).stderr
    laptop.cli("wait", run)
