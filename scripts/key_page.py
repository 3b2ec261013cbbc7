"""Prints docs/keys.md. A key that several sections share is described once, where it first appears."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from launcher.config.keys import alternatives, is_model
from launcher.planning.schema import LaunchSettings
from launcher.reference.descriptions import declaring_class, description_of
from launcher.reference.sections import section_keys, selector_of, values_of, variants_of
from launcher.settings.base import EXTERNAL_KEY
from launcher.settings.external import ExternalTrainer
from launcher.stages.registry import STAGES
from validations.types import Settings

_INTRODUCTION = """\
# Keys

Every key can be set in a file, or on the command line after its section's name: `recipes.trainer.num_nodes=2`.
The defaults are those that hold when no recipe says otherwise. A key that sections share is described once.
[configuration.md](configuration.md) says how to write values. `make docs` generates this page from the settings models.
"""


@dataclass(frozen=True)
class Key:
    name: str
    default: str = ""
    meaning: str = ""
    same_as: str | None = None
    """Names the section that has this key's description."""


@dataclass
class _Walk:
    described: dict[tuple[type, str], str] = field(default_factory=dict)
    """Maps each field of each class to the section in which it was first seen."""

    def keys(self, model: type[BaseModel], section: str, prefix: str = "") -> Iterator[Key]:
        for name, info in model.model_fields.items():
            key, identity = prefix + (info.alias or name), (declaring_class(model, name), name)
            if identity in self.described:
                yield Key(key, same_as=self.described[identity])
                continue
            self.described[identity] = f"{section}.{prefix}".strip(".")
            meaning, below = description_of(model, name), list(_sections(info.annotation, key))
            if meaning or not below:
                yield Key(key, _default(info), meaning and _with_choices(meaning, info.annotation))
            for inner, inner_key in below:
                yield from self.keys(inner, section, f"{inner_key}.")


def _sections(annotation: Any, key: str) -> Iterator[tuple[type[BaseModel], str]]:
    members = alternatives(annotation)
    for member in members:
        if is_model(member):
            # The members of a tagged union, such as the steps of node_setup, are told apart by their tags.
            choices = (values_of(info.annotation) for info in member.model_fields.values())
            tags = [values[0] for values in choices if len(values) == 1]
            yield member, f"{key.removesuffix('[]')}[{tags[0]}]" if tags and len(members) > 1 else key
        elif get_origin(member) is tuple:
            yield from _sections(get_args(member)[0], f"{key}[]")
        elif get_origin(member) is dict:
            yield from _sections(get_args(member)[1], f"{key}.NAME")


def _with_choices(meaning: str, annotation: Any) -> str:
    values = [f"`{value}`" for value in values_of(annotation)]
    if all(value in meaning for value in values):
        return meaning
    return f"{meaning} {'Is' if len(values) == 1 else 'Takes'} {', '.join(values)}."


def _default(info: FieldInfo) -> str:
    if info.is_required():
        return "required"
    value = info.get_default(call_default_factory=True)
    if isinstance(value, BaseModel):
        value = value.model_dump(mode="json", exclude_unset=True)
    if value in (None, (), {}, ""):
        return ""
    return "`" + json.dumps(to_jsonable_python(value), ensure_ascii=False).replace('"', "") + "`"


def sections() -> Iterator[tuple[str, list[Key]]]:
    """Yields each heading with its keys. Other packages' stages and back ends are left to their own docs."""
    walk = _Walk()
    owners: dict[type[Settings], list[str]] = {}
    for key in section_keys(STAGES.built_in):
        for model in variants_of(key):
            if model.__module__.startswith("launcher."):
                owners.setdefault(model, []).append(key)
    listed = []
    for model, keys in owners.items():
        heading = ", ".join(f"`{key}`" for key in keys)
        if selector := selector_of(keys[0]):
            heading += f" with `{selector}` {', '.join(variants_of(keys[0])[model])}"
        listed.append((heading, list(walk.keys(model, keys[0]))))
    # These are walked last, so that what they share with a stage is described under that stage.
    yield "Top level", list(walk.keys(LaunchSettings, ""))
    yield from listed
    yield f"`recipes.{EXTERNAL_KEY}`", list(walk.keys(ExternalTrainer, f"recipes.{EXTERNAL_KEY}"))


def _rows(keys: list[Key]) -> Iterator[str]:
    for (same_as, _), group in groupby(keys, lambda key: (key.same_as, key.name.rpartition(".")[0])):
        if same_as is None:
            yield from (f"| `{key.name}` | {_cell(key.default)} | {_cell(key.meaning)} |" for key in group)
            continue
        first, *more = (key.name for key in group)
        names = [first, *(name[max(0, name.rfind(".")) :] for name in more)]
        yield f"| {', '.join(f'`{name}`' for name in names)} | | As in `{same_as}`. |"


def _cell(text: str) -> str:
    return text.replace("|", "\\|")


def key_page() -> str:
    parts = [_INTRODUCTION]
    for heading, keys in sections():
        table = ["| Key | Default | Meaning |", "| --- | --- | --- |", *_rows(keys)] if keys else ["No keys."]
        parts.append("\n".join([f"## {heading}", "", *table, ""]))
    return "\n".join(parts)


if __name__ == "__main__":
    print(key_page(), end="")
