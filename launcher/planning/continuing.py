"""Decides whether training can go on from a shorter run's checkpoint, and says what that does to the learning rate."""

import math
from collections.abc import Mapping
from typing import Any

from launcher.settings.dotted import get
from launcher.settings.training import Schedule

Config = Mapping[str, Any]


def _length(config: Config) -> tuple[str, float]:
    """Returns the key that decides how long a stage trains, and its value."""
    keys = ("ppo.episodes", "trainer.max_steps", "trainer.max_epochs")
    return next((key, float(value)) for key in keys if (value := get(config, key)))


def has_grown(old: Config, new: Config, step: int) -> bool:
    """Says whether `new` trains at least as long as `old`, whose checkpoint is at `step`."""
    (old_key, old_length), (key, length) = _length(old), _length(new)
    return length >= old_length if key == old_key else key == "trainer.max_steps" and length > step


def schedule_note(old: Config, new: Config, step: int) -> tuple[str, bool]:
    """Returns a sentence for the plan, and whether the result is that of training this long at once."""
    if _length(old) == _length(new):
        return "The learning rate follows the same schedule.", True
    schedule, peak = Schedule.model_validate(get(new, "model.optim.sched")), get(new, "model.optim.lr")
    has_fixed_warm_up = schedule.name == "constant_with_warmup" and not 0 < schedule.warmup_steps < 1
    if schedule.name == "constant" or has_fixed_warm_up:
        return "The learning rate is constant, so this is the same as training that long at once.", True
    totals = [int(length) for key, length in (_length(old), _length(new)) if key == "trainer.max_steps"]
    jump = "jumps to that of the longer schedule"
    if len(totals) == 2 and schedule.name in ("cosine", "linear"):
        before, after = (_rate(schedule, peak, step, total) for total in totals)
        jump = f"jumps from {before:.2g} to {after:.2g}"
    return (
        f"The schedule `{schedule.name}` is laid over the new length, so the learning rate {jump}, and the result "
        "differs from training that long at once. For that, launch a new run.",
        False,
    )


def _rate(schedule: Schedule, peak: float, step: int, total: int) -> float:
    warm_up = schedule.warmup_in(total)
    if step < warm_up:
        return peak * step / warm_up
    done = min(1.0, (step - warm_up) / max(1, total - warm_up))
    left = (1 + math.cos(math.pi * done)) / 2 if schedule.name == "cosine" else 1 - done
    return schedule.min_lr + (peak - schedule.min_lr) * left
