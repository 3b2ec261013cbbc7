"""The launcher is killed at each point of a submission, or the scheduler is briefly away."""

import os
import shutil
import signal
import subprocess
import sys
from itertools import count

import pytest

from launcher import api
from launcher.runs.run import list_runs
from tests.support.driver import ROOT
from tests.support.sweeps import written_sweep
from tests.support.waiting import until

NOTES_ITSELF = "import os; print('ran', file=open(os.environ['LAUNCHER_RUN_DIR'] + '/ran', 'a'))"
CHAIN = ("cluster=slurm", "stages=[custom,conversion]", "conversion=generic/tiny", "custom.makes=model")

# Forks pay for the imports once. Each dies at its Nth change to a file or start of a process.
KILLED_EVERYWHERE = """
import itertools, os, sys
from launcher import api
api.dry_run(*sys.argv[1:], "base_results_dir=warm")
for point in itertools.count():
    if not (pid := os.fork()):
        left = itertools.count(point, -1)
        def hook(event, arguments):
            writes = event == "open" and arguments[2] & os.O_WRONLY
            if (writes or event in ("os.mkdir", "os.rename", "subprocess.Popen")) and not next(left):
                os.kill(os.getpid(), 9)
        sys.addaudithook(hook)
        api.launch(*sys.argv[1:])
        os._exit(0)
    if not os.waitpid(pid, 0)[1]:
        break
"""


def wrapped(launcher, text):
    """Slurm's commands, each behind this shell text. `real` runs the command; $call counts from 1."""
    for name in ("sbatch", "squeue", "scontrol", "sinfo"):
        # Jobs inherit the PATH, and are to have the real ones.
        head = f'words=("$@"); real() {{ {shutil.which(name)} "${{words[@]}}"; }}'
        head += "; [[ $SLURM_JOB_ID ]] && { real; exit; }"
        counting = f"echo >>{launcher.folder}/calls; call=$(wc -l <{launcher.folder}/calls)"
        launcher.write(f"bin/{name}", f"#!/bin/bash\n{head}\n{counting}\n{text}\n").chmod(0o755)
    launcher.write("calls", "")
    return {**os.environ, "PATH": f"{launcher.folder}/bin:{os.environ['PATH']}"}


def jobs_of(slurm, run):
    return [
        name for name in slurm.run("squeue", "--states=all", "--format=%j").split() if run.folder.name in name
    ]


def finish_submission(run):
    try:
        api.submit(run)
    except api.UsageError as error:
        assert "already" in str(error)


@pytest.mark.slow
def test_a_local_launch_killed_at_any_point_runs_once_or_leaves_no_run(launcher):
    command = [sys.executable, "-c", KILLED_EVERYWHERE, *launcher.script(NOTES_ITSELF)]
    subprocess.run(command, cwd=launcher.folder, env={**os.environ, "PYTHONPATH": str(ROOT)}, check=True)
    runs = list_runs(launcher.results)
    assert {api.status(run).submitted for run in runs} == {True, False}
    for run in runs:
        finish_submission(run)
        assert api.wait(run).state == "succeeded"
    assert [file.read_text() for file in launcher.results.glob("*/ran")] == ["ran\n"] * len(runs)


@pytest.mark.cluster
@pytest.mark.parametrize("then", ["submit", "cancel"])
def test_a_slurm_submission_killed_after_any_call_is_finished_or_undone(launcher, slurm, then):
    for point in count(1):
        run = api.find(launcher.dry_run(*CHAIN, *launcher.script(NOTES_ITSELF, "custom")))
        env = wrapped(launcher, f"real; status=$?; ((call != {point})) || kill -9 0; exit $status")
        cut = subprocess.run([run.folder / "submit.sh"], env=env, start_new_session=True, capture_output=True)
        if not cut.returncode:
            break
        assert cut.returncode == -signal.SIGKILL
        if then == "cancel":
            api.cancel(run)
            until(lambda run=run: run.folder.name not in slurm.run("squeue", "--format=%j"))
            continue
        if len(jobs_of(slurm, run)) == 2 and "JobHeldUser" not in slurm.run("squeue", "--format=%r"):
            api.wait(run)
        finish_submission(run)
        assert api.wait(run).stages[0].state == "succeeded"
        assert (len(jobs_of(slurm, run)), (run.folder / "ran").read_text()) == (2, "ran\n")
    assert point > 4


def losing_first_answers(launcher):
    """The first call of each kind takes effect, and reports a time-out."""
    loses = 'echo "error: Socket timed out on send/recv operation" >&2; exit 1'
    first_of_its_kind = f'mkdir "{launcher.folder}/lost-${{0##*/}}${{1:0:9}}" 2>/dev/null'
    return wrapped(launcher, f"if {first_of_its_kind}; then real &>/dev/null; {loses}; fi; real")


@pytest.mark.cluster
def test_a_controller_whose_answers_are_lost_gets_no_job_twice(launcher, slurm):
    env = losing_first_answers(launcher)
    run = api.find(launcher.launch(*CHAIN, *launcher.script(NOTES_ITSELF, "custom"), env=env))
    shutil.rmtree(next(launcher.folder.glob("lost-squeue*")))
    launcher.cli("wait", run.folder, env=env, expect=1)
    assert (len(jobs_of(slurm, run)), (run.folder / "ran").read_text()) == (2, "ran\n")


@pytest.mark.cluster
def test_a_controller_whose_answers_are_lost_gets_no_array_twice(launcher, slurm):
    points = (*launcher.script(NOTES_ITSELF), "training_cfg.script_args=a,b", "training_cfg.run.nodes=1,2")
    sweep = written_sweep(launcher, "cluster=slurm", *points)
    launcher.cli("submit", sweep.folder, env=losing_first_answers(launcher))
    launcher.cli("wait", sweep.folder)
    listed = slurm.run("squeue", "--states=all", "--format=%j %F").splitlines()
    assert len({line for line in listed if sweep.folder.name in line}) == 2
    assert [(run.folder / "ran").read_text().count("ran") for run in sweep.runs] == [1, 2, 1, 2]
