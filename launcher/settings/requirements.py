"""Defines the key `requirements`: a list of packages, or files in pip's format."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from validations.types import Items, Line

_LARGEST_FILE = 1 << 20
_INCLUDES = re.compile(r"(?:-r|--requirement[ =])\s*(.+)")
_INDEX_OPTION = re.compile(
    r"(-i|--index-url|--extra-index-url|-f|--find-links|--no-index|--(no|only)-binary)\b"
)


def _expanded(items: tuple[str, ...]) -> tuple[str, ...]:
    """Puts each file's lines in its place, so that the run does not depend on the file."""
    named = (
        _lines_of(Path(item).expanduser(), ()) if re.fullmatch(r"\S+\.(txt|in)", item) else [item]
        for item in items
    )
    return tuple(_checked(line) for lines in named for line in lines)


def _lines_of(file: Path, within: tuple[Path, ...]) -> Iterator[str]:
    if file.resolve() in within:
        raise ValueError(f"{file} includes itself")
    try:
        if file.stat().st_size > _LARGEST_FILE:
            raise ValueError(f"{file} is over a megabyte, and so is no list of packages")
        text = file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"cannot read {file} as UTF-8 text: {error}") from None
    for line in (re.sub(r"(^|\s)#.*", "", line).strip() for line in text.replace("\\\n", " ").splitlines()):
        if included := _INCLUDES.fullmatch(line):
            yield from _lines_of(file.parent / included[1], (*within, file.resolve()))
        elif line:
            yield line


def _checked(line: str) -> str:
    if line.startswith("-") and not _INDEX_OPTION.match(line):
        raise ValueError(
            f"cannot take {line!r}. Name packages and indexes; your own code travels by code_dir"
        )
    if re.match(r"((-f|--find-links)[ =]+)?(\.|~|[\w-]+/)", line):
        raise ValueError(f"{line!r} is a relative path, which the job would not find. Make it absolute")
    return line


Requirements = Annotated[Items[Line], AfterValidator(_expanded)]
