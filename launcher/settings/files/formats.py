"""Parses data files as people and spreadsheets save them. Only Parquet and zstd need a library."""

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
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, TextIO, cast

from launcher.settings.data_source import Reading
from launcher.settings.files.table_header import AmbiguousHeaderError, column_name, find_header

USUAL_COLUMNS = frozenset(
    {"text", "prompt", "completion", "messages", "chosen", "rejected", "choices", "answer"}
    | {"question", "instruction", "conversations"}
)

_RECORD_FORMATS = ("jsonl", "ndjson", "json", "csv", "tsv", "parquet")
_TEXT_FORMATS = ("txt", "text", "md", "markdown", "rst", "adoc", "tex")
_NAME = re.compile(
    rf"\.({'|'.join(_RECORD_FORMATS + _TEXT_FORMATS)})(\.(gz|zst|zstd|bz2|xz))?$", re.IGNORECASE
)
_UNDECODED = re.compile("[\udc80-\udcff]")
_SEPARATORS = re.compile(r"[\s,]*")
_LFS_POINTER = b"version https://git-lfs"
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


def _open_zstd(file: IO[bytes]) -> IO[bytes]:
    """Unlike zstandard's reader, xopen raises on a truncated file. It also takes the Pile's long windows."""
    from xopen import xopen

    return xopen(file, "rb", format="zst", threads=0)


# xopen's own detection trusts the name, and would make plain and gzipped files need it too.
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
    b"\xfd7zXZ\x00": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}


@dataclass(frozen=True)
class Broken:
    """Stands in for a record that cannot be read, in a file whose next record still can."""

    problem: str


class UnreadableError(Exception):
    """The rest of the file cannot be read, so skipping would drop an unknown number of records."""


Rows = Iterator[tuple[int, object]]
"""Each row comes with its line number, or in Parquet with its row number."""


class _BoundedLines(io.TextIOWrapper):
    """Refuses a line that would have to be held in memory whole, and is too long for that."""

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        line = super().readline(_LONGEST_RECORD + 1 if size < 0 else size)
        if len(line) > _LONGEST_RECORD:
            raise UnreadableError(
                f"a line has over {_LONGEST_RECORD:,} characters. Write one record or paragraph a line"
            )
        return line


def format_of(name: str) -> str | None:
    match = _NAME.search(name)
    return match[1].lower() if match else None


def holds_records(name: str) -> bool:
    return format_of(name) in _RECORD_FORMATS


def without_extension(name: str) -> str:
    return _NAME.sub("", name)


def parse(file: io.BufferedReader, kind: str, reading: Reading) -> Rows:
    # By content, since browsers and servers often unpack a file and leave its name.
    magic = next(filter(file.peek().startswith, _DECOMPRESSORS), None)
    if magic:
        file = _DECOMPRESSORS[magic](file)
    if kind == "parquet":
        return _parquet(file, can_seek=not magic and file.seekable())
    start = file.peek(4)[:4]
    if start == b"PK\x03\x04":
        raise UnreadableError("this is a zip archive or a workbook. Unpack it, or save it as CSV")
    if file.peek(len(_LFS_POINTER)).startswith(_LFS_POINTER):
        raise UnreadableError("this is a pointer of Git LFS, not the data. Run `git lfs pull`")
    marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark))
    # Bytes that do not decode are kept, so that the error can name their line.
    text = _BoundedLines(file, next(marked, reading.encoding), errors="surrogateescape")
    wanted = USUAL_COLUMNS.union(map(column_name, reading.columns.values()))
    if kind not in _RECORD_FORMATS:
        return _text_file(text, reading, wanted)
    return _records(text, kind, wanted)


def _records(file: TextIO, kind: str, wanted: frozenset[str]) -> Rows:
    if "json" in kind:
        return _json(file, kind, wanted)
    return _table(file, "\t,;|" if kind == "tsv" else ",;\t|", wanted)


def _text_file(file: TextIO, reading: Reading, wanted: frozenset[str]) -> Rows:
    """Reads a file whose name says text. Spreadsheets save tables under such names too."""
    if reading.format not in (None, "txt"):
        return _records(file, str(reading.format), wanted)
    head = list(itertools.islice(file, _TITLE_LINES))
    lines = itertools.chain(head, file)
    first = next(filter(str.strip, head), "")
    cells = [column_name(cell.strip().strip('"')) for cell in re.split(r"[\t,;|]", first)]
    mapped = set(map(column_name, reading.columns.values())) - {"text"}
    is_header = len(wanted.intersection(cells)) > 1 or (
        "\t" in first.strip() and not wanted.isdisjoint(cells)
    )
    if reading.format is None and mapped and mapped <= set(cells):
        return _table(lines, "\t,;|", wanted)
    if reading.format is None and (is_header or cells == ["text", "label"]):
        raise UnreadableError(
            f"its first line, {first.strip()[:60]!r}, looks like the header of a table. "
            "Set `format: tsv` to read it as one, or `format: txt` to read it as plain text"
        )
    return _plain_text(lines, reading.text_unit)


def _encoding_error(text: str) -> Broken | None:
    if "\0" in text:
        return Broken("holds a NUL character. Remove it; or, if the file is UTF-16, set `encoding`")
    if not text.isascii() and _UNDECODED.search(text):
        return Broken(
            "not text in the expected encoding. Save the file as UTF-8, or set `encoding` (cp1252, say)"
        )
    return None


def _plain_text(file: Iterable[str], unit: str) -> Rows:
    start, size, lines = 0, 0, list[str]()
    for number, line in enumerate(file, 1):
        if broken := _encoding_error(line):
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


