import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from launcher.agent.process_tree import command_line
from tests.support.waiting import until

STUBBORN = """
import os, signal, subprocess, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
with open(os.environ["LAUNCHER_OUTPUT_DIR"] + "/pids", "w") as file:
    file.write(f"{os.getpid()} {child.pid} done")
time.sleep(600)
"""

WAITS_FOR_GATE = """
import json, os, time
for step in (1, 2):
    with open(os.environ["LAUNCHER_METRICS_FILE"], "a") as file:
        print(json.dumps({"step": step, "total_steps": 12, "loss": 1.25, "time": 10.0 * step}), file=file)
    print("at step", step)
    while not os.path.exists(f"{os.environ['GATE']}{step}"):
        time.sleep(0.02)
"""


def gated(launcher):
    return *launcher.script(WAITS_FOR_GATE), f"env_vars.GATE={launcher.folder}/gate"


def read_until(read, text):
    seen = ""
    while text not in seen:
        seen += (more := read())
        assert more, seen
    return seen


@pytest.mark.parametrize("how", ["ctrl-c", "cancel"])
@pytest.mark.slow
def test_stopping_a_run_leaves_no_process_behind(launcher, how):
    process = launcher.start(*launcher.script(STUBBORN), start_new_session=True)
    files = until(
        lambda: [f for f in launcher.results.glob("*/training/output/pids") if "done" in f.read_text()]
    )
    run = files[0].parents[2]
    if how == "cancel":
        launcher.cli("cancel", run)
    else:
        os.killpg(process.pid, signal.SIGINT)
    assert process.wait() == {"ctrl-c": 130, "cancel": 1}[how]
    assert [command_line(int(pid)) for pid in files[0].read_text().split()[:2]] == ["", ""]
    assert launcher.status(run)["state"] == "cancelled"


def test_a_terminal_gets_a_live_view_with_step_loss_and_time_left(launcher):
    ours, theirs = pty.openpty()
    process = launcher.start(*gated(launcher), stdout=theirs, env={"TERM": "xterm", "COLUMNS": "120"})
    os.close(theirs)

    def read():
        return os.read(ours, 65536).decode(errors="replace")

    assert "\x1b[" in read_until(read, "step 1/12, loss 1.25")
    launcher.write("gate1", "")
    read_until(read, "step 2/12, loss 1.25, 1m40s left")
    launcher.write("gate2", "")
    with suppress(OSError):
        while read():
            pass
    assert process.wait() == 0


def test_logs_follows_and_a_later_run_waits(launcher):
    first = launcher.start(*gated(launcher), "json=true")
    run = json.loads(first.stdout.readline())["run_dir"]
    follower = launcher.start("logs", run, "training", "-f")
    read_until(follower.stdout.readline, "at step 1")
    check = f"import os; assert os.path.exists('{launcher.folder}/gate2')"
    second = launcher.start(
        "stages=[custom]", *launcher.script(check, "custom"), f"after={run}", "max_restarts=0"
    )
    read_until(second.stderr.readline, "Waiting for")
    launcher.write("gate1", "")
    launcher.write("gate2", "")
    assert "at step 2" in follower.stdout.read()
    assert (first.wait(), follower.wait(), second.wait()) == (0, 0, 0)
    assert "\x1b" not in first.stderr.read()


@pytest.mark.parametrize("dependency", ["afterany", "afterok"])
def test_a_failure_skips_the_stages_that_need_its_output(launcher, dependency):
    script = launcher.script("print('noise'); raise KeyError('no such column')", "custom")
    chain = "stages=[custom,fine_tuning,evaluation]", "fine_tuning=tiny/default", "custom.makes=model"
    run = launcher.launch(*chain, *script, f"dependency={dependency}", expect=1)
    failed, *later = launcher.status(run)["stages"]
    assert (failed["state"], failed["reason"]) == ("failed", "KeyError: 'no such column'")
    assert [(stage["state"], "custom" in stage["reason"]) for stage in later] == [("skipped", True)] * 2
    assert "raise KeyError('no such column')" in launcher.cli("status", run).stdout
    launcher.cli("wait", run, expect=1)
    follower = launcher.cli("stages=[custom]", *script, f"after={run}", "dependency=afterok", expect=2)
    assert "afterok" in follower.stderr


def test_a_run_is_its_snapshot_and_is_submitted_once(launcher):
    launcher.write("pkg/words.py", "WORD = 'before'")
    launcher.write("pkg/train.py", "from pkg.words import WORD; print(WORD)")
    results = "base_results_dir=my results"
    run = launcher.dry_run("training_cfg.entry_module=pkg.train", "training_cfg.launcher=python", results)
    launcher.write("pkg/words.py", "WORD = 'after'")
    assert "not been submitted" in launcher.cli("wait", "pkg.train", results, expect=2).stderr
    assert "before" in launcher.cli("submit", run).stdout
    assert "already" in launcher.cli("submit", run, expect=2).stderr
    listed = json.loads(launcher.cli("runs", results, "--json").stdout)
    assert [(row["name"], row["state"]) for row in listed] == [("pkg.train", "succeeded")]


def test_after_a_process_id(launcher):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as earlier:
        process = launcher.start(*launcher.script(""), f"after={earlier.pid}", "json=true")
        run = json.loads(process.stdout.readline())["run_dir"]
        assert launcher.status(run)["state"] == "pending"
        earlier.communicate(b"\n")
    assert process.wait() == 0


def test_the_time_limit_holds(launcher):
    run = launcher.launch(
        *launcher.script("import time; time.sleep(600)"), "training_cfg.run.time_limit=1s", expect=1
    )
    stage = launcher.stages(run)["training"]
    assert (stage["state"], "time limit" in stage["reason"]) == ("failed", True)


def test_devices_that_this_machine_lacks_are_refused(launcher):
    done = launcher.cli("training_cfg.run.name=x", "instance_type=trn2.48xlarge", expect=3)
    assert "needs 64 trainium devices" in done.stderr
    assert (
        "MISS"
        in launcher.cli("doctor", "training_cfg.run.name=x", "instance_type=trn2.48xlarge", expect=3).stdout
    )
