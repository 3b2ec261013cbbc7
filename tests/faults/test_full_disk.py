"""A stage that has a checkpoint waits for room on a disk that others have filled, and then goes on by itself."""

import pytest

from launcher import api
from tests.support.faults import STEPPER, filled, small_disk, submitted

pytestmark = pytest.mark.cluster


@pytest.fixture
def disk():
    with small_disk() as folder:
        yield folder


def test_it_goes_on_once_there_is_room(launcher, disk):
    with submitted(launcher, *launcher.script(STEPPER), f"base_results_dir={disk}") as (run, victim):
        victim.at_work(1)
        with filled(disk):
            victim.until(lambda: "for room" in api.status(run).stages[0].reason)
        victim.at_work(2)
        victim.finish()
        (stage,) = api.wait(run).stages
        assert victim.steps(2)[0]["step"] == stage.history[0]["checkpoint"] + 1
    assert (stage.state, victim.outcomes) == ("succeeded", ["failed", "succeeded"])
    assert [event["kind"] for event in stage.events] == ["disk_full"]


def test_it_fails_if_there_is_none_within_the_hang_timeout(launcher, disk):
    job = *launcher.script(STEPPER), f"base_results_dir={disk}", "hang_timeout=5s"
    with submitted(launcher, *job) as (run, victim):
        victim.at_work(1)
        with filled(disk):
            (stage,) = api.wait(run).stages
    assert (stage.state, stage.cause, stage.gave_up) == ("failed", "disk_full", "it stayed so for 5 seconds")
