"""Prints text, tables and JSON. Users' text is always printed as text, never as markup or terminal codes."""

import json
import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

PROGRAM = "python main.py" if os.path.basename(sys.argv[0]) == "main.py" else "recipe-launcher"


def printable(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)


def echo(text: str = "", file: TextIO | None = None) -> None:
    print(printable(text), file=file, flush=True)


def echo_stderr(text: str) -> None:
    echo(text, sys.stderr)


def warn(*warnings: str) -> None:
    for warning in warnings:
        echo_stderr(f"warning: {warning}")


def print_json(*lines: object) -> None:
    """Prints a line for each. JSON has no NaN or infinity, so those become null."""
    for data in lines:
        print(json.dumps(json.loads(json.dumps(data), parse_constant=lambda name: None)), flush=True)


def print_result(data: object, text: str, as_json: bool) -> None:
    """Prints a verb's result: the data with `--json`, and otherwise the text."""
    if as_json:
        print_json(data)
    else:
        echo(text)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Formats a table that is never wrapped or cut, so that a path in it can be copied."""
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def short_path(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def command_for(verb: str, folder: Path, *more: str) -> str:
    return f"{PROGRAM} {shlex.join([verb, short_path(folder), *more])}"
