"""How long a stage is said to have taken."""

from launcher.agent.records import State
from launcher.runs.status import StageStatus


def test_the_wait_for_a_resume_does_not_count():
    history = [{"started": 105, "ended": 160}, {"started": 5000, "ended": 5040}]
    assert StageStatus("training", State.SUCCEEDED, started=100, ended=5040, history=history).seconds == 100
