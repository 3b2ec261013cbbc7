"""Prints what a job needs with one of the project's extras: requirements.py PYPROJECT EXTRA."""

import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

PROJECT = tomllib.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))["project"]


def requirements(extras: str) -> Iterator[str]:
    for extra in extras.split(","):
        for requirement in PROJECT["optional-dependencies"][extra]:
            name, _, inner = requirement.partition("[")
            yield from requirements(inner.rstrip("]")) if name == PROJECT["name"] else [requirement]


print(*PROJECT["dependencies"], *requirements(sys.argv[2]), sep="\n")
