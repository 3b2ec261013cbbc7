"""Faults and warnings on this machine, against scripts that import no torch."""

import os
import signal

import pytest

from launcher import api
from launcher.agent import process_tree
from launcher.cli.status_view import describe_status
from tests.support.faults import STEPPER, outcome, submitted
from tests.support.waiting import until

TWO_NODES = "training_cfg.run.nodes=2"
HANGS_ONCE = """
import os, pathlib, time
def waits_for_ever():
    {before}
    time.sleep(600)
if os.environ["LAUNCHER_ATTEMPT"] == "1":
    waits_for_ever()
"""
BEAT = 'pathlib.Path(os.environ["LAUNCHER_HEARTBEAT_FILE"]).touch()'


def test_warnings_lose_no_step_and_use_up_no_restart(launcher):
    with submitted(launcher, *launcher.script(STEPPER), TWO_NODES, "max_restarts=0") as (run, victim):
        for attempt in (1, 2):
            victim.at_work(attempt)
            os.kill(victim.until(lambda: len(victim.ranks()) == 2 and victim.agent_of(1)), signal.SIGUSR1)
        victim.at_work(3)
        victim.finish()
        status = api.wait(run)
    assert (victim.outcomes, victim.steps_redone()) == (["interrupted", "interrupted", "succeeded"], 0)
    assert 0 < status.stages[0].useful_share < 1
    assert "time is nearly up, and saved its work" in describe_status(run, status)


def test_a_killed_agent_is_replaced_and_its_orphans_are_ended(launcher):
    with submitted(launcher, *launcher.script(STEPPER)) as (run, victim):
        victim.at_work(1)
        os.kill(victim.agent_of(0), signal.SIGKILL)
        victim.at_work(2)
        assert victim.processes(1) == []
        victim.finish()
        api.wait(run)
    assert victim.outcomes == ["lost", "succeeded"]


def test_status_and_cancel_find_the_agents_of_a_killed_submit_script(launcher):
    with submitted(launcher, *launcher.script(STEPPER)) as (run, victim):
        victim.at_work(1)
        script = int(run.job_id("training"))
        os.kill(script, signal.SIGKILL)
        until(lambda: not process_tree.command_line(script))
        assert api.status(run).state == "running"
        assert api.cancel(run).state == "cancelled"
    assert victim.processes() == []


@pytest.mark.parametrize(
    "before", [BEAT, "pass", "os.kill(os.getpid(), 19)"], ids=["heartbeats", "no heartbeats", "stopped"]
)
@pytest.mark.slow
def test_a_hang_is_restarted_with_its_stack_in_the_log(launcher, before):
    with submitted(launcher, *launcher.script(HANGS_ONCE.format(before=before)), "hang_timeout=2s") as (
        run,
        victim,
    ):
        stage = api.wait(run).stages[0]
    assert [attempt["reason"] for attempt in stage.history] == ["made no progress for 2 seconds", ""]
    assert "in waits_for_ever" in victim.log()


SLOW_TO_EXIT = """
import os, pathlib, time
failed = pathlib.Path(os.environ["LAUNCHER_RUN_DIR"], "failed")
if os.environ["NODE_RANK"] == "0":
    print("OSError: [Errno 28] No space left on device", flush=True)
    failed.touch()
    time.sleep(600)
while not failed.exists():
    time.sleep(0.02)
raise ConnectionResetError("Connection reset by peer")
"""


def test_the_cause_is_that_of_a_node_that_failed_first_but_had_not_exited(launcher):
    stage = outcome(launcher, *launcher.script(SLOW_TO_EXIT), TWO_NODES)
    assert (stage.cause, stage.reason) == ("disk_full", "node 0: OSError: [Errno 28] No space left on device")


def test_a_long_post_script_is_no_hang(launcher):
    script = launcher.script(f"import os, pathlib\n{BEAT}")
    stage = outcome(
        launcher, *script, "hang_timeout=2s", "post_script=for i in 1 2 3 4 5 6; do echo; sleep 0.5; done"
    )
    assert (stage.state, stage.attempts) == ("succeeded", 1)


def test_what_cannot_succeed_is_tried_once_and_gets_a_cure(launcher):
    with submitted(launcher, *launcher.script("import no_such_package")) as (run, _):
        status = api.wait(run)
    assert (status.stages[0].attempts, status.stages[0].cause) == (1, "missing_package")
    assert all(
        words in describe_status(run, status) for words in ("Cure: Add it to `requirements`", "resume")
    )


def test_a_script_that_saves_on_the_signal_and_exits_has_not_finished(launcher):
    forgetful = STEPPER.replace('pathlib.Path(env["LAUNCHER_PAUSED_FILE"]).touch()', "pass")
    with submitted(launcher, *launcher.script(forgetful)) as (_, victim):
        victim.at_work(1)
        os.kill(victim.agent_of(0), signal.SIGUSR1)
        victim.at_work(2)
    assert victim.outcomes[0] == "interrupted"


def test_a_shell_script_can_trap_the_warning_and_stops_if_it_saves_nothing(launcher):
    text = """trap 'touch "$LAUNCHER_PAUSED_FILE"; exit' USR1; echo ready $$; while sleep 0.1; do :; done"""
    with submitted(launcher, f"training_cfg.entry_script={launcher.write('code/a.sh', text)}") as (
        run,
        victim,
    ):
        victim.until(lambda: "ready" in victim.log())
        (agent,) = process_tree.descendants(int(run.job_id("training")))[:1]
        os.kill(agent, signal.SIGUSR1)
        stage = api.wait(run).stages[0]
    assert (stage.state, stage.attempts, stage.gave_up) == ("failed", 1, "a whole job saved no progress")
    assert stage.cause == "time_limit"
