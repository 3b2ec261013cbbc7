"""Remembers where each value of a config came from: which file, or the command line."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from launcher.settings.dotted import Tree, get, has


class Source(Enum):
    SHIPPED = auto()
    """The value comes from a config of our own collection."""
    SITE = auto()
    FILE = auto()
    SAVED = auto()
    """The value comes from a run's `config.yaml`, which lists every key, whether or not anyone set it."""
    TYPED = auto()


@dataclass(frozen=True)
class Layer:
    source: Source
    tree: Tree
    """Holds the keys that the layer sets, from the top of the config."""


@dataclass(frozen=True)
class Layers:
    """Holds the layers in the order in which they were merged, so the last one wins."""

    layers: Sequence[Layer]

    def rank(self, key: str) -> int:
        """Returns the position of the last layer that sets this key, or -1."""
        return max((rank for rank, layer in enumerate(self.layers) if has(layer.tree, key)), default=-1)

    def source(self, key: str) -> Source | None:
        rank = self.rank(key)
        return self.layers[rank].source if rank >= 0 else None

    def beneath(self, rank: int, key: str) -> Any:
        """Returns the value that the layers before `rank` gave this key."""
        earlier = Layers(self.layers[:rank])
        return get(self.layers[found].tree, key) if (found := earlier.rank(key)) >= 0 else None


def paths_to(value: object, tree: Tree) -> Iterator[tuple[str, ...]]:
    """Yields the path of each key, at any depth, that holds this value."""
    for name, child in tree.items():
        if child == value:
            yield (name,)
        elif isinstance(child, dict):
            yield from ((name, *path) for path in paths_to(value, child))
