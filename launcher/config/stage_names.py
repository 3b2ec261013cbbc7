"""Reads the entries of `stages`, each a class or `class@name`, and refuses a name that a stage cannot have."""

import re
from collections.abc import Container, Iterable
from dataclasses import dataclass

from launcher.config.hyperpod import is_their_key
from launcher.config.keys import fields_of
from launcher.planning.schema import LaunchSettings
from launcher.settings.base import SCRIPT_KEY, config_key
from launcher.stages.registry import STAGES
from validations.errors import Fault, suggest

_NAME = re.compile(r"[a-z][a-z0-9_]{0,29}")
_TOP_LEVEL = frozenset({*fields_of(LaunchSettings), "cluster", "defaults", "pipeline", "recipes", SCRIPT_KEY})
_IN_A_RUN_FOLDER = frozenset({"arrays", "cancelled", "host", "hub_commits", "logs", "shared", "submitted"})


@dataclass(frozen=True)
class Listed:
    """Describes one entry of `stages`."""

    kind: str
    name: str

    @classmethod
    def parse(cls, entry: str) -> "Listed":
        kind, at, name = entry.partition("@")
        return cls(kind, name if at else kind)

    def __str__(self) -> str:
        return f"{self.kind}@{self.name}" if self.is_named else self.kind

    @property
    def is_named(self) -> bool:
        return self.name != self.kind

    @property
    def key(self) -> str:
        return self.name if self.is_named else self.class_key

    @property
    def class_key(self) -> str:
        """Returns the key of the section that a named stage inherits, which is also its group of configs."""
        return config_key(self.kind)


def read_stages(entries: Iterable[str], groups: Container[str] = ()) -> tuple[list[Listed], list[Fault]]:
    """Returns the entries that are sound, and a fault for each of the others. `groups` are the config's own."""
    sound: dict[str, Listed] = {}
    faults = []
    for entry in entries:
        stage = Listed.parse(entry)
        if stage.kind not in STAGES:
            cure = suggest(stage.kind, STAGES.names())
            if stage.name in STAGES:
                cure = f"The class comes first: {stage.name}@{stage.kind}"
            faults.append(Fault("stages", "there is no such stage", cure, entry))
        elif stage.name in sound:
            cure = f"Remove one, or give each a name of its own, such as {stage.kind}@second"
            faults.append(Fault("stages", "is listed twice", cure, stage.name))
        elif stage.is_named and (problem := _problem_with(stage.name, groups)):
            faults.append(Fault("stages", problem, f"Choose another name, such as {stage.kind}@first", entry))
        else:
            sound[stage.name] = stage
    return list(sound.values()), faults


def _problem_with(name: str, groups: Container[str]) -> str | None:
    if not _NAME.fullmatch(name):
        return "a name has at most 30 lower-case letters, digits and underscores, and starts with a letter"
    if name in STAGES:
        return f"{name} is the name of another class of stages"
    if name in _TOP_LEVEL or name in groups or is_their_key(name):
        return f"a stage's name is the key of its settings, and {name} is a top-level key already"
    if name in _IN_A_RUN_FOLDER:
        return f"a stage's name is that of its folder, and a run's folder has its own {name}"
    if name.startswith("from_"):
        return "names that start with from_ are kept for the inputs that from_run brings"
    return None
