"""`local` and a real Slurm cluster carry out the same graphs."""

import json
import signal
import subprocess
from itertools import count
from pathlib import Path

import pytest

from launcher import api
from launcher.bootstrap.local.devices import Devices
from launcher.runs.run import list_runs
from tests.faults.test_broken_submissions import jobs_of, wrapped
from tests.support import awkward
from tests.support.gated_stages import gated_stages, let_fail, let_succeed, stages_of, states_of, until_begun
from tests.support.sweeps import written_sweep
from tests.support.waiting import until

JOIN = {"a": "", "b": "", "c": "a,b"}
NOTES_ITS_GPUS = """
echo -n "$CUDA_VISIBLE_DEVICES" >"$LAUNCHER_OUTPUT_DIR/gpus"
touch "$LAUNCHER_STAGE_DIR/began-1"
until [[ -e $GATES/${LAUNCHER_STAGE_DIR##*/} ]]; do sleep 0.05; done
"""


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.cluster) for name in ("local", "slurm")])
def cluster(request, slurm):
    return f"cluster={request.param}"


@pytest.fixture(autouse=True)
def nothing_left_running(launcher):
    yield
    for run in list_runs(launcher.results):
        if run.job_ids():
            api.cancel(run, now=True)


def submit(folder):
    return api.submit(api.find(folder)).folder


def test_two_stages_overlap_and_a_third_waits_for_both_after_the_launcher_has_gone(launcher, cluster):
    graph = (*gated_stages(launcher, **JOIN), "a.run.nodes=2", "b.run.nodes=2")
    process = launcher.start(cluster, *graph, "json=true")
    run = Path(json.loads(process.stdout.readline())["run_dir"])
    process.kill()  # on `local` it would stay to watch
    process.wait()
    until_begun(run, "a", "b")
    assert states_of(run) == "running running pending"
    let_succeed(launcher, "b", "c")
    until(lambda: stages_of(run)["b"].state.is_over)
    assert states_of(run) == "running succeeded pending"
    let_succeed(launcher, "a")
    a, b, c = api.wait(api.find(run)).stages
    assert (c.state, max(a.started, b.started) < b.ended < a.ended < c.started) == ("succeeded", True)


def test_afterok_skips_only_what_depends_on_the_failure_and_resume_runs_the_rest(launcher, cluster):
    graph = gated_stages(launcher, a="", b="", c="a", d="b", e="c,d")
    let_fail(launcher, "a")
    let_succeed(launcher, "c", "d", "e")
    run = submit(launcher.dry_run(cluster, *graph, "dependency=afterok"))
    until(lambda: states_of(run) == "failed running skipped pending skipped")
    let_succeed(launcher, "b")
    api.wait(api.find(run))
    assert states_of(run) == "failed succeeded skipped succeeded skipped"
    assert stages_of(run)["e"].reason == "a did not succeed, and dependency=afterok"

    (launcher.folder / "gates/a").rmdir()
    let_succeed(launcher, "a")
    ended = api.wait(api.resume(api.find(run)))
    assert (ended.state, [stage.attempts for stage in ended.stages]) == ("succeeded", [2, 1, 1, 1, 1])


def test_cancel_gives_every_running_stage_its_last_checkpoint(launcher, cluster):
    run = submit(launcher.dry_run(cluster, *gated_stages(launcher, **JOIN)))
    until_begun(run, "a", "b")
    api.cancel(api.find(run))
    assert [stage.state for stage in api.wait(api.find(run)).stages] == ["cancelled"] * 3
    assert sorted(work.parts[-4] for work in run.glob("*/checkpoints/*/work")) == ["a", "b"]


