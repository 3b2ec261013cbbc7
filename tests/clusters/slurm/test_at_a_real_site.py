"""On real Slurm: launches from inside a job, copies of runs, a controller that forgets, and a user's Ctrl-C."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from tests.clusters.slurm.test_on_slurm import ahead_on_path, job_ids, waiting
from tests.support.driver import ROOT
from tests.support.faults import Victim
from tests.support.testbeds import slurm_cluster
from tests.support.waiting import until

pytestmark = pytest.mark.cluster

NOTES_ITS_VARIABLES = """
import json, os
json.dump(dict(os.environ), open(os.environ["LAUNCHER_OUTPUT_DIR"] + "/seen.json", "w"))
"""


def test_no_variable_of_the_submitting_job_reaches_ours(launcher, slurm):
    launch = [sys.executable, ROOT / "main.py", *launcher.script(NOTES_ITS_VARIABLES), "cluster=slurm"]
    parent = launcher.write(
        "parent.sh", '#!/bin/bash\nexport LAUNCHER_ATTEMPT=7 LAUNCHER_INPUT_MODEL=/a\nexec "$@"'
    )
    task = ["sbatch", "--wait", "--array=3", "--gpus=1", "--comment=parent", parent, *launch]
    subprocess.run(task, cwd=launcher.folder, check=True)
    (run,) = launcher.results.iterdir()
    launcher.cli("wait", run)

    seen = json.loads((run / "training/output/seen.json").read_text())
    assert (seen["SLURM_JOB_ID"], seen["LAUNCHER_ATTEMPT"]) == (*job_ids(run), "1")
    assert not [name for name in seen if "ARRAY" in name or name in ("SLURM_GPUS", "LAUNCHER_INPUT_MODEL")]
    assert not seen.get("CUDA_VISIBLE_DEVICES")


def test_a_copy_never_acts_on_the_original(launcher, slurm):
    run = launcher.dry_run(*waiting(launcher), "cluster=slurm")
    early = shutil.copytree(run, launcher.folder / "early")
    assert "is a copy" in launcher.cli("submit", early, expect=2).stderr

    launcher.cli("submit", run)
    late = shutil.copytree(run, launcher.folder / "late")
    assert "is a copy" in launcher.cli("cancel", late, expect=2).stderr
    launcher.write("gate", "")
    launcher.cli("wait", run)


def test_a_job_that_squeue_leaves_out_is_not_resumed_and_is_cancelled(launcher, slurm):
    run = launcher.launch(*waiting(launcher), "cluster=slurm")
    until(lambda: Victim(run / "training").attempts)
    silent = ahead_on_path(launcher, "squeue", "#!/bin/sh\n")

    assert json.loads(launcher.cli("status", run, "--json", env=silent).stdout)["state"] == "running"
    launcher.cli("resume", run, env=silent, expect=2)
    assert json.loads(launcher.cli("cancel", run, "--json", env=silent).stdout)["state"] == "cancelled"
    until(lambda: "JobState=RUNNING" not in slurm.job(job_ids(run)[0]))


def test_a_waiting_job_outlasts_one_empty_answer_and_cancel_prints_the_end(launcher, slurm):
    running = launcher.launch(*waiting(launcher), "cluster=slurm")
    queued = launcher.launch(*waiting(launcher), "cluster=slurm", f"after={running}")
    once = f'#!/bin/sh\nmkdir {launcher.folder}/asked 2>/dev/null || exec {shutil.which("squeue")} "$@"'
    found = launcher.cli("status", queued, "--json", env=ahead_on_path(launcher, "squeue", once))
    assert json.loads(found.stdout)["state"] == "pending"

    until(lambda: Victim(running / "training").attempts)
    for run in (queued, running):
        assert json.loads(launcher.cli("cancel", run, "--now", "--json").stdout)["state"] == "cancelled"


def test_ctrl_c_says_what_is_queued_and_submit_finishes(launcher, slurm):
    stuck = launcher.folder / "stuck"
    hangs = f'#!/bin/bash\n[[ $1 != release ]] || {{ touch {stuck}; sleep 600; }}\nexec {shutil.which("scontrol")} "$@"'
    run = launcher.dry_run(*launcher.script(""), "cluster=slurm")
    process = launcher.start(
        "submit",
        run,
        env=ahead_on_path(launcher, "scontrol", hangs),
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's `&` has it ignored
    )
    until(stuck.exists)
    os.killpg(process.pid, signal.SIGINT)
    assert f"training ({job_ids(run)[0]}).\nTo finish it:" in process.communicate()[1]
    launcher.cli("submit", run)
    launcher.cli("wait", run)


def test_a_site_that_forbids_requeueing_is_named(launcher, slurm):
    forbids = ahead_on_path(launcher, "sbatch", f'#!/bin/sh\nexec {shutil.which("sbatch")} --no-requeue "$@"')
    for env, is_named in ((forbids, True), (None, False)):
        run = launcher.dry_run(*launcher.script(""), "cluster=slurm")
        assert ("may not be requeued" in launcher.cli("submit", run, env=env).stderr) == is_named
        launcher.cli("wait", run)


FAULTY_FIRST_TIME = """
import os, sys, time
print("on", os.environ["SLURMD_NODENAME"], flush=True)
if os.environ["LAUNCHER_ATTEMPT"] == "1":
    if os.environ["NODE_RANK"] == "1":
        sys.exit("RuntimeError: CUDA error: uncorrectable ECC error encountered")
    time.sleep(600)
"""


def test_after_a_hardware_fault_the_job_goes_on_without_that_node(launcher, slurm):
    script = launcher.script(FAULTY_FIRST_TIME)
    run = launcher.launch(*script, "cluster=slurm", "training_cfg.run.nodes=2", "cluster.exclude=[n1]")
    launcher.cli("wait", run)
    log = (run / "training/logs/node-1.log").read_text().splitlines()
    assert [line for line in log if line.startswith("on ")] == ["on n3", "on n4"]


def test_hyperpods_srun_is_asked_to_replace_faulty_nodes(launcher, slurm):
    hyperpod = f"""#!/bin/bash
    [[ $1 != --help ]] || exec echo '      --auto-resume=[0|1]'
    [[ $1 == --auto-resume=1 ]] || exit 9
    exec {shutil.which("srun")} "${{@:2}}"
    """
    launch = *launcher.script(""), "cluster=slurm", "cluster.exclusive=true", "training_cfg.run.nodes=2"
    launcher.cli("wait", launcher.launch(*launch, env=ahead_on_path(launcher, "srun", hyperpod)))


def test_a_python_that_lacks_torch_is_refused_before_the_queue(launcher, slurm):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", launcher.folder / "bare"], check=True)
    refusal = launcher.cli("cluster=slurm", f"python={launcher.folder}/bare/bin/python", expect=2).stderr
    assert "torch, transformers" in refusal and not launcher.results.exists()


def test_a_site_that_binds_tasks_to_cores_leaves_ours_all_of_the_nodes(launcher):
    counts = launcher.script(
        "import os; print('has', len(os.sched_getaffinity(0)), os.environ['SLURM_CPU_BIND_TYPE'])"
    )
    with slurm_cluster("TaskPlugin=task/affinity\nTaskPluginParam=Cores"):
        launcher.cli("wait", run := launcher.launch(*counts, "cluster=slurm", "cluster.exclusive=true"))
    assert f"has {len(os.sched_getaffinity(0))} none" in (run / "training/logs/node-0.log").read_text()
