"""On a real Slurm cluster, which has no accounting."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from launcher import api
from tests.support import awkward, budgets, webhook
from tests.support.faults import STEPPER, Victim
from tests.support.testbeds import unavailable
from tests.support.waiting import until

pytestmark = pytest.mark.cluster

WAITS = "import os, time\nwhile not os.path.exists(os.environ['GATE']): time.sleep(0.05)"
CHAIN = (
    "cluster=slurm",
    "stages=[custom,fine_tuning,evaluation]",
    "fine_tuning=tiny/default",
    "custom.makes=model",
)


def job_ids(run):
    return [stage.job_id for stage in api.status(api.find(run)).stages]


def states(run):
    return [stage.state for stage in api.status(api.find(run)).stages]


def waiting(launcher, key="training_cfg"):
    return *launcher.script(WAITS, key), f"env_vars.GATE={launcher.folder}/gate"


def ahead_on_path(launcher, name, text):
    launcher.write(f"bin/{name}", text).chmod(0o755)
    return {"PATH": f"{launcher.folder}/bin:{os.environ['PATH']}"}


def test_awkward_text_arrives_on_every_node(launcher, slurm):
    comment = 'it\'s "50%" #1 $HOME'
    run = launcher.launch(
        *(
            launcher.script(awkward.REPORTS)[0],
            *awkward.overrides(),
            "training_cfg.run.nodes=2",
            "cluster=slurm",
        ),
        *(
            "training_cfg.run.name=7 実験|a,b",
            "base_results_dir=5%steps 'a' \"b\" #c $d",
            "cluster.job_name_prefix=a|b ",
        ),
        *(f"cluster.sbatch_options.comment={comment}", "training_cfg.run.time_limit=4:00:00"),
        env={"SBATCH_TIMELIMIT": "5"},
    )
    launcher.cli("wait", run)
    for node in (0, 1):
        awkward.assert_arrived(run, node=node)
    job = slurm.job(job_ids(run)[0])
    assert (f"Comment={comment}" in job, "TimeLimit=04:00:00" in job) == (True, True)


def test_two_runs_share_their_nodes_without_a_clash(launcher, slurm):
    meets = "import torch.distributed as dist\ndist.init_process_group('gloo')\nprint('joined')\n"
    script = launcher.script(meets + WAITS + "\ndist.barrier()\ndist.destroy_process_group()")
    same_nodes = "cluster=slurm", "cluster.nodelist=[n1,n2]", "training_cfg.run.nodes=2", "max_restarts=0"
    runs = [launcher.launch(*script, *same_nodes, f"env_vars.GATE={launcher.folder}/gate") for _ in range(2)]
    until(lambda: all("joined" in Victim(run / "training").log(1) for run in runs))
    assert "joined" in launcher.cli("logs", runs[0], "--node", "1").stdout
    launcher.write("gate", "")
    for run in runs:
        launcher.cli("wait", run)


def test_submit_sh_needs_no_launcher_and_the_job_gets_its_gpus_and_secret(launcher, slurm):
    check = (
        "import os; assert (os.environ['CUDA_VISIBLE_DEVICES'], os.environ['A_TOKEN']) == ('0,1,2,3', 'xyz')"
    )
    run = launcher.dry_run(
        *launcher.script(check), "cluster=slurm", "instance_type=h100x4", "env_vars.A_TOKEN=old"
    )
    bare = {"PATH": "/usr/bin:/bin", "SLURM_CONF": os.environ["SLURM_CONF"], "A_TOKEN": "xyz"}
    subprocess.run([run / "submit.sh"], env=bare, cwd="/", check=True)
    launcher.cli("wait", run)
    assert "already" in launcher.cli("submit", run, env={"A_TOKEN": "xyz"}, expect=2).stderr


def test_each_job_waits_for_all_earlier_ones_and_cancel_ends_all(launcher, slurm):
    run = launcher.launch(*CHAIN, *waiting(launcher, "custom"))
    first, second, third = job_ids(run)
    assert [stage["job_id"] for stage in json.loads((run / "run.json").read_text())["stages"]] == [
        first,
        second,
        third,
    ]
    assert f"afterany:{first}(unfulfilled),afterany:{second}(unfulfilled)" in slurm.job(third)
    until(lambda: Victim(run / "custom").attempts)
    assert states(run) == ["running", "pending", "pending"]
    launcher.cli("cancel", run)
    launcher.cli("wait", run, expect=1)
    assert states(run) == ["cancelled"] * 3


def test_scancel_of_one_job_skips_the_stages_that_need_it(launcher, slurm):
    run = launcher.launch(*CHAIN, *waiting(launcher, "custom"))
    until(lambda: Victim(run / "custom").attempts)
    slurm.run("scancel", job_ids(run)[0])
    launcher.cli("wait", run, expect=1)
    assert states(run) == ["cancelled", "skipped", "skipped"]


def test_afterok_stops_the_chain(launcher, slurm):
    run = launcher.launch(*CHAIN, *launcher.script("raise SystemExit(1)", "custom"), "dependency=afterok")
    launcher.cli("wait", run, expect=1)
    assert [(s["state"], s["attempts"]) for s in launcher.status(run)["stages"][1:]] == [("skipped", 0)] * 2


def test_after_waits_in_the_queue_for_a_run_or_a_job(launcher, slurm):
    first = launcher.launch(*waiting(launcher), "cluster=slurm", "training_cfg.run.name=first")
    (job,) = job_ids(first)
    later = [
        launcher.launch(*launcher.script(""), "cluster=slurm", f"after={what}") for what in ("first", job)
    ]
    assert all(f"Dependency=afterany:{job}" in slurm.job(job_ids(run)[0]) for run in later)
    launcher.write("gate", "")
    for run in later:
        launcher.cli("wait", run)


@pytest.mark.parametrize("mistake", ["cluster.partition=absent", "training_cfg.run.nodes=9"])
def test_what_could_never_start_is_refused_and_doctor_foresees_it(launcher, slurm, mistake):
    launch = "training_cfg.run.name=never", "cluster=slurm"
    assert "Slurm refused" in launcher.cli(*launch, mistake, expect=3).stderr
    assert "never" not in slurm.run("squeue", "--states=all", "--format=%j")
    assert "MISS" in launcher.cli("doctor", *launch, mistake, expect=3).stdout
    assert "MISS" not in launcher.cli("doctor", *launch).stdout


def test_a_refused_later_job_takes_the_earlier_ones_with_it(launcher, slurm):
    refuses = '[[ $* == *--parsable*evaluation* ]] && { echo "QOSMaxSubmitJobPerUserLimit" >&2; exit 1; }'
    path = ahead_on_path(launcher, "sbatch", f'#!/bin/bash\n{refuses}\nexec {shutil.which("sbatch")} "$@"')
    run = launcher.dry_run(*CHAIN, *launcher.script("", "custom"))
    assert "QOSMaxSubmitJobPerUserLimit" in launcher.cli("submit", run, env=path, expect=3).stderr
    jobs = slurm.run("squeue", "--states=all", "--format=%j %T").splitlines()
    assert [job.split()[1] for job in jobs if run.name in job] == ["CANCELLED"] * 2
    launcher.cli("submit", run)
    launcher.cli("wait", run, expect=1)
    assert states(run) == ["succeeded", "skipped", "skipped"]


def test_sacct_tells_how_a_forgotten_job_ended(launcher, slurm):
    run = launcher.dry_run("cluster=slurm")
    (run / "training/job_id").write_text("99999\n")
    path = ahead_on_path(launcher, "sacct", "#!/bin/sh\necho 'JobID|State'; echo '99999|TIMEOUT'")
    assert "time limit" in launcher.cli("status", run, env=path).stdout


@pytest.fixture
def in_apptainer(launcher, slurm):
    """Launches in a real container, whose image has the file /only-in-the-image."""
    folders = f"{os.environ['PATH']}:{Path.home()}/.cache/apptainer-testbed/bin"
    if not shutil.which("apptainer", path=folders):
        unavailable("apptainer is missing; .ci/run installs it")
    image = launcher.write("image/only-in-the-image", "").parent
    for name in ("usr", "etc", "tmp", "proc", "sys", "dev", "var/tmp"):
        (image / name).mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        (image / name).symlink_to(f"usr/{name}")
    data = launcher.write("data/file", "").parent
    return partial(
        launcher.launch,
        *("cluster=slurm", f"container={image}", "cluster.container_runtime=apptainer"),
        *("cluster.container_args=[--no-privs,--no-home]", f"python={os.path.realpath(sys.executable)}"),
        f"container_mounts=[/usr,{sys.base_prefix},{data}:/data:ro]",
        env={"PATH": folders, "HF_HOME": str(launcher.folder / "hub")},
    )


def test_a_real_apptainer_container_gets_mounts_variables_and_ranks(launcher, in_apptainer):
    checks = "\nassert os.path.exists('/only-in-the-image') and os.path.exists('/data/file')"
    run = in_apptainer(
        *launcher.script(awkward.REPORTS + checks), *awkward.overrides(), "training_cfg.run.nodes=2"
    )
    launcher.cli("wait", run)
    awkward.assert_arrived(run, node=1)


def test_the_warning_reaches_a_script_in_a_container(launcher, slurm, in_apptainer):
    run = in_apptainer(*launcher.script(STEPPER), "max_restarts=0")
    victim = Victim(run / "training")
    victim.at_work(1)
    slurm.run("scancel", "--batch", "--signal=USR1", *job_ids(run))
    victim.at_work(2)
    victim.finish()
    launcher.cli("wait", run)
    assert (victim.outcomes, victim.steps_redone()) == (["interrupted", "succeeded"], 0)


def test_docker_is_called_with_gpus_mounts_and_secrets_by_name(launcher, slurm):
    """There is no Docker engine here. The stand-in notes its arguments and runs what follows the image."""
    notes = launcher.folder / "arguments"
    stand_in = (
        f'#!/bin/bash\nprintf "%s\\n" "$@" >{notes}\nuntil [[ $1 == img ]]; do shift; done; shift; exec "$@"'
    )
    run = launcher.launch(
        *(*launcher.script(""), "cluster=slurm", "instance_type=h100x2", f"python={sys.executable}"),
        *("container=img", "cluster.container_runtime=docker", "env_vars.A_TOKEN=hunter2"),
        # As where cgroups confine a step, whose GPUs are then numbered from 0.
        "cluster.srun_args=[env,'CUDA_VISIBLE_DEVICES=0,1','SLURM_STEP_GPUS=4,5']",
        env=ahead_on_path(launcher, "docker", stand_in) | {"HF_HOME": str(launcher.folder / "hub")},
    )
    launcher.cli("wait", run)
    mounts = {f"{folder}:{folder}" for folder in (launcher.results, launcher.folder / "hub")}
    assert {'"device=4,5"', "--env=A_TOKEN", "--env=NODE_RANK", *mounts} < set(notes.read_text().splitlines())
    assert "hunter2" not in notes.read_text()


def test_a_singleton_waits_for_the_earlier_run_of_its_name_and_no_other(launcher, slurm):
    script = (*launcher.script("import time; time.sleep(600)"), "cluster=slurm", "cluster.singleton=true")
    runs = [
        launcher.launch(*script, f"training_cfg.run.name={name}") for name in ("same", "same", "same-too")
    ]
    until(lambda: [states(run) for run in runs] == [["running"], ["pending"], ["running"]])
    assert launcher.stages(runs[1])["training"]["reason"] == "waits for an earlier job"
    launcher.cli("cancel", runs[0])
    until(lambda: states(runs[1]) == ["running"])
    for run in runs[1:]:
        launcher.cli("cancel", run)


def test_a_sweep_keeps_to_its_budget_and_tells_a_webhook(launcher, slurm):
    with webhook.listening(launcher.folder / "posts") as hook:
        budgets.take_a_sweep_through_its_budget(
            launcher, launcher.results, hook.url(), lambda: webhook.posts_in(hook.file), "cluster=slurm"
        )
