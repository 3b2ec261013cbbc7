"""Reads the docstring under each field. pydantic can do so too, but then every launch would parse the source."""

import ast
import inspect
import sys
from functools import cache
from itertools import pairwise

from pydantic import BaseModel


def declaring_class(model: type[BaseModel], name: str) -> type:
    return next(cls for cls in model.__mro__ if name in inspect.get_annotations(cls))


def description_of(model: type[BaseModel], name: str) -> str:
    """Returns a field's docstring on one line. A field that is declared again without one inherits it."""
    found = (_docstrings(cls.__module__).get((cls.__name__, name)) for cls in model.__mro__)
    return " ".join((model.model_fields[name].description or next(filter(None, found), "")).split())


@cache
def _docstrings(module: str) -> dict[tuple[str, str], str]:
    """Returns the docstrings of a module's fields, by class and field."""
    try:
        tree = ast.parse(inspect.getsource(sys.modules[module]))
    except (OSError, TypeError):
        return {}  # built in, or installed without its source
    found = {}
    for cls in (node for node in tree.body if isinstance(node, ast.ClassDef)):
        for pair in pairwise(cls.body):
            match pair:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    found[cls.name, name] = text
    return found
