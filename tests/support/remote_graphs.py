"""What must hold for `schedule=graph` on a back end where the run's own job or pod gives out the turns."""

from launcher import api
from launcher.runs.run import Run
from tests.support.faults import SAVES_WHEN_ASKED, Victim
from tests.support.waiting import until

# These names differ only in their underscores, or are that of Kubernetes' own Job.
LEFT, RIGHT, LAST = "side_a", "side__a", "sequencer"

MEETS_THE_OTHER = f"""
import os, pathlib, time
run, stage = pathlib.Path(os.environ["LAUNCHER_RUN_DIR"]), pathlib.Path(os.environ["LAUNCHER_STAGE_DIR"])
(stage / "began").touch()
while not all((run / name).exists() for name in ("{LEFT}/began", "{RIGHT}/began", "go")):
    time.sleep(0.1)
while stage.name == "{RIGHT}" and not (run / "go on").exists():
    time.sleep(0.1)
"""


def diamond(launcher, script):
    stages = f"stages=[custom@{LEFT},custom@{RIGHT},custom@{LAST}]"
    return stages, *launcher.script(script, "custom"), f"{LAST}.needs=[{LEFT},{RIGHT}]", "schedule=graph"


def states(run):
    return [stage.state for stage in api.status(Run.open(run)).stages]


def two_overlap_and_the_third_waits(launcher, results, *cluster, meanwhile=lambda run: None):
    """`results` is where the cluster's run folders are. `meanwhile` is called when only one of the two has ended."""
    run = launcher.launch(*diamond(launcher, MEETS_THE_OTHER), "dependency=afterok", *cluster)
    until(lambda: states(run) == ["running", "running", "pending"])
    until((results / run.name / LEFT / "began").exists)
    (results / run.name / "go").touch()
    until(lambda: states(run) == ["succeeded", "running", "pending"])
    meanwhile(run)
    (results / run.name / "go on").touch()

    left, right, last = api.wait(Run.open(run)).stages
    assert [left.state, right.state, last.state] == ["succeeded"] * 3
    assert max(left.started, right.started) < min(left.ended, right.ended)
    assert last.started > max(left.ended, right.ended)
    return run


def cancel_lets_both_save(launcher, results, *cluster):
    run = launcher.launch(*diamond(launcher, SAVES_WHEN_ASKED), *cluster)
    victims = [Victim(results / run.name / stage) for stage in (LEFT, RIGHT)]
    until(lambda: all(victim.steps() for victim in victims))
    stages = api.cancel(Run.open(run)).stages
    assert [(stage.state, stage.attempts) for stage in stages] == [*[("cancelled", 1)] * 2, ("cancelled", 0)]
    for victim in victims:
        assert victim.saved_steps() == [victim.steps()[-1]["step"]]
