"""Counts the records of a local file, or estimates their number from a bounded part of it."""

import os
from dataclasses import dataclass
from typing import BinaryIO

from launcher.settings.builtin_data import PREFIX
from launcher.settings.files import formats
from launcher.workloads.data.shards import Shard

_BLOCKS = 64
_LINES_AGAINST_RECORDS = 16
"""Counting lines goes through this many times as many bytes as parsing does, in less time."""
_WITHOUT_LINES = 8
"""A compressed file has no lines to count, so this many times as much of it is parsed."""
_BYTES_A_RECORD = 64
"""Parsing a record takes as long as this many bytes do, however short it is."""


@dataclass(frozen=True)
class Count:
    records: float
    is_exact: bool = True
    stretch: float = 1.0
    """The file's records are this many times as long as its first ones."""


def can_be_sampled(path: str, room: int) -> bool:
    """Returns false for a pipe, and for a large JSON object that wraps the records."""
    if not os.path.isfile(path):
        return False
    if not path.lower().endswith(".json") or os.path.getsize(path) <= _WITHOUT_LINES * room:
        return True
    with open(path, "rb") as file:
        first = file.readline(room)
    return not first.lstrip().startswith(b"{") or (first.endswith(b"\n") and first.strip() != b"{")


def count_records(shard: Shard, room: int) -> Count:
    """Parses about `room` bytes. The rest counts by its lines where a record is a line, and else by its size."""
    if shard.location.startswith(PREFIX):
        return Count(sum(1 for _ in shard.rows()))
    kind, size = formats.format_of(shard.location) or "txt", os.path.getsize(shard.location)
    if kind == "parquet":
        import pyarrow.parquet

        return Count(pyarrow.parquet.read_metadata(shard.location).num_rows)
    is_plain = shard.location.lower().endswith(f".{kind}")
    with open(shard.location, "rb") as file:
        # The reader closes the file once nothing refers to it.
        rows, count, line, marks = formats.parse(file, kind, shard.reading), 0, 0, [(0, 0)]
        for count, (line, _) in enumerate(rows, 1):  # noqa: B007
            if (position := file.tell()) > marks[-1][1]:
                marks.append((count, position))
            spent = max(position - marks[1][1], count * _BYTES_A_RECORD)
            if spent > (room if is_plain and len(marks) > 3 else _WITHOUT_LINES * room):
                break
        else:
            return Count(count)
        # The readers are ahead of their records by a buffer, which cancels out between two of their reads.
        (first, start), (last, end) = (marks[1], marks[-1]) if len(marks) > 2 else ((0, 0), (count, position))
        by_size = max(count, size * (last - first) / (end - start))
        if not (is_plain and count <= line <= count + 1):
            return Count(by_size, is_exact=False)
        lines, is_exact = _lines_in(file, size, _LINES_AGAINST_RECORDS * room)
        records = max(count, lines - (line - count))
        return Count(records, is_exact, by_size / records)


def _lines_in(file: BinaryIO, size: int, room: int) -> tuple[float, bool]:
    """Returns the number of lines, and whether it is exact. A large file is sampled from end to end."""
    file.seek(0)
    if size <= room:
        data = file.read()
        return data.count(b"\n") + (not data.endswith(b"\n")), True
    found, block = 0, room // _BLOCKS
    for number in range(_BLOCKS):
        file.seek((size - block) * number // (_BLOCKS - 1))
        found += file.read(block).count(b"\n")
    return found * size / (block * _BLOCKS), False
