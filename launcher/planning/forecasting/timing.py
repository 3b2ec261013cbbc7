"""Says how long a stage's steps take, and its start and end: from earlier runs, or else from its arithmetic."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from launcher.hardware.links import bytes_a_second
from launcher.plan import Job
from launcher.planning.forecasting.history import BETWEEN_STARTS, MOST_COMPARED, Measured, named, spanning
from launcher.planning.forecasting.steps import UNSEEN_LENGTH, Batch
from launcher.settings.kinds import Device
from validations.flops import peak_flops
from validations.forecast import Range, Work
from validations.speed import Step

_LIKE_SIZE = 3
"""A model is like another whose parameters are within this factor."""
_NEARLY_AS_CLOSE = 0.1
_BETWEEN_REPEATS = 1.15
_DOUBT_OF_SCALING = 0.25
"""For each factor of e between two runs' sizes, the range widens by about this share."""
_OTHER_DATA = 0.3
"""Other data counts as this much of such a factor."""
_LENGTH_DOUBT = UNSEEN_LENGTH * (1 / UNSEEN_LENGTH.middle)


@dataclass(frozen=True)
class Timing:
    step: Range
    """This is the time of a step alone, in seconds."""
    fixed: Range
    """This is the time of the start and the end, without their validations."""
    basis: str


def from_arithmetic(job: Job, batch: Batch, step: Step) -> Timing | None:
    """Returns None for a device whose peak is unknown."""
    name = job.instance.device_name
    if job.device is not Device.GPU or not batch.stage.on_gpu or not (peak := peak_flops(name)):
        return None
    hardware = (name, peak, bytes_a_second(job.instance, job.nodes))
    seconds, allowances = step.seconds_on_gpus(*hardware)
    low, middle, high = (step.flops / peak / one for one in (seconds.high, seconds.middle, seconds.low))
    share = f"{100 * middle:.2g}% ({100 * low:.2g}% to {100 * high:.2g}%)"
    basis = f"Speed: FLOPs at {share} of the {name}'s {peak / 1e12:,.0f} TFLOP/s, after published runs"
    if allowances:
        basis += f", allowing for {', '.join(allowances)}"
    if batch.is_length_a_guess:
        short, long = (
            replace(step, tokens=step.tokens * factor).seconds_on_gpus(*hardware)[0].middle / seconds.middle
            for factor in (_LENGTH_DOUBT.low, _LENGTH_DOUBT.high)
        )
        seconds *= Range(short, 1, long)
        basis += f". Examples are taken to fill {UNSEEN_LENGTH.middle:.0%} of their room"
    return Timing(seconds, step.seconds_to_start_and_end(job.nodes), f"{basis}.")


def from_history(work: Work, earlier: Sequence[Measured], batch: Batch) -> Timing | None:
    """Scales the time of the runs that are most like this one."""
    like = [one for one in earlier if 1 / _LIKE_SIZE <= one.work.parameters / work.parameters <= _LIKE_SIZE]
    if not like:
        return None
    distance = min(_distance(work, one.work) for one in like)
    near = [one for one in like if _distance(work, one.work) <= distance + _NEARLY_AS_CLOSE][:MOST_COMPARED]
    doubt = math.exp(_DOUBT_OF_SCALING * distance)
    step = spanning([_scaled_step(work, one) for one in near], _BETWEEN_REPEATS * doubt)
    if batch.is_length_a_guess and any(one.work.data != work.data for one in near):
        step *= _LENGTH_DOUBT
    ended = [one for one in near if one.has_ended]
    fixed = spanning([_fixed(one) for one in ended or near], BETWEEN_STARTS * doubt)
    basis = (
        f"Speed: measured in {named(near)}{', and scaled by the work in a step' if distance > 1e-9 else ''}"
    )
    return Timing(step, fixed, f"{basis}{'' if ended else '; the end is not counted'}.")


def _distance(work: Work, other: Work) -> float:
    ratios = (work.cost / other.cost, work.parameters / other.parameters, work.ranks / other.ranks)
    return sum(abs(math.log(ratio)) for ratio in ratios) + _OTHER_DATA * (work.data != other.data)


def _scaled_step(work: Work, then: Measured) -> float:
    cost = then.work.cost
    # On the same data, both runs have made the same guess.
    if then.work.data != work.data and then.work.guessed_tokens and then.tokens_per_step:
        cost *= then.tokens_per_step / then.work.guessed_tokens
    return then.seconds_per_step / then.work.with_validations * work.cost / cost


def _fixed(then: Measured) -> float:
    validations = (1 + then.has_ended) * then.work.validation / then.work.with_validations
    return max(then.fixed_seconds - validations * then.seconds_per_step, 0.1 * then.fixed_seconds)
