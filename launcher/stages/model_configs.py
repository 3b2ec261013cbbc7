"""Finds a model's config without the network: in its folder, the catalogue, or the hub's cache."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from launcher.agent import checkpoints
from launcher.settings.data_source import is_hub_name
from launcher.stages.base import Context
from validations.memory.architecture import Architecture
from validations.memory.model_types import UnknownArchitectureError, read_architecture

_LARGEST_CONFIG = 2**24
_ADAPTER_FILES = ("adapter_config.json", "bottleneck_config.json")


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
        return _from_folder(name, context)
    if model := context.catalogued(name):
        return ModelConfig(model["architecture"])
    if folder := cached_snapshot(name, revision):
        return _from_file(folder / "config.json")
    return ModelConfig(None, f"the config.json of {name} is not on this machine (the verb `fit` fetches it)")


def holds_a_model(folder: str) -> bool:
    """Returns whether the folder has a model, an adapter or a checkpoint, or is a folder of checkpoints."""
    return os.path.exists(os.path.join(_model_folder(folder), "config.json")) or bool(adapter_file(folder))


def adapter_file(folder: str) -> Path | None:
    """Returns the config file of the adapter in this folder, if it holds one."""
    files = (_model_folder(folder) / name for name in _ADAPTER_FILES)
    return next(filter(os.path.isfile, files), None)


def _model_folder(folder: str) -> Path:
    """Returns the newest checkpoint of a folder of them, and any other folder as it is."""
    with suppress(OSError):
        if not os.path.exists(os.path.join(folder, "config.json")):
            return next(reversed(checkpoints.complete(Path(folder))), Path(folder))
    return Path(folder)


def _from_folder(folder: str, context: Context) -> ModelConfig:
    own, adapter = _model_folder(folder) / "config.json", adapter_file(folder)
    if adapter is None or os.path.isfile(own):
        return _from_file(own)
    if os.path.isfile(merged := adapter.parent / "base" / "config.json"):
        return _from_file(merged)
    fields = _from_file(adapter).fields or {}
    base, revision = str(fields.get("base_model_name_or_path") or folder), fields.get("revision")
    if is_hub_name(base):
        return config_of(base, revision and str(revision), context)
    return _from_file(Path(base, "config.json"))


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
