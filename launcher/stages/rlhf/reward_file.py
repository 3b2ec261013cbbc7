"""Lists the names that a user's file of rewards defines, without running it."""

import re
import symtable
import warnings
from collections.abc import Iterator
from importlib.util import decode_source
from pathlib import Path

_DEFINES_AS_IT_RUNS = re.compile(r"import\s*\*|\b(globals|locals|vars|exec|setattr)\s*\(|__dict__")


def names_in(file: Path) -> set[str] | None:
    """Returns the file's top-level names, or None if only running it can tell. The job's Python may be newer."""
    try:
        text = decode_source(file.read_bytes())
        with warnings.catch_warnings(action="ignore"):
            table = symtable.symtable(text, str(file), "exec")
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None
    return None if _DEFINES_AS_IT_RUNS.search(text) else set(_bound(table, is_top=True))


def _bound(table: symtable.SymbolTable, *, is_top: bool = False) -> Iterator[str]:
    for symbol in table.get_symbols():
        if (symbol.is_assigned() or symbol.is_imported()) and (is_top or symbol.is_declared_global()):
            yield symbol.get_name()
    for child in table.get_children():
        yield from _bound(child)
