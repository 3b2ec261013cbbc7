"""A small sweep with a shared first stage, and what must hold for it on any remote back end."""

import json
from contextlib import chdir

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
    """Of three points under a cap of one, the first succeeds, and the sweep is cancelled during the second."""
    sweep = written_sweep(
        launcher, *with_shared_stage(launcher, "a,stays,c"), "sweep.max_parallel=1", *cluster
    )
    feeder, seen = launcher.start("submit", sweep.folder), []

    def second_point_runs():
        seen.append(states(sweep))
        assert feeder.poll() is None, feeder.communicate()
        return seen[-1][2] == "running"

    until(second_point_runs)
    assert seen[-1] == ["succeeded", "succeeded", "running", "pending"]
    assert {state for look in seen for state in look} == {"pending", "running", "succeeded"}
    waiter = launcher.start("wait", sweep.folder, "--json")
    launcher.cli("cancel", sweep.folder)
    assert (feeder.wait(), waiter.wait()) == (0, 1)
    points = json.loads(waiter.stdout.read())["points"]
    assert [point["state"] for point in points] == ["succeeded", "cancelled", "cancelled"]
    assert not sweep.points[2].run.job_ids()

    launcher.cli("fetch", sweep.folder)
    assert (sweep.shared.folder / "data_preparation/output/dataset.json").exists()
    assert (sweep.points[0].run.folder / "custom/output/seen.txt").read_text() == "a True"
    return sweep
