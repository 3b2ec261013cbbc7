"""Finds a model's config without the network: in its folder, the catalogue, or the hub's cache."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from launcher.stages.base import Context
from validations.memory.architecture import Architecture
from validations.memory.model_types import UnknownArchitectureError, read_architecture

_LARGEST_CONFIG = 2**24


@dataclass(frozen=True)
class ModelConfig:
    fields: Mapping[str, Any] | None
    missing: str = ""
    """Says why there are no fields."""

    def overridden(self, overrides: Mapping[str, Any]) -> "ModelConfig":
        return self if self.fields is None else replace(self, fields={**self.fields, **overrides})

    def read(self) -> Architecture:
        if self.fields is None:
            raise UnknownArchitectureError(self.missing)
        return read_architecture(self.fields)

    def read_if_known(self) -> Architecture | None:
        try:
            return self.read()
        except UnknownArchitectureError:
            return None


def config_of(name: str, revision: str | None, context: Context) -> ModelConfig:
    """Looks up the config of the model `name`, which is a validated `Location`."""
    if name.startswith("/"):
        return _from_file(Path(name, "config.json"))
    if model := context.catalogued(name):
        return ModelConfig(model["architecture"])
    if folder := cached_snapshot(name, revision):
        return _from_file(folder / "config.json")
    return ModelConfig(None, f"the config.json of {name} is not on this machine (the verb `fit` fetches it)")


def hub_home() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("HF_HOME") or f"{cache}/huggingface"))


def cached_snapshot(name: str, revision: str | None) -> Path | None:
    """Returns the folder in which the hub's library keeps what it has fetched of this model."""
    cache = Path(os.environ.get("HF_HUB_CACHE") or hub_home() / "hub")
    repository, commit = cache / f"models--{name.replace('/', '--')}", revision or "main"
    try:
        if (reference := repository / "refs" / commit).is_file():
            commit = reference.read_text(encoding="utf-8").strip()
        folder = repository / "snapshots" / commit
        return folder if folder.is_dir() else None
    except (OSError, ValueError):
        return None


def _from_file(file: Path) -> ModelConfig:
    if not os.path.isfile(file):
        return ModelConfig(None, f"{file} is not on this machine")
    try:
        with file.open("rb") as stream:
            fields = json.loads(stream.read(_LARGEST_CONFIG))
    except (OSError, ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        return ModelConfig(None, f"{file} cannot be read as a JSON object")
    return ModelConfig(fields)
