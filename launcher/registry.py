"""Maps names to objects that are imported only when a run uses them."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar, cast

T = TypeVar("T")


@dataclass(frozen=True)
class Registry(Generic[T]):
    entry_point_group: str
    """Other packages add to the registry by declaring entry points in this group."""
    built_in: Mapping[str, str]
    """Maps each name to `module:attribute`."""

    @cached_property
    def _plugged_in(self) -> dict[str, str]:
        # Scanning the installed packages is slow, so built-in names never get here.
        from importlib.metadata import entry_points

        return {point.name: point.value for point in entry_points(group=self.entry_point_group)}

    def names(self) -> list[str]:
        return list({**self.built_in, **self._plugged_in})

    def __contains__(self, name: object) -> bool:
        return name in self.built_in or name in self._plugged_in

    def get(self, name: str) -> T | None:
        if name not in self:
            return None
        return self[name]

    def __getitem__(self, name: str) -> T:
        module, _, attribute = (self.built_in.get(name) or self._plugged_in[name]).partition(":")
        return cast(T, getattr(importlib.import_module(module), attribute))
