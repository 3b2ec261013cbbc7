"""Validates one section of the config, and words pydantic's errors as faults."""

from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from functools import reduce
from operator import getitem
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from launcher.config.keys import all_keys, fields_of, is_model, types_at
from validations.errors import Fault, suggest
from validations.secret_forms import is_secret_name
from validations.types import Settings, Spelled

S = TypeVar("S", bound=Settings)


def validate_section(
    model: type[S], data: object, key: str, siblings: Sequence[str] = ()
) -> tuple[S | None, list[Fault]]:
    """Returns the settings and the faults. Unknown keys still give settings, so that later checks can run."""
    try:
        return model.model_validate({} if data is None else data), []
    except ValidationError as invalid:
        errors = invalid.errors(include_url=False)
    faults = _merge_alternatives([_fault(model, data, key, error, siblings) for error in errors])
    if any(error["type"] != "extra_forbidden" for error in errors):
        return None, faults
    known: Any = deepcopy(data)
    for error in errors:
        *parents, name = _real_path(data, error["loc"])
        with suppress(LookupError, TypeError):
            del reduce(getitem, parents, known)[name]
    try:
        return model.model_validate(known), faults
    except ValidationError:
        return None, faults


def _real_path(data: Any, location: Sequence[str | int]) -> list[str | int]:
    """Returns the parts of pydantic's location that are in the user's data. The others name members of unions."""
    path = []
    for name in location:
        in_list = isinstance(data, list) and isinstance(name, int) and name < len(data)
        if in_list or (isinstance(data, dict) and name in data):
            path.append(name)
            data = data[name]
    return path


def _fault(
    model: type[Settings], data: object, key: str, error: ErrorDetails, siblings: Sequence[str]
) -> Fault:
    missing = error["type"] == "missing"
    path = [*_real_path(data, error["loc"]), *(error["loc"][-1:] if missing else ())]
    where = ".".join(map(str, filter(lambda part: part != "", [key, *path]))) or "the config"
    value = error["input"]
    if missing:
        return Fault(where, "needs a value", f"Add {where}=...")
    if error["type"] == "extra_forbidden":
        problem, cure = "unknown key", _nearest_key(model, key, path, siblings)
    elif error["type"] in ("model_type", "dict_type"):
        problem, cure = "is a section, not a single value", f"Set the keys below it: {where}.KEY=VALUE"
    else:
        problem = error["msg"].removeprefix("Value error, ").replace("Input should be", "must be")
        problem, cure = problem.partition(", unable to")[0], ""
    # The value of a mistyped key may be a secret, and a whole section may hold one.
    if isinstance(value, dict | list) or (path and _may_be_secret(f"{path[-1]} {cure}", value)):
        return Fault(where, problem, cure)
    return Fault(where, problem, cure, value.value if isinstance(value, Spelled) else value)


def _may_be_secret(names: str, value: object) -> bool:
    names = names.partition("Known:")[0].replace(" key", "")
    return isinstance(value, str) and (is_secret_name(names) or "notify" in names)


def _nearest_key(model: type[Settings], key: str, path: Sequence[str | int], siblings: Sequence[str]) -> str:
    *parents, name = path
    known = [field for section in filter(is_model, types_at(model, parents)) for field in fields_of(section)]
    elsewhere = [full for full in all_keys(model, f"{key}." if key else "") if full.endswith(f".{name}")]
    if elsewhere:
        return f"Did you mean {' or '.join(elsewhere[:3])}?"
    return suggest(str(name), [*known, *(() if parents else siblings)], most=12) or "See docs/keys.md"


def _merge_alternatives(faults: list[Fault]) -> list[Fault]:
    """Joins the faults of a value that fits no member of a union into one."""
    merged: dict[str, Fault] = {}
    for fault in faults:
        first = merged.setdefault(fault.key, fault)
        if fault.problem not in first.problem:
            problem = f"{first.problem}, or {fault.problem.removeprefix('must be ')}"
            merged[fault.key] = Fault(first.key, problem, first.cure, first.value)
    return list(merged.values())