class _RepeatedKeyError(Exception):
    """An object has a key twice. A JSON parser would silently keep only the last value."""

    def __str__(self) -> str:
        return f"an object has the key {self.args[0]!r} twice. Keep one"


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    made = dict(pairs)
    if len(made) < len(pairs):
        raise _RepeatedKeyError(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return made


# pandas writes a missing cell as NaN, which must not become the text "nan".
_DECODER = json.JSONDecoder(
    object_pairs_hook=_object, parse_constant=lambda name: None if name == "NaN" else float(name)
)


def _json(file: TextIO, kind: str, wanted: frozenset[str]) -> Rows:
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
    if kind == "json" and len(head) == 1 and (inner := _wrapped_records(head[0][1], wanted)):
        head = [(number, record) for record in inner]
    yield from itertools.chain(head, rows)


def _wrapped_records(value: object, wanted: frozenset[str]) -> list[object]:
    """Returns the list of records in a file that is one object, such as `{"version": 2, "data": [...]}`."""
    if not isinstance(value, dict) or wanted & set(map(column_name, value)):
        return []
    lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
    return lists[0] if len(lists) == 1 and "role" not in lists[0][0] else []


def _json_lines(lines: Iterable[str], first_number: int) -> Rows:
    for number, line in enumerate(lines, first_number):
        # Files that were joined with `cat` have byte-order marks in the middle.
        if line := line.strip().lstrip("\ufeff"):
            try:
                yield number, _encoding_error(line) or _DECODER.decode(line)
            except _RepeatedKeyError as error:
                yield number, Broken(str(error))
            except json.JSONDecodeError as error:
                yield number, Broken(f"not JSON ({error.msg}, column {error.colno})")
            except (ValueError, RecursionError):
                yield number, Broken("JSON that is nested too deeply, or has too long a number")


def _json_values(file: TextIO, buffer: str, number: int, *, in_list: bool) -> Rows:
    """Streams values that may span lines. ijson would reject NaN, alter lone surrogates and give no line numbers."""
    position = 0
    while True:
        start = cast(re.Match[str], _SEPARATORS.match(buffer, position)).end()
        number += buffer.count("\n", position, start)
        position = start
        if in_list and buffer.startswith("]", start):
            if buffer[start + 1 :].strip() or any(map(str.strip, iter(partial(file.read, _BLOCK), ""))):
                raise UnreadableError(
                    f"line {number}: more follows the list. Write one object a line, or one list"
                )
            return
        try:
            value, position = _DECODER.raw_decode(buffer, start)
        except _RepeatedKeyError as error:
            raise UnreadableError(f"line {number}: {error}") from None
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
        yield number, _encoding_error(buffer[start:position]) or value
        number += buffer.count("\n", start, position)


def _table(file: Iterator[str], delimiters: str, wanted: frozenset[str]) -> Rows:
    csv.field_size_limit(_LONGEST_RECORD)
    head = list(itertools.islice(file, _TITLE_LINES))
    try:
        above, delimiter = find_header(head, delimiters, wanted)
    except AmbiguousHeaderError as error:
        raise UnreadableError(str(error)) from None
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
        elif joined.strip() and not _repeats(header, row):
            yield number, _encoding_error(joined) or _table_record(header, row)


def _header(row: list[str], number: int) -> list[str]:
    if broken := _encoding_error("".join(row)):
        raise UnreadableError(f"line {number}: {broken.problem}")
    header = [column_name(cell) for cell in row]
    for name in filter(None, header):
        if header.count(name) > 1:
            raise UnreadableError(f"line {number}: two columns are named {name!r}. Rename one")
    return header


def _repeats(header: list[str], row: list[str]) -> bool:
    """Says whether a row repeats the header, as in joined files. With one column, it may as well be a record."""
    return sum(map(bool, header)) > 1 and [column_name(cell) for cell in row] == header


def _table_record(header: list[str], row: list[str]) -> dict[str, str] | Broken:
    named = max((index for index, name in enumerate(header, 1) if name), default=0)
    # Under a single column, a delimiter at the end of a line is part of the text.
    if len(row) < named or "".join(row[named:]).strip() or len(row) > len(header) == 1:
        return Broken(
            f"{len(row)} cells under {named} columns. Put quotes around a cell that holds the delimiter"
        )
    return {name: cell for name, cell in zip(header, row, strict=False) if name}


def _parquet(file: IO[bytes], *, can_seek: bool) -> Rows:
    import pyarrow
    import pyarrow.parquet

    with ExitStack() as stack:
        if not can_seek:
            # Parquet's index is at its end.
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, copy)
            file = copy
        try:
            table = pyarrow.parquet.ParquetFile(file, pre_buffer=False)
            names = table.schema_arrow.names
            if repeated := [name for name in names if names.count(name) > 1]:
                raise UnreadableError(f"two columns are named {repeated[0]!r}. Rename one")
            batches = table.iter_batches(256, use_threads=False)
            yield from enumerate((without_filling(row) for batch in batches for row in batch.to_pylist()), 1)
        except pyarrow.ArrowException as error:
            raise UnreadableError(f"not a whole Parquet file ({error})") from None


def without_filling(row: dict[str, Any]) -> dict[str, Any]:
    """Removes the nulls within a row's objects. Arrow gives each call the arguments of all others, as nulls."""

    def cleaned(value: object) -> object:
        if isinstance(value, dict):
            return {key: cleaned(item) for key, item in value.items() if item is not None or key == "content"}
        return list(map(cleaned, value)) if isinstance(value, list) else value

    return {name: cleaned(value) for name, value in row.items()}
