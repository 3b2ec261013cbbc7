"""The best point of a sweep, its agreement with the report, and a sweep that has lost a point."""

import json
import math
import re
import shutil

import pytest

from launcher.runs.sweep import Sweep
from launcher.verbs.best_point import best_point
from tests.support.finished_runs import end, trained_sweep
from tests.support.local_verbs import verb
from tests.support.sweeps import written_sweep
from validations.errors import UsageError


def best(sweep):
    """Returns the best point's index and the words, once the report is seen to put that point first."""
    run, why = best_point(sweep)
    verb(sweep.folder, "report", sweep.folder)
    assert (
        re.search(r'<th data-value="(.*?)"', (sweep.folder / "report.html").read_text())[1] == run.folder.name
    )
    return [point.run for point in sweep.points].index(run), why


@pytest.mark.parametrize(
    ("figures", "words"),
    [
        (({"loss": 1, "eval_loss": 3}, {"loss": 2, "eval_loss": 2.5}), "2 by eval_loss of training, 2.5"),
        (({"eval_loss": math.nan}, {"eval_loss": "9"}), "eval_loss of training, 9"),
        (({"eval_loss": 1, "eval_reward": 0.1}, {"eval_loss": 2, "eval_reward": 0.2}), "eval_reward"),
        (
            tuple({"eval_margin": 1, "eval_reward": -n, "eval_accuracy": n} for n in (0.5, 0.6)),
            "eval_accuracy",
        ),
        (({"eval_accuracy": 1, "eval_loss": 2}, {"eval_accuracy": 1, "eval_loss": 1}), "eval_loss"),
        (({"loss": 2}, {"loss": 1}), "measured on the training data"),
        (({"eval_loss": 1, "state": "failed"}, {"eval_loss": 2}), "the only point that succeeded"),
    ],
    ids=["held out", "not finite", "reward", "preferences", "tie", "training loss", "failed"],
)
def test_the_held_out_figure_of_a_succeeded_point_decides(launcher, figures, words):
    index, why = best(trained_sweep(launcher, *figures))
    assert index == 1
    assert words in why


@pytest.mark.parametrize(
    ("figures", "message"),
    [
        (({"eval_loss": 1}, {"loss": 1}), "no held-out figure in common"),
        (({}, {}), "no held-out figure in common"),
        (({"eval_loss": None},) * 2, "not finite in any"),
        (({"state": "failed"},) * 2, "none has succeeded"),
    ],
)
def test_points_that_cannot_be_ranked_are_refused(launcher, figures, message):
    with pytest.raises(UsageError, match=message):
        best_point(trained_sweep(launcher, *figures))


def test_an_evaluation_after_training_decides_and_one_before_it_does_not(launcher):
    stages = "stages=[custom@before,custom,custom@last]"
    sweep = written_sweep(launcher, stages, *launcher.script("", "custom"), "env_vars.N=0,1")
    with pytest.raises(UsageError, match="2 of its 2 points have not ended"):
        best_point(sweep)
    for number, point in enumerate(sweep.points):
        end(point.run.folder / "before", results={"accuracy": 1 - number})
        end(point.run.folder / "custom", loss=1, eval_loss=2 - number)
        end(point.run.folder / "last")
    assert best(sweep) == (1, "the best of 2 by eval_loss of custom, 1")
    for number, point in enumerate(sweep.points):
        end(point.run.folder / "last", results={"quiz/acc_stderr": number, "quiz/acc": 0.5 - number / 4})
    assert best(sweep) == (0, "the best of 2 by quiz/acc of last, 0.5")


def test_a_removed_point_is_shown_as_removed_and_the_rest_go_on(launcher):
    sweep = trained_sweep(launcher, {"eval_loss": 3}, {"eval_loss": 1}, {"eval_loss": 2})
    shutil.rmtree(gone := sweep.points[1].run.folder)

    def shown(name, *more):
        return verb(launcher.folder, name, sweep.folder, *more)

    assert re.search(rf"{gone.name} +1 +removed", shown("status"))
    assert "succeeded (2 succeeded, 1 removed)" in shown("wait")
    points = json.loads(shown("cancel", "--json"))["points"]
    assert [point["state"] for point in points] == ["succeeded", "removed", "succeeded"]
    assert len(json.loads(shown("compare", "--json"))["runs"]) == len(shown("fetch").splitlines()) == 2
    assert best(Sweep.open(sweep.folder)) == (1, "the best of 2 by eval_loss of training, 2")
    assert "3 points: 2 succeeded, 1 removed" in (sweep.folder / "report.html").read_text()
    for point in sweep.points[::2]:
        shutil.rmtree(point.run.folder)
    assert "have been removed" in verb(launcher.folder, "status", sweep.folder, expect=2)
