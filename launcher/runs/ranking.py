"""Finds the figures that say how good a run's model is, and orders runs by them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from launcher.agent.records import State
from launcher.runs.headline import REWARDS, rank
from launcher.runs.status import RunStatus, StageStatus

_HIGHER_IS_BETTER = {
    **dict.fromkeys(("reward", "accuracy", "acc", "acc_norm", "exact_match", "pass@1", "f1", "mcc"), True),
    **dict.fromkeys(("rougeL", "bleu", "chrf"), True),
    **dict.fromkeys(("loss", "perplexity", "word_perplexity", "bits_per_byte", "mse", "wer"), False),
    "pearson": True,
}
"""These are the figures whose direction is known, the most telling first."""
_VALIDATION = ("eval_", "val_")

Scores = Mapping["Measure", float | None]
"""The most telling measure comes first. None stands for a value that is not finite."""


@dataclass(frozen=True)
class Measure:
    stage: str
    name: str
    is_held_out: bool

    @property
    def higher_is_better(self) -> bool:
        return _HIGHER_IS_BETTER[_kind(self.name)]

    def __str__(self) -> str:
        return f"{self.name} of {self.stage}"


def _kind(name: str) -> str:
    """Returns `acc` for `eval_acc`, and for the harness's `task/acc,filter`."""
    name = name.rpartition("/")[2].partition(",")[0]
    return next((name.removeprefix(prefix) for prefix in _VALIDATION if name.startswith(prefix)), name)


def number_of(value: object) -> float | None:
    """Returns the value if it is a finite number. A script may write one as text."""
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            return float(value) if math.isfinite(float(value)) else None
    return None


def scores_of(status: RunStatus) -> Scores:
    """Returns the measures of the last stage that trained, and before them those of the evaluations after it."""
    scores: dict[Measure, float | None] = {}
    for stage in reversed(status.stages):
        scores |= _known(stage, stage.results or {}, is_held_out=True)
        logged = dict(_logged(stage))
        scores |= {measure: value for measure, value in logged.items() if measure not in scores}
        # What was measured before this stage says nothing about the model that it made.
        if not all(measure.is_held_out for measure in logged):
            break
    return dict(sorted(scores.items(), key=lambda score: not score[0].is_held_out))


def _logged(stage: StageStatus) -> Iterator[tuple[Measure, float | None]]:
    # An evaluation logs its results too, under the names that a trainer has for its own figures.
    logged = {name: value for name, value in stage.metrics.items() if name not in (stage.results or ())}
    rewards = [name for name in REWARDS if name in logged and rank(name, logged) < len(REWARDS)]
    # The loss of reinforcement learning does not fall as the model gets better.
    names = rewards or [name for name in logged if name not in REWARDS]
    yield from _known(stage, {n: logged[n] for n in names if n.startswith(_VALIDATION)}, True).items()
    yield from _known(stage, {n: logged[n] for n in names if n in ("reward", "loss")}, False).items()


def _known(stage: StageStatus, figures: Mapping[str, object], is_held_out: bool) -> Scores:
    return {
        Measure(stage.name, name, is_held_out): number_of(figures[name])
        for kind in _HIGHER_IS_BETTER
        for name in figures
        if _kind(name) == kind
    }


@dataclass(frozen=True)
class Ranking:
    """Orders runs by the measures that all the succeeded ones have, or while there is none, all that have any."""

    measures: Sequence[Measure]
    """The first decides, and the others break ties. They are all held out, or none is."""
    scores: Sequence[Scores]
    succeeded: Sequence[bool]

    @classmethod
    def of(cls, statuses: Sequence[RunStatus]) -> "Ranking":
        scores = [scores_of(status) for status in statuses]
        succeeded = [status.state is State.SUCCEEDED for status in statuses]
        judged = [each for each, done in zip(scores, succeeded, strict=True) if done]
        judged = judged or [each for each in scores if each]
        is_held_out = any(measure.is_held_out for each in judged for measure in each)
        common = [
            measure
            for measure in (judged[0] if judged else ())
            if measure.is_held_out == is_held_out and all(measure in each for each in judged)
        ]
        # A measure on which all tie decides nothing, such as an exact match that is 0 throughout.
        common.sort(key=lambda measure: len({each[measure] for each in judged}) == 1)
        return cls(common, scores, succeeded)

    def key(self, index: int) -> tuple[float, ...]:
        """Returns what sorts the better run first. Any that has succeeded goes before any that has not."""
        values = ((measure, self.scores[index].get(measure)) for measure in self.measures)
        signed = (math.inf if v is None else -v if m.higher_is_better else v for m, v in values)
        return (not self.succeeded[index], *signed)

    @property
    def order(self) -> list[int]:
        """Returns the runs' indices, the best first."""
        return sorted(range(len(self.scores)), key=self.key)
