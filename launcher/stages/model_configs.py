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
from launcher.stages.stored_weights import stored_parameters
from validations.memory.architecture import Architecture
from validations.memory.model_types import UnknownArchitectureError, read_architecture
from validations.memory.rough import rough_architecture
from validations.model_config import with_overrides

_LARGEST_CONFIG = 2**24
_ADAPTER_FILES = ("adapter_config.json", "bottleneck_config.json")


@dataclass(frozen=True)
class ModelConfig:
    fields: Mapping[str, Any] | None
    missing: str = ""
    """Says why there are no fields."""
    stored: int | None = None
    """Counts the stored weights of a model that only a rough estimate can size."""
    has_towers: bool = True
    """If false, the model is built without any towers that its config describes."""

    def overridden(self, overrides: Mapping[str, Any]) -> "ModelConfig":
        if self.fields is None or not overrides:
            return self
        changed = replace(self, fields=with_overrides(self.fields, overrides), stored=None)
        # The stored weights say nothing of a model of another size.
        is_same = self.stored and changed._count() == replace(self, stored=None)._count()
        return replace(changed, stored=self.stored) if is_same else changed

    def _count(self) -> int | None:
        with suppress(UnknownArchitectureError):
            return self.read().parameters
        return None

    def read(self) -> Architecture:
        """Returns the exact architecture where there is one, and else a rough one."""
        if self.fields is None:
            raise UnknownArchitectureError(self.missing)
        try:
            model = read_architecture(self.fields)
        except UnknownArchitectureError as inexact:
            try:
                model = rough_architecture(self.fields, self.stored)
            except UnknownArchitectureError as why:
                raise UnknownArchitectureError(f"{inexact}, and {why}") from None
        return model if self.has_towers else replace(model, towers=0)

    def read_if_known(self) -> Architecture | None:
        """Returns only an exact architecture, on which a launch may be refused."""
        with suppress(UnknownArchitectureError):
            return None if (model := self.read()).rough else model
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
    found = ModelConfig(fields)
    # Quantised weights are packed, so their shapes do not count them.
    if found.read_if_known() or fields.get("quantization_config"):
        return found
    return replace(
        found, stored=stored_parameters(file.parent, fields.get("dtype") or fields.get("torch_dtype"))
    )