def test_a_reused_stage_in_the_middle_takes_no_job_and_every_verb_says_so(launcher, cluster):
    let_succeed(launcher, *JOIN)
    first = submit(launcher.dry_run(cluster, *gated_stages(launcher, **JOIN), "b.run.reusable=true"))
    api.wait(api.find(first))
    planned = launcher.cli("rerun", first, "--dry-run", "--json")
    run = first.with_name(json.loads(planned.stdout)["run_id"])
    note = f"reused from results/{first.name}"
    assert (note in planned.stderr, "| o  b  reused" in planned.stderr) == (True, True)
    assert (api.status(api.find(run)).state, (run / "b/job.sbatch").exists()) == ("pending", False)

    submit(run)
    assert f"b: succeeded, {note}" in launcher.cli("wait", run).stdout
    assert [
        (stage["state"], stage["reused_from"], stage["attempts"], bool(stage["job_id"]))
        for stage in launcher.status(run)["stages"]
    ] == [("succeeded", None, 1, True), ("succeeded", str(first), 0, False), ("succeeded", None, 1, True)]
    assert note in launcher.cli("logs", run, "b").stderr
    assert note in launcher.cli("cancel", run).stdout


@pytest.mark.slow
def test_stages_on_this_machine_never_share_a_gpu(launcher, monkeypatch):
    """The machine has four GPUs by the word of a stand-in for nvidia-smi, and the run may use three of them."""
    lists_four = "#!/bin/sh\nfor n in 0 1 2 3; do echo $n, GPU-$n, NVIDIA H100, 81559; done"
    launcher.write("bin/nvidia-smi", lists_four).chmod(0o755)
    monkeypatch.setenv("PATH", str(launcher.folder / "bin"), prepend=":")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1,2")
    sizes = (f"{name}.run.ntasks_per_node={gpus}" for name, gpus in zip("abcd", (2, 2, 1, 1), strict=True))
    script = f"custom.entry_script={launcher.write('shell/a.sh', NOTES_ITS_GPUS)}", "~custom.launcher"
    run = submit(launcher.dry_run(*gated_stages(launcher, a="", b="", c="", d="a,b,c"), *script, *sizes))
    until_begun(run, "a", "c")
    waiting = stages_of(run)["b"]
    assert (waiting.state, waiting.reason) == ("pending", "waits for devices that another stage holds")
    let_succeed(launcher, "a")
    until_begun(run, "b")
    let_succeed(launcher, "b", "c", "d")
    assert api.wait(api.find(run)).state == "succeeded"
    assert [(run / name / "output/gpus").read_text() for name in "abcd"] == ["3,1", "3,1", "2", "3,1,2"]


