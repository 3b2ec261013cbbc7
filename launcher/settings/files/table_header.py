"""Finds a table's header and delimiter. Lines above the header are passed over only if they cannot be data."""

import csv
import re
from dataclasses import dataclass

_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")


class AmbiguousHeaderError(Exception):
    """Either of two lines could be the header."""


@dataclass(frozen=True)
class _Row:
    index: int
    """This is the index of the row's first line, since a quoted cell may span several."""
    cells: list[str]
    follows_blank: bool

    @property
    def filled(self) -> list[str]:
        return list(filter(None, self.cells))


def column_name(name: str) -> str:
    return name.strip().strip("\ufeff").lower()


def find_header(lines: list[str], delimiters: str, wanted: frozenset[str]) -> tuple[int, str]:
    """Returns the number of lines above the header, and the delimiter. `wanted` names the known columns."""
    hint = re.fullmatch(r"sep=(.)\n", lines[0]) if lines else None
    delimiters = hint[1] if hint else delimiters
    blank = delimiters + ' \n"'
    start = next((index for index in range(bool(hint), len(lines)) if lines[index].strip(blank)), len(lines))
    tables = {delimiter: rows for delimiter in delimiters if (rows := _rows(lines, start, delimiter))}
    if not tables:
        return len(lines), delimiters[0]
    # The earliest row that names a known column comes first, as the delimiter that cuts it finest reads it.
    candidates = [
        (delimiter, place, row)
        for delimiter, rows in tables.items()
        for place, row in enumerate(rows)
        if wanted.intersection(row.cells)
    ]
    candidates.sort(key=lambda candidate: (candidate[2].index, -len(candidate[2].cells)))
    for delimiter, place, row in candidates:
        if place == 0 or _is_below_a_title(tables[delimiter], place, wanted):
            return row.index, delimiter
    for delimiter, _, row in candidates:
        if row.follows_blank or wanted.issuperset(row.filled):
            first, name = tables[delimiter][0], next(filter(wanted.__contains__, row.cells))
            raise AmbiguousHeaderError(
                f"the header in line {first.index + 1} has no column {name!r}, only "
                f"{', '.join(map(repr, first.filled))}. Line {row.index + 1} has that name, but it and the lines "
                f"above it may be data. If they are a title, delete them; else set `columns: {{{name}: <yours>}}`"
            )
    return start, max(tables, key=lambda delimiter: len(tables[delimiter][0].cells))


def _rows(lines: list[str], start: int, delimiter: str) -> list[_Row]:
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    rows, index, follows_blank = [], start, False
    for cells in reader:
        row = _Row(index, list(map(column_name, cells)), follows_blank)
        if row.filled:
            rows.append(row)
        index, follows_blank = start + reader.line_num, not row.filled
    return rows


def _is_below_a_title(rows: list[_Row], place: int, wanted: frozenset[str]) -> bool:
    """Says whether the rows above `place` can only be a title. With one column, any line can be data."""
    header, above, below = rows[place], rows[:place], rows[place + 1 : place + 2]
    if len(header.filled) < 2 or any(map(_NUMBER.fullmatch, header.cells)):
        return False
    # A first line is never data, and no record is made of nothing but the names of columns.
    if len(above) == 1 and wanted.issuperset(header.filled):
        return True
    starts_a_table = all(len(row.cells) > 1 for row in below)
    return starts_a_table and all(len(row.filled) < len(header.filled) for row in above)
