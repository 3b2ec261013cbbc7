"""Lists the settings models that can stand under each top-level key, and the values that a key can take."""

from collections.abc import Iterable
from enum import Enum
from typing import Any, Literal, get_args, get_origin

from launcher.clusters.registry import CLUSTERS
from launcher.config.keys import alternatives
from launcher.settings.base import SCRIPT_KEY, config_key
from launcher.stages.base import ByFamily, any_class
from launcher.stages.registry import STAGES, entry_for
from validations.types import Settings

Variants = dict[type[Settings], list[str]]
"""Maps each model to the back ends or families that choose it."""


def section_keys(stages: Iterable[str] | None = None) -> list[str]:
    """Returns the top-level keys that hold sections. By default it includes those of other packages' stages."""
    return list(dict.fromkeys(["recipes", SCRIPT_KEY, *map(config_key, stages or STAGES.names()), "cluster"]))


def selector_of(key: str) -> str | None:
    """Returns the key within a section that chooses its model."""
    return "cluster_type" if key == "cluster" else "family" if isinstance(entry_for(key), ByFamily) else None


def variants_of(key: str) -> Variants:
    entry = None if key == "cluster" else entry_for(key)
    models: dict[str, type[Settings]]
    if isinstance(entry, ByFamily):
        models = {family: stage.settings_model for family, stage in entry.classes.items()}
    elif entry:
        return {any_class(entry).settings_model: []}
    else:
        models = {name: CLUSTERS[name].settings_model for name in CLUSTERS.names() if key == "cluster"}
    variants: Variants = {}
    for name, model in models.items():
        variants.setdefault(model, []).append(name)
    return variants


def values_of(annotation: Any) -> list[str]:
    """Returns the choices of a key that has a fixed set of them."""
    values: list[str] = []
    for member in alternatives(annotation):
        if get_origin(member) is Literal:
            values += map(str, get_args(member))
        elif isinstance(member, type) and issubclass(member, Enum):
            values += [choice.value for choice in member]
        elif get_origin(member) is tuple:
            values += values_of(get_args(member)[0])
    return values
