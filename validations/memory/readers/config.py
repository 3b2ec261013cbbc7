"""Gives the readers checked access to a config's fields, and builds an Architecture from its blocks."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from validations.memory.architecture import Architecture, Block

_LARGEST = 2**40
_MOST_LAYERS = 10_000
# GPT-2's and Bloom's GELU is spelled out in steps, and most of them keep their input.
_KEPT_BY_ACTIVATION = {"gelu_new": 4, "gelu_fast": 6, "relu": 0}


class UnknownArchitectureError(Exception):
    """The estimate cannot read this model's config, and the message says why."""


@dataclass(frozen=True)
class Config:
    fields: Mapping[str, Any]

    def size(self, *names: str, default: int | None = None) -> int:
        """Returns the first of these fields that is set."""
        value = next((self.fields[name] for name in names if self.fields.get(name) is not None), default)
        if type(value) is not int or not 0 < value < _LARGEST:
            raise UnknownArchitectureError(f"its config has no usable {names[0]}")
        return value

    def count(self, name: str) -> int:
        """Returns a size that may be zero or unset."""
        return self.size(name) if self.fields.get(name) else 0

    def flag(self, name: str, default: object = False) -> bool:
        return bool(self.fields.get(name, default))

    def activation_keeps(self, name: str, default: str) -> int:
        return _KEPT_BY_ACTIVATION.get(str(self.fields.get(name, default)), 1)

    def over(self, **defaults: Any) -> "Config":
        """Adds the defaults of the config's class, which a config.json may leave out."""
        return Config({**defaults, **self.fields})

    def part(self, name: str) -> "Config":
        """Returns a part of a composite config, such as `vision_config`."""
        if not isinstance(fields := self.fields.get(name), Mapping):
            raise UnknownArchitectureError(f"its config has no usable {name}")
        return Config(fields)

    @property
    def layers(self) -> range:
        if (count := self.size("num_hidden_layers")) > _MOST_LAYERS:
            raise UnknownArchitectureError("its config has no usable num_hidden_layers")
        return range(count)

    def of_each_layer(self, name: str, default: Iterable[str]) -> Sequence[str]:
        """Returns a list such as `layer_types`, which names the kind of each layer."""
        kinds = list(default) if self.fields.get(name) is None else self.fields[name]
        is_list = isinstance(kinds, list | tuple) and all(isinstance(kind, str) for kind in kinds)
        if not is_list or len(kinds) < len(self.layers):
            raise UnknownArchitectureError(f"its config has no usable {name}")
        return kinds[: len(self.layers)]

    def has_full_attention(self, interval: int) -> list[bool]:
        """Says of each layer whether it attends to all tokens. Without `layer_types`, one in each `interval` does."""
        usual = ("" if (layer + 1) % interval else "full_attention" for layer in self.layers)
        return [kind == "full_attention" for kind in self.of_each_layer("layer_types", usual)]


def repeated(blocks: Mapping[Any, Block], kinds: Iterable[Any]) -> list[Block]:
    """Returns the block of each kind that occurs, with as many repeats as it has layers."""
    return [replace(blocks[kind], repeats=count) for kind, count in Counter(kinds).items()]


def are_spaced(has_experts: Sequence[bool]) -> bool:
    """Returns whether some layers have experts, and no two of them are neighbours."""
    return any(has_experts) and not any(map(all, pairwise(has_experts)))


def model_of(config: Config, hidden: int, *blocks: Block, tied: bool, **more: Any) -> Architecture:
    positions = config.fields.get("max_position_embeddings") or config.fields.get("n_positions")
    return Architecture(
        config.fields["model_type"],
        config.size("vocab_size"),
        hidden,
        blocks,
        config.flag("tie_word_embeddings", tied),
        **{
            "positions": positions if type(positions) is int and positions > 0 else None,
            "attention_dropout": config.flag("attention_dropout"),
            **more,
        },
    )
