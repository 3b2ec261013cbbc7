"""A small sweep with a shared first stage, and what must hold for it on any remote back end."""

import json
import os
import subprocess
from contextlib import chdir

from launcher import api
from launcher.clusters.registry import cluster_of
from launcher.config.compose import Collection
from launcher.verbs import control
from launcher.verbs.sweep_writing import write_sweep
from tests.support.waiting import until

TAKES_THE_DATASET = """
import os, pathlib, sys, time
env = os.environ
names = os.listdir(env["LAUNCHER_INPUT_DATASET"])
pathlib.Path(env["LAUNCHER_OUTPUT_DIR"], "seen.txt").write_text(f"{sys.argv[1]} {'dataset.json' in names}")
while sys.argv[1] == "stays":
    time.sleep(0.2)
"""


def written_sweep(launcher, *overrides):
    with chdir(launcher.folder):
        arguments = [*map(str, overrides), "dry_run=true"]
        return write_sweep(arguments, Collection(), ["main.py"], ["-m", *arguments]).target


def with_shared_stage(launcher, values):
    stages = "stages=[data_preparation,custom]", "data_preparation=generic/tiny", "custom.takes=dataset"
    return (*stages, *launcher.script(TAKES_THE_DATASET, "custom"), f"custom.script_args={values}")


def states(sweep):
    """Of each run's last stage; the shared run's first."""
    return [run.stages[-1].state for run in control.status(sweep).runs]


def go_through_the_verbs(launcher, *cluster):
    """Under a cap of one, the second of four points is cancelled as it runs, and the third before its turn."""
    capped = (*with_shared_stage(launcher, "a,stays,c,d"), "sweep.max_parallel=1", "env_vars.MY_TOKEN=x")
    sweep, seen = written_sweep(launcher, *capped, *cluster), []
    _, first, stays, queued, last = sweep.runs
    launcher.cli("submit", sweep.folder, env={"MY_TOKEN": "s3cret"})

    def second_point_runs():
        seen.append(states(sweep))
        return seen[-1][2] == "running"

    until(second_point_runs)
    assert seen[0][1:] == ["pending"] * 4
    assert seen[-1] == ["succeeded", "succeeded", "running", "pending", "pending"]
    assert {state for look in seen for state in look} == {"pending", "running", "succeeded"}
    assert control.status(last).stages[0].reason == "waits for its turn"
    assert "submitted already" in launcher.cli("submit", sweep.folder, env={"MY_TOKEN": "x"}, expect=2).stderr
    control.fetch(last)

    assert control.cancel(queued).state == control.cancel(stays, now=True).state == "cancelled"
    points = json.loads(launcher.cli("wait", sweep.folder, "--json", expect=1).stdout)["points"]
    assert [point["state"] for point in points] == ["succeeded", "cancelled", "cancelled", "succeeded"]
    assert control.status(queued).stages[0].attempts == 0
    launcher.cli("fetch", sweep.folder)
    assert (sweep.shared.folder / "data_preparation/output/dataset.json").exists()
    assert (first.folder / "custom/output/seen.txt").read_text() == "a True"
    return sweep


def clean_up_and_go_on(launcher, sweep):
    """Once the cluster has forgotten the sweep that `go_through_the_verbs` left, the verbs still work."""
    cluster, before = cluster_of(sweep.shared), states(sweep)
    named = [name for run in sweep.runs for name in cluster.leftovers(run)]
    assert len(named) == len(set(named)) > 0
    assert any(sweep.folder.name[-6:] in name for name in named)
    for run in sweep.runs:
        cluster.remove_leftovers(run)
    assert [name for run in sweep.runs for name in cluster.leftovers(run)] == []
    assert states(sweep) == before

    queued, last = sweep.runs[3:]
    for file in ("output/seen.txt", "logs/node-0.log"):
        (last.folder / "custom" / file).unlink()
    launcher.cli("resume", queued.folder, env={"MY_TOKEN": "x"})
    assert "custom succeeded" in launcher.cli("logs", last.folder).stdout
    control.fetch(last)
    assert (last.folder / "custom/output/seen.txt").read_text() == "d True"
    assert api.wait(api.find(queued.folder)).state == "succeeded"


def cancel_a_whole_sweep(launcher, *cluster):
    """It is sent by its own script, and cancelled while the first of its two points runs."""
    points = *launcher.script("import time; time.sleep(600)"), "training_cfg.script_args=a,b"
    sweep = written_sweep(launcher, *points, "training_cfg.run.nodes=1", "sweep.max_parallel=1", *cluster)
    subprocess.run(["bash", sweep.folder / "submit.sh"], check=True)
    until(lambda: states(sweep) == ["running", "pending"])
    stages = [run.stages[0] for run in control.cancel(sweep, now=True).runs]
    assert ([stage.state for stage in stages], stages[1].attempts) == (["cancelled"] * 2, 0)
    return sweep


def rerun_the_last_stage(launcher, run, results):
    """`run` is the folder of a run whose data_preparation is reused. `results` holds the cluster's run folders."""
    new = launcher.launch("rerun", run, "custom.script_args=again", "dry_run=true", env={"MY_TOKEN": "x"})
    launcher.write(new / "data_preparation/large.bin", os.urandom(2 << 20))
    launcher.cli("submit", new, env={"MY_TOKEN": "x"})
    reused, ran = api.wait(api.find(new)).stages
    assert (reused.state, reused.job_id, ran.state) == ("succeeded", None, "succeeded")
    assert not (results / new.name / "data_preparation/large.bin").exists()
    assert "train tokens" in launcher.cli("logs", new, "data_preparation").stdout
    control.fetch(api.find(new))
    assert (new / "custom/output/seen.txt").read_text() == "again True"
    assert (new / "data_preparation/output/dataset.json").exists()
    assert control.cancel(api.find(new)).state == "succeeded"
