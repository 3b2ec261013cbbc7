"""`cancel` loses no work, unless it is told to hurry, and waits for no program that has nothing to save."""

import json
import os
import signal

import pytest

from launcher import api
from tests.support.faults import SAVES_WHEN_ASKED, Victim, submitted
from tests.support.waiting import until

CLUSTERS = ["local", pytest.param("slurm", marks=pytest.mark.cluster)]
FOR_EVER = "cluster.grace_period=10h"
"""A test whose `cancel` waited for this would never end."""
CHAIN = "stages=[custom,conversion]", "conversion=generic/tiny", "custom.makes=[model]"
BEATS = 'pathlib.Path(os.environ["LAUNCHER_HEARTBEAT_FILE"]).touch()'
DEAF = """
import os, pathlib, time
{first}
while True:
    {each}
    print("working")
    time.sleep(0.1)
"""


@pytest.fixture
def cluster(request, monkeypatch):
    if request.param == "slurm":
        # A fixture that is asked for within a test loses its variables when that test ends.
        monkeypatch.setenv("SLURM_CONF", str(request.getfixturevalue("slurm").folder / "slurm.conf"))
    return f"cluster={request.param}"


@pytest.mark.parametrize("cluster", CLUSTERS, indirect=True)
def test_cancel_takes_a_last_checkpoint_and_starts_nothing_more(launcher, cluster):
    script = *launcher.script(SAVES_WHEN_ASKED, "custom"), "custom.run.nodes=2"
    with submitted(launcher, *CHAIN, *script, cluster, stage="custom") as (run, victim):
        victim.until(victim.steps)
        api.cancel(run)
        first, second = api.wait(run).stages
    assert victim.saved_steps() == [victim.steps()[-1]["step"]] == [first.history[0]["checkpoint"]]
    assert [(stage.state, stage.attempts) for stage in (first, second)] == [
        ("cancelled", 1),
        ("cancelled", 0),
    ]
    assert victim.processes() == []


@pytest.mark.slow
@pytest.mark.parametrize("cluster", CLUSTERS, indirect=True)
def test_now_cuts_the_wait_for_a_checkpoint_short(launcher, cluster):
    with submitted(launcher, *launcher.script(SAVES_WHEN_ASKED), cluster, FOR_EVER) as (run, victim):
        (run.folder / "slow-disk").touch()
        victim.until(victim.steps)
        patient = launcher.start("cancel", run.folder)
        victim.until(lambda: "taking a last checkpoint" in api.status(run).stages[0].reason)
        launcher.cli("cancel", run.folder, "--now")
        assert (patient.wait(), api.wait(run).state) == (0, "cancelled")
    assert victim.saved_steps() == []


def test_now_asks_for_no_checkpoint(launcher):
    with submitted(launcher, *launcher.script(SAVES_WHEN_ASKED)) as (run, victim):
        victim.until(victim.steps)
        assert api.cancel(run, now=True).state == "cancelled"
    assert victim.saved_steps() == []


@pytest.mark.slow
def test_a_checkpoint_that_never_ends_is_given_up_after_the_grace_period(launcher):
    with submitted(launcher, *launcher.script(SAVES_WHEN_ASKED), "cluster.grace_period=1s") as (run, victim):
        (run.folder / "slow-disk").touch()
        victim.until(victim.steps)
        assert api.cancel(run).state == "cancelled"
    assert victim.processes() == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "each"),
    [
        ("", ""),
        ("", BEATS),
        (f'{BEATS}; pathlib.Path(os.environ["LAUNCHER_HEEDS_STOP_FILE"]).write_text("0")', ""),
    ],
    ids=["no heartbeats", "goes on beating", "has nothing to save"],
)
def test_a_program_that_does_not_heed_the_stop_file_is_not_waited_for(launcher, first, each):
    with submitted(launcher, *launcher.script(DEAF.format(first=first, each=each)), FOR_EVER) as (
        run,
        victim,
    ):
        victim.until(lambda: "working" in victim.log())
        assert api.cancel(run).state == "cancelled"
    assert victim.processes() == []


@pytest.mark.slow
@pytest.mark.parametrize("twice", [False, True], ids=["once", "twice"])
def test_ctrl_c_takes_a_last_checkpoint_and_a_second_one_does_without(launcher, twice):
    process = launcher.start(*launcher.script(SAVES_WHEN_ASKED), "json=true", start_new_session=True)
    run = api.find(json.loads(process.stdout.readline())["run_dir"])
    victim = Victim(run.folder / "training")
    if twice:
        (run.folder / "slow-disk").touch()
    victim.until(victim.steps)
    os.killpg(process.pid, signal.SIGINT)
    if twice:
        until(lambda: "taking a last checkpoint" in api.status(run).stages[0].reason)
        os.killpg(process.pid, signal.SIGINT)
    assert (process.wait(), api.status(run).state) == (130, "cancelled")
    assert victim.saved_steps() == ([] if twice else [victim.steps()[-1]["step"]])


@pytest.mark.slow
def test_a_recipe_that_saves_rarely_keeps_every_step_through_cancel(launcher):
    rarely = "recipes.exp_manager.checkpoint_callback_params.every_n_train_steps=100000"
    steps = "recipes.trainer.max_steps=100000", "recipes.trainer.log_every_n_steps=1"
    with submitted(launcher, "recipes=tiny/pretrain", rarely, *steps) as (run, victim):
        victim.until(lambda: len(victim.steps()) > 2)
        assert json.loads(launcher.cli("cancel", run.folder, "--json").stdout)["state"] == "cancelled"
    assert victim.saved_steps() == [victim.steps()[-1]["step"]]
