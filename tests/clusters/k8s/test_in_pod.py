"""The pods' own code, where it needs no cluster."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from launcher.agent import cancellation
from launcher.bootstrap.k8s import start
from launcher.clusters.k8s import payload
from tests.support.driver import ROOT
from tests.support.testbeds import unavailable


def test_many_pods_lay_out_one_folder_and_a_later_payload_keeps_the_records(launcher, tmp_path):
    run = launcher.dry_run("cluster=k8s", *launcher.script("print(1)"))
    mounted, folder = tmp_path / "mounted", tmp_path / "volume" / run.name
    mounted.mkdir()
    (mounted / "runtime.zip").write_bytes((run / "runtime.zip").read_bytes())

    def lay_out():
        (mounted / start.ARCHIVE).write_bytes(payload.packed(run)[start.ARCHIVE])
        with ThreadPoolExecutor(8) as pods:
            list(pods.map(start.lay_out, [mounted] * 8, [folder] * 8))

    lay_out()
    assert (folder / "training/code/script.py").read_text() == "print(1)"
    (folder / "training/status.json").write_text("the pod's")
    (run / "training/status.json").write_text("the launcher's")
    (run / "training/run.sh").write_text("edited")
    lay_out()
    assert (folder / "training/status.json").read_text() == "the pod's"
    assert (folder / "training/run.sh").read_text() == "edited"
    assert not list(folder.rglob("*.partial"))


def test_a_first_pod_keeps_the_mark_of_an_early_cancel_in_the_launchers_own_folder(launcher, tmp_path):
    run = launcher.dry_run("cluster=k8s", *launcher.script(""))
    (tmp_path / "runtime.zip").write_bytes((run / "runtime.zip").read_bytes())
    (tmp_path / start.ARCHIVE).write_bytes(payload.packed(run)[start.ARCHIVE])
    cancellation.mark(run, 30)
    start.lay_out(tmp_path, run)
    assert cancellation.grace_of(run) == 30


def test_a_long_record_is_cut_to_fit_a_termination_message_and_keeps_the_verdict():
    record = {
        "state": "failed",
        "reason": "ValueError: " + "長" * 500,
        "attempts": [{"outcome": "failed", "reason": "x" * 500}] * 40,
        "last_lines": [f"{n} " + "y" * 498 for n in range(12)],
        "metrics": {f"figure_{n}": 0.1 for n in range(500)},
    }
    message = start.as_message(record)
    short = json.loads(message)
    assert len(message.encode()) <= 4096
    assert (short["state"], len(short["attempts"])) == ("failed", 40)
    assert short["reason"].startswith("ValueError: 長")
    assert short["last_lines"][-1] == record["last_lines"][-1]


@pytest.mark.slow
def test_what_runs_in_a_pod_loads_on_the_oldest_python():
    if not (python := Path.home() / ".cache/oldest-python-testbed/bin/python").exists():
        unavailable(f"{python} is missing")
    modules = "k8s.sequencer", "k8s.start", "k8s.reader", "file_stream"
    imports = "; ".join(f"import launcher.bootstrap.{module}" for module in modules)
    subprocess.run([python, "-BS", "-c", imports], cwd=ROOT, check=True)
