"""Parsers for data files, as people and spreadsheets save them. Only Parquet and zstd need a library."""

import bz2
import codecs
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, Any, TextIO, cast

from launcher.stages.data_source import Reading
from launcher.workloads.data.zstd import ZstdReader

USUAL_COLUMNS = frozenset({"text", "prompt", "completion", "messages", "chosen", "rejected"})

_RECORD_FORMATS = ("jsonl", "ndjson", "json", "csv", "tsv", "parquet")
_TEXT_FORMATS = ("txt", "text", "md", "markdown", "rst", "adoc", "tex")
_NAME = re.compile(
    rf"\.({'|'.join(_RECORD_FORMATS + _TEXT_FORMATS)})(\.(gz|zst|zstd|bz2|xz))?$", re.IGNORECASE
)
_UNDECODED = re.compile("[\udc80-\udcff]")
_SEPARATORS = re.compile(r"[\s,]*")
_BLOCK = 1 << 16
_LONGEST_RECORD = 1 << 27
_LONGEST_DOCUMENT = 1 << 20
_TITLE_LINES = 20
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": lambda file: io.BufferedReader(ZstdReader(file)),
    b"\xfd7zXZ\x00": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}


@dataclass(frozen=True)
class Broken:
    """In place of a record that cannot be read, where the next one still can."""

    problem: str


class UnreadableError(Exception):
    """The rest of the file cannot be read, so skipping would drop an unknown number of records."""


Rows = Iterator[tuple[int, object]]
"""Each with its line; in Parquet, its row."""


def format_of(name: str) -> str | None:
    match = _NAME.search(name)
    return match[1].lower() if match else None


def holds_records(name: str) -> bool:
    return format_of(name) in _RECORD_FORMATS


def without_extension(name: str) -> str:
    return _NAME.sub("", name)


def column_name(name: str) -> str:
    return name.strip().strip("\ufeff").lower()


def parse(file: io.BufferedReader, kind: str, reading: Reading) -> Rows:
    # By content, since browsers and servers often unpack a file and leave its name.
    for magic, decompress in _DECOMPRESSORS.items():
        if file.peek(len(magic)).startswith(magic):
            file = decompress(file)
            break
    if kind == "parquet":
        return _parquet(file)
    start = file.peek(4)[:4]
    if start == b"PK\x03\x04":
        raise UnreadableError("this is a zip archive or a workbook. Unpack it, or save it as CSV")
    marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark))
    # Bytes that do not decode are kept, so that the error can name their line.
    text = io.TextIOWrapper(file, next(marked, reading.encoding), errors="surrogateescape")
    if kind in ("csv", "tsv"):
        return _table(text, "\t,;|" if kind == "tsv" else ",;\t|", reading)
    return _json(text, kind) if "json" in kind else _plain_text(text, reading.text_unit)


def _undecodable(text: str) -> Broken | None:
    if "\0" in text:
        return Broken("holds a NUL character. Remove it; or, if the file is UTF-16, set `encoding`")
    if not text.isascii() and _UNDECODED.search(text):
        return Broken(
            "not text in the expected encoding. Save the file as UTF-8, or set `encoding` (cp1252, say)"
        )
    return None


def _plain_text(file: TextIO, unit: str) -> Rows:
    start, size, lines = 0, 0, list[str]()
    for number, line in enumerate(file, 1):
        if broken := _undecodable(line):
            yield number, broken
            continue
        blank = line.isspace()
        if not blank or (lines and unit == "file"):
            start = start if lines else number
            size += len(line)
            lines.append(line)
        if lines and (unit == "line" or (blank and unit == "paragraph") or size > _LONGEST_DOCUMENT):
            yield start, {"text": "".join(lines).rstrip()}
            size, lines = 0, []
    if lines:
        yield start, {"text": "".join(lines).rstrip()}


def _json(file: TextIO, kind: str) -> Rows:
    number = 1
    while (first := file.readline(_BLOCK)).isspace():
        number += first.endswith("\n")
    if first.lstrip().startswith("["):
        yield from _json_values(file, first.lstrip()[1:], number, in_list=True)
        return
    if first.strip() == "{":
        rows = _json_values(file, first, number, in_list=False)
    else:
        rows = _json_lines(
            itertools.chain([first if first.endswith("\n") else first + file.readline()], file), number
        )
    head = list(itertools.islice(rows, 2))
    if kind == "json" and len(head) == 1 and (inner := _wrapped_records(head[0][1])):
        head = [(number, record) for record in inner]
    yield from itertools.chain(head, rows)


def _wrapped_records(value: object) -> list[object]:
    """The list in a file that is one object, such as `{"version": 2, "data": [...]}`."""
    if not isinstance(value, dict) or USUAL_COLUMNS & set(map(column_name, value)):
        return []
    lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
    return lists[0] if len(lists) == 1 and "role" not in lists[0][0] else []


def _json_lines(lines: Iterable[str], first_number: int) -> Rows:
    for number, line in enumerate(lines, first_number):
        # Files that were joined with `cat` have byte-order marks in the middle.
        if line := line.strip().lstrip("\ufeff"):
            try:
                yield number, _undecodable(line) or json.loads(line)
            except json.JSONDecodeError as error:
                yield number, Broken(f"not JSON ({error.msg}, column {error.colno})")
            except (ValueError, RecursionError):
                yield number, Broken("JSON that is nested too deeply, or has too long a number")


