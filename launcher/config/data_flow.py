"""Follows a stage's records back through the stages before it, from their settings alone."""

from collections.abc import Sequence
from typing import Any

from launcher.hardware.instance import CPU
from launcher.plan import Artifact
from launcher.planning.schema import StageConfig
from launcher.settings.builtin_data import PREFIX
from launcher.settings.data_source import DataSource
from launcher.stages.base import ByDevice, Context, Stage


def unplaced(configs: Sequence[StageConfig]) -> list[Stage[Any]]:
    """The stages before they have hardware, which is enough to ask what they take and make."""
    stages: list[Stage[Any]] = []
    for config in configs:
        serves = config.serves
        stage_class = next(iter(serves.classes.values())) if isinstance(serves, ByDevice) else serves
        context = Context(config.name, config.key, CPU, earlier=tuple(stages))
        stages.append(stage_class(config.settings, context))
    return stages


def data_of(stage: Stage[Any]) -> DataSource | None:
    owners = (stage.settings, getattr(stage.settings, "model", None))
    return next((data for o in owners if isinstance(data := getattr(o, "data", None), DataSource)), None)


def data_maker(stage: Stage[Any]) -> Stage[Any] | None:
    """The earlier stage whose records this one reads."""
    kinds = {kind for need in stage.takes() for kind in need.kinds} & {Artifact.CORPUS, Artifact.DATASET}
    return next((earlier for earlier in reversed(stage.context.earlier) if kinds & {*earlier.makes()}), None)


def reads_builtin(stage: Stage[Any]) -> bool:
    """Whether its records began as built-in data."""
    if maker := data_maker(stage):
        return reads_builtin(maker)
    data = data_of(stage)
    place = data and (data.train_dir or (data.fallback and data.fallback.path))
    return bool(place and place.startswith(PREFIX))