@pytest.mark.parametrize(
    ("listing", "given"),
    [
        ("echo 0; echo 1", [{"CUDA_VISIBLE_DEVICES": "0"}, {"CUDA_VISIBLE_DEVICES": "1"}]),
        ("exit 9", [{}, None]),
    ],
)
def test_stages_take_turns_on_gpus_that_cannot_be_listed(launcher, monkeypatch, listing, given):
    launcher.write("bin/nvidia-smi", f"#!/bin/sh\n{listing}").chmod(0o755)
    monkeypatch.setenv("PATH", str(launcher.folder / "bin"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    devices = Devices()
    assert [devices.take("a", "1"), devices.take("b", "1")] == given
    assert (devices.take("c", "all"), devices.take("on_cpus", "0")) == (None, {})


@pytest.mark.parametrize(
    ("overrides", "devices"),
    [
        (["instance_type=h100x8"], "2"),
        (["instance_type=h100x8", "schedule=chain"], "all"),
        (["instance_type=h100x8", "env_vars.CUDA_VISIBLE_DEVICES='0,1'"], "all"),
        (["instance_type=trn1.32xlarge"], "all"),
        (["instance_type=cpu"], "0"),
    ],
)
def test_a_stage_here_has_all_devices_unless_they_can_be_shared_out(launcher, overrides, devices):
    two_processes = "custom.launcher=torchrun", "custom.run.ntasks_per_node=2"
    run = launcher.dry_run(*gated_stages(launcher, **JOIN), *two_processes, *overrides)
    assert f"    a 1 {devices} ''\n" in (run / "submit.sh").read_text()


@pytest.mark.cluster
def test_after_holds_back_every_root_and_a_requeued_root_holds_back_the_join(launcher, slurm):
    earlier = slurm.run("sbatch", "--parsable", "--hold", "--output=/dev/null", "--wrap=true")
    run = submit(launcher.dry_run("cluster=slurm", *gated_stages(launcher, **JOIN), f"after={earlier}"))
    a, b, c = (stage.job_id for stage in stages_of(run).values())
    assert all(f"Dependency=afterany:{earlier}(unfulfilled)\n" in slurm.job(root) for root in (a, b))
    let_succeed(launcher, "b", "c")
    slurm.run("scontrol", "release", earlier)
    until_begun(run, "a")
    slurm.run("scancel", "--batch", "--signal=USR1", a)
    until(lambda: states_of(run) == "pending succeeded pending")
    assert f"afterany:{a}(unfulfilled)" in slurm.job(c)
    let_succeed(launcher, "a")
    slurm.run("scontrol", "update", f"JobId={a}", "StartTime=now")
    first, _, last = api.wait(api.find(run)).stages
    assert (first.attempts, last.state, first.ended < last.started) == (2, "succeeded", True)


@pytest.mark.cluster
def test_no_root_starts_if_a_later_job_is_refused(launcher, slurm):
    env = wrapped(launcher, '[[ $* == *--parsable*c/job.sbatch ]] && { echo "too many" >&2; exit 1; }; real')
    run = api.find(launcher.dry_run("cluster=slurm", *gated_stages(launcher, **JOIN)))
    done = subprocess.run([run.folder / "submit.sh"], env=env, capture_output=True, text=True)
    assert (done.returncode, "too many" in done.stderr) == (3, True)
    jobs = slurm.run("squeue", "--states=all", "--format=%j %T %N").splitlines()
    assert [job.split()[1:] for job in jobs if run.folder.name in job] == [["CANCELLED"]] * 2


@pytest.mark.cluster
@pytest.mark.campaign
def test_a_graph_whose_submission_is_killed_after_any_call_runs_each_stage_once(launcher, slurm):
    let_succeed(launcher, *JOIN)
    for point in count(1):
        run = api.find(launcher.dry_run("cluster=slurm", *gated_stages(launcher, **JOIN)))
        env = wrapped(launcher, f"real; status=$?; ((call != {point})) || kill -9 0; exit $status")
        cut = subprocess.run([run.folder / "submit.sh"], env=env, start_new_session=True, capture_output=True)
        if not cut.returncode:
            break
        assert cut.returncode == -signal.SIGKILL
        assert api.wait(api.submit(run)).state == "succeeded"
        assert len(jobs_of(slurm, run)) == 3
    assert point > 12


@pytest.mark.cluster
def test_a_sweeps_arrays_follow_the_graph_and_each_points_own_dependency(launcher, slurm):
    graph = gated_stages(launcher, a="", b="", c="a", d="b")
    sweep = written_sweep(launcher, "cluster=slurm", *graph, "dependency=afterany,afterok")
    awkward.shellcheck(sweep.folder, sweep.folder / "arrays")
    api.submit(sweep)
    for run in sweep.runs:
        until_begun(run.folder, "a", "b")
    let_fail(launcher, "a")
    let_succeed(launcher, "b", "c", "d")
    api.wait(sweep)
    assert [states_of(run.folder) for run in sweep.runs] == [
        "failed succeeded succeeded succeeded",
        "failed succeeded skipped succeeded",
    ]


@pytest.mark.cluster
def test_a_capped_sweep_whose_points_wait_for_different_jobs_needs_no_launcher(launcher, slurm):
    held = [
        slurm.run("sbatch", "--parsable", "--hold", "--output=/dev/null", "--wrap=true") for _ in range(2)
    ]
    varied = f"after={','.join(held)}", "sweep.max_parallel=1"
    sweep = written_sweep(launcher, "cluster=slurm", *gated_stages(launcher, a=""), *varied)
    api.submit(sweep)
    for run, job in zip(sweep.runs, held, strict=True):
        assert f"afterany:{job}(unfulfilled)" in slurm.job(run.job_id("a"))
    let_succeed(launcher, "a")
    slurm.run("scontrol", "release", ",".join(held))
    assert api.wait(sweep).state == "succeeded"