def _json_values(file: TextIO, buffer: str, number: int, *, in_list: bool) -> Rows:
    """Values that may span lines, without holding the whole file."""
    decoder, position = json.JSONDecoder(), 0
    while True:
        start = cast(re.Match[str], _SEPARATORS.match(buffer, position)).end()
        number += buffer.count("\n", position, start)
        position = start
        if in_list and buffer.startswith("]", start):
            if (buffer[start + 1 :] + file.read(_BLOCK)).strip():
                raise UnreadableError(
                    f"line {number}: more follows the list. Write one object a line, or one list"
                )
            return
        try:
            value, position = decoder.raw_decode(buffer, start)
        except RecursionError:
            raise UnreadableError(f"line {number}: JSON that is nested too deeply") from None
        except json.JSONDecodeError as error:
            rest = buffer[start:]
            if len(rest) < _LONGEST_RECORD and (more := file.read(max(_BLOCK, len(rest)))):
                buffer, position = rest + more, 0
                continue
            if not rest and not in_list:
                return
            number += buffer.count("\n", start, error.pos)
            raise UnreadableError(
                f"line {number}: not JSON ({error.msg if rest else 'no closing ]'})"
            ) from None
        yield number, _undecodable(buffer[start:position]) or value
        number += buffer.count("\n", start, position)


def _find_header(lines: list[str], delimiters: str, wanted: frozenset[str]) -> tuple[int, str]:
    """The header is the first line that names a column we know; failing that, the first line with content."""
    if lines and (hint := re.fullmatch(r"sep=(.)\n", lines[0])):
        index, delimiter = _find_header(lines[1:], hint[1], wanted)
        return index + 1, delimiter

    def cells(index: int, delimiter: str) -> list[str]:
        return [
            column_name(cell)
            for cell in next(csv.reader([lines[index]], delimiter=delimiter, skipinitialspace=True))
        ]

    filled = [index for index, line in enumerate(lines) if line.strip(delimiters + ' \n"')]
    for index in filled:
        if naming := [delimiter for delimiter in delimiters if wanted.intersection(cells(index, delimiter))]:
            delimiter = max(naming, key=lambda delimiter: len(cells(index, delimiter)))
            header = cells(index, delimiter)
            # Below a row as full as itself, this is data that happens to say "text".
            titles = (sum(map(bool, cells(above, delimiter))) for above in filled if above < index)
            if wanted.issuperset(filter(None, header)) or all(count < len(header) for count in titles):
                return index, delimiter
    if not filled:
        return len(lines), delimiters[0]
    return filled[0], max(delimiters, key=lambda delimiter: len(cells(filled[0], delimiter)))


def _table(file: TextIO, delimiters: str, reading: Reading) -> Rows:
    csv.field_size_limit(_LONGEST_RECORD)
    head = list(itertools.islice(file, _TITLE_LINES))
    above, delimiter = _find_header(
        head, delimiters, USUAL_COLUMNS.union(map(column_name, reading.columns.values()))
    )
    padded = any(f"{delimiter} " in line for line in head[above : above + 1])
    lines = itertools.chain(head[above:], file)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=padded, strict=True)
    header: list[str] = []
    while True:
        number = above + reader.line_num + 1
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            problem = (
                f"a quote is misplaced or never closed ({error}). Quote the whole cell and double its quotes"
            )
            if above + reader.line_num > number or not header:
                raise UnreadableError(f"line {number}: {problem}") from None
            yield number, Broken(problem)
            continue
        joined = "".join(row)
        if not header:
            header = _header(row, number)
        elif joined.strip() and [column_name(cell) for cell in row] != header:
            yield number, _undecodable(joined) or _table_record(header, row)


def _header(row: list[str], number: int) -> list[str]:
    if broken := _undecodable("".join(row)):
        raise UnreadableError(f"line {number}: {broken.problem}")
    header = [column_name(cell) for cell in row]
    for name in filter(None, header):
        if header.count(name) > 1:
            raise UnreadableError(f"line {number}: two columns are named {name!r}. Rename one")
    return header


def _table_record(header: list[str], row: list[str]) -> dict[str, str] | Broken:
    named = max((index for index, name in enumerate(header, 1) if name), default=0)
    if len(row) < named or "".join(row[named:]).strip():
        return Broken(
            f"{len(row)} cells under {named} columns. Put quotes around a cell that holds the delimiter"
        )
    return {name: cell for name, cell in zip(header, row, strict=False) if name}


def _parquet(file: IO[bytes]) -> Rows:
    import pyarrow
    import pyarrow.parquet

    with ExitStack() as stack:
        if not file.seekable():
            # Parquet's index is at its end.
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, copy)
            file = copy
        try:
            batches = pyarrow.parquet.ParquetFile(file, pre_buffer=False).iter_batches(256, use_threads=False)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
        except pyarrow.ArrowException as error:
            raise UnreadableError(f"not a whole Parquet file ({error})") from None
