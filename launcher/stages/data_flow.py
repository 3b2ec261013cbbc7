"""Follows a stage's inputs back through the stages before it, using only their settings."""

from collections.abc import Sequence
from typing import Any

from launcher.plan import Artifact, Input
from launcher.settings.builtin_data import PREFIX
from launcher.settings.data_source import DataSource
from launcher.stages.base import Need, Stage


def nearest_input(need: Need, earlier: Sequence[Stage[Any]]) -> Input | None:
    """Returns the output of the last of these stages that meets the need."""
    for stage in reversed(earlier):
        for kind in need.kinds:
            if kind in stage.makes() and stage.context.name not in need.passes_over:
                return Input(need.name, kind, stage.context.name, need.folder)
    return None


def taken_by(stage: Stage[Any], name: str) -> Input | None:
    """Returns the input that the planner connects to the stage's need of this name."""
    inputs = (nearest_input(need, stage.context.earlier) for need in stage.takes() if need.name == name)
    return next(filter(None, inputs), None)


def data_of(stage: Stage[Any]) -> DataSource | None:
    owners = (stage.settings, getattr(stage.settings, "model", None))
    return next((data for o in owners if isinstance(data := getattr(o, "data", None), DataSource)), None)


def data_maker(stage: Stage[Any]) -> Stage[Any] | None:
    """Returns the earlier stage whose records this one reads."""
    kinds = {kind for need in stage.takes() for kind in need.kinds} & {Artifact.CORPUS, Artifact.DATASET}
    return next((earlier for earlier in reversed(stage.context.earlier) if kinds & {*earlier.makes()}), None)


def reads_builtin(stage: Stage[Any]) -> bool:
    """Returns whether the stage's records began as built-in data."""
    if maker := data_maker(stage):
        return reads_builtin(maker)
    data = data_of(stage)
    places = data and (data.locations or (data.fallback and [data.fallback.path]))
    return bool(places and all(place.startswith(PREFIX) for place in places))
