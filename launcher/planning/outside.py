"""Stands the stages of `from_run` before a run's own, so that inputs are connected to them in the usual way."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from launcher.hardware.instance import CPU
from launcher.plan import Outside
from launcher.settings.kinds import Device
from launcher.stages.base import ByFamily, Context, Stage, any_class
from launcher.stages.registry import STAGES, feedback_stage


def outside_stages(outside: Sequence[Outside]) -> tuple[Stage[Any], ...]:
    """Leaves out a stage whose class is not installed here, or that ran another trainer."""
    stages: list[Stage[Any]] = []
    for one in outside:
        entry = (feedback_stage(one.settings) if one.kind == "training" else None) or STAGES.get(one.kind)
        serves = entry.classes.get(one.family or entry.default) if isinstance(entry, ByFamily) else entry
        if serves is None:
            continue
        instance, kind = replace(CPU, device=Device(one.device)), any_class(serves)
        context = Context(one.name, one.name, instance, earlier=tuple(stages), is_outside=True)
        with suppress(ValidationError):
            stages.append(kind(kind.settings_model.model_validate(one.settings), context))
    return tuple(stages)
