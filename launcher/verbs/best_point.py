"""Picks the point of a sweep that did best on its held-out figure."""

from collections.abc import Sequence

from launcher.runs.ranking import Ranking
from launcher.runs.run import Run
from launcher.runs.status import RunStatus
from launcher.runs.sweep import Sweep
from launcher.verbs import control
from validations.errors import UsageError

_NAME_ONE = "name a point by its folder, which `status` lists"


def best_point(sweep: Sweep) -> tuple[Run, str]:
    """Returns that point's run, and words that say why, such as `the best of 4 by eval_loss of training, 5.21`.

    Show the words: where nothing was held out, they say that training's own figure has decided.
    """
    ranking = final_ranking(sweep, control.statuses([point.run for point in sweep.points], in_full=True))
    return sweep.points[ranking.order[0]].run, why_best(ranking)


def final_ranking(sweep: Sweep, points: Sequence[RunStatus]) -> Ranking:
    """Ranks the points by their statuses, or raises UsageError if there is no best one, or none yet."""
    name, ranking = sweep.folder.name, Ranking.of(points)
    if going := sum(not point.state.is_over for point in points):
        raise UsageError(
            f"{name} has no best point yet: {going} of its {len(points)} points have not ended. "
            f"Use `wait` or `cancel` first, or {_NAME_ONE}."
        )
    if not any(ranking.succeeded):
        raise UsageError(f"{name} has no best point: none has succeeded. Resume one, or {_NAME_ONE}.")
    if sum(ranking.succeeded) == 1:
        return ranking
    if not ranking.measures:
        raise UsageError(
            f"the points of {name} cannot be ranked: they have no held-out figure in common, such as eval_loss "
            f"or an evaluation's accuracy. Give them one, or {_NAME_ONE}."
        )
    if ranking.scores[ranking.order[0]][ranking.measures[0]] is None:
        raise UsageError(
            f"the points of {name} cannot be ranked: {ranking.measures[0]} is not finite in any. "
            f"Launch it with other values, or {_NAME_ONE}."
        )
    return ranking


def why_best(ranking: Ranking) -> str:
    count, best = sum(ranking.succeeded), ranking.order[0]
    if count == 1:
        return "the only point that succeeded"
    measure, ties = ranking.measures[0], list(map(ranking.key, ranking.order)).count(ranking.key(best))
    words = f"the best of {count} by {measure}, {ranking.scores[best][measure]:.4g}"
    if ties > 1:
        words += f" (the first of {ties} that tie)"
    if not measure.is_held_out:
        words += "; that is measured on the training data, since no point has a held-out figure"
    return words
