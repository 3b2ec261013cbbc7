"""Keeps examples in an Arrow file, each with the file and line of its record."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from launcher.agent.files import atomic_file
from launcher.workloads.data.account import Entry
from launcher.workloads.tokens.examples import Example
from launcher.workloads.training.data_order import Numbers

_ROWS_AT_ONCE = 4096
_LISTS = {**dict.fromkeys(("input_ids", "labels", "token_type_ids"), pa.int32()), "target": pa.float64()}
_SCHEMA = pa.schema(
    [
        *((name, pa.list_(kind)) for name, kind in _LISTS.items()),
        *(("file", pa.string()), ("line", pa.int64()), ("record", pa.int64())),
    ]
)


class ExampleFile:
    """Reads each example only when it is asked for."""

    def __init__(self, path: Path) -> None:
        self._table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
        self._columns = {name: self._table[name] for name in _LISTS if name in self._table.column_names}

    def __len__(self) -> int:
        return int(self._table.num_rows)

    def __getitem__(self, index: int) -> Example:
        cells = {name: column[index] for name, column in self._columns.items()}
        return {name: cell.values.to_numpy().tolist() for name, cell in cells.items() if cell.is_valid}

    def origin(self, index: int) -> dict[str, Any] | None:
        """Returns the fields of an `Origin`. Where documents are joined, it is the one in which the example ends."""
        if "record" not in self._table.column_names:
            return None
        file, number, line = (self._table[name][index].as_py() for name in ("file", "record", "line"))
        return {"file": file, "number": number, "line": line}

    def lengths(self) -> Numbers:
        chunks = (chunk.value_lengths().to_numpy() for chunk in self._table["input_ids"].chunks)
        return np.concatenate([np.empty(0, np.int64), *chunks])

    @property
    def longest(self) -> int:
        return int(self.lengths().max(initial=0))

    @staticmethod
    @contextmanager
    def writing(path: Path) -> Iterator[Callable[[Entry, Example], None]]:
        """Gives the function that adds an example. The file appears once the block has ended."""
        rows: list[dict[str, Any]] = []
        with atomic_file(path, parents=True) as file, pa.ipc.new_file(file, _SCHEMA) as writer:

            def add(entry: Entry, example: Example) -> None:
                name = entry.file.encode(errors="replace")
                # Arrow copies a NumPy array in one piece, and any other sequence number by number.
                lists = {key: np.asarray(row) for key, row in example.items()}
                rows.append({**lists, "file": name, "line": entry.line, "record": entry.number})
                if len(rows) == _ROWS_AT_ONCE:
                    writer.write_batch(pa.RecordBatch.from_pylist(rows, _SCHEMA))
                    rows.clear()

            yield add
            if rows:
                writer.write_batch(pa.RecordBatch.from_pylist(rows, _SCHEMA))
