"""Answers questions about a settings model: which keys exist, what types they take, and what their defaults are."""

from collections.abc import Iterator, Sequence
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from launcher.config.overrides import ValueKind
from validations.secrets import Secret


def alternatives(annotation: Any) -> list[Any]:
    """Returns the members of a union, without their constraints."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return alternatives(get_args(annotation)[0])
    if origin in (Union, UnionType):
        return [member for argument in get_args(annotation) for member in alternatives(argument)]
    return [annotation]


def is_model(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def fields_of(model: type[BaseModel]) -> dict[str, FieldInfo]:
    return {field.alias or name: field for name, field in model.model_fields.items()}


def types_at(model: type[BaseModel], path: Sequence[str | int]) -> list[Any]:
    """Returns the types that a key can hold, or none if the schema does not know the key."""
    found: list[Any] = [model]
    for name in path:
        found = [member for parent in found for member in _children(parent, str(name))]
    return found


def _children(parent: Any, name: str) -> list[Any]:
    if is_model(parent):
        field = fields_of(parent).get(name)
        return alternatives(field.annotation) if field else []
    if get_origin(parent) is dict:
        return alternatives(get_args(parent)[1])
    if get_origin(parent) in (tuple, list):
        return alternatives(get_args(parent)[0])
    return [Any] if parent is Any else []


@cache
def value_kind(model: type[BaseModel], path: tuple[str, ...]) -> ValueKind:
    types = set(types_at(model, path))
    if types - {NoneType} and types <= {str, Secret, NoneType}:
        # In a free mapping such as env_vars, `null` and nothing at all are text like any other.
        in_section = any(map(is_model, types_at(model, path[:-1])))
        return ValueKind.OPTIONAL_TEXT if NoneType in types and in_section else ValueKind.TEXT
    if any(get_origin(t) is tuple and str in _children(t, "0") for t in types):
        return ValueKind.TEXT_LIST
    return ValueKind.OTHER


@cache
def parts_in_last_name(model: type[BaseModel], path: tuple[str, ...]) -> int:
    """Returns how many parts at the end of a path form one name with dots in it, such as a Kubernetes label."""
    for end in range(1, len(path) - 1):
        if any(get_origin(t) is dict for t in types_at(model, path[:end])):
            values = types_at(model, path[: end + 1])
            is_flat = all(t in (str, NoneType) or get_origin(t) is tuple for t in values)
            return len(path) - end if is_flat and not path[-1].isdigit() else 1
    return 1


def is_list(model: type[BaseModel], path: tuple[str, ...]) -> bool:
    return any(get_origin(t) is tuple for t in types_at(model, path))


def is_mapping(model: type[BaseModel], path: tuple[str, ...]) -> bool:
    """Returns whether the key holds names of the user's choice, unlike a section."""
    return any(get_origin(t) is dict for t in types_at(model, path))


def all_keys(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in fields_of(model).items():
        yield prefix + name
        for section in filter(is_model, alternatives(field.annotation)):
            yield from all_keys(section, f"{prefix}{name}.")


def defaults_of(model: type[BaseModel]) -> dict[str, Any]:
    """Returns the defaults as plain data, so that `${...}` can name a key that no file sets."""
    defaults: dict[str, Any] = {}
    for name, field in fields_of(model).items():
        if isinstance(field.default, BaseModel):
            defaults[name] = field.default.model_dump(mode="json")
        elif type(field.default) in (str, int, float, bool, NoneType):
            defaults[name] = field.default
    return defaults
