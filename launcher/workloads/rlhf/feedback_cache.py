"""Tokenizes a stage's pairs or prompts once, into Arrow files that all ranks map and that later attempts reuse."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from launcher.agent.files import atomic_file, write_json
from launcher.workloads.data.account import Account
from launcher.workloads.data.records import Records
from launcher.workloads.data.shards import SPLITS, Split
from launcher.workloads.tokens.all_cores import Tokenize, on_all_cores
from launcher.workloads.tokens.prompting import Prompting
from launcher.workloads.training.data_record import DataRecord, TokenDigest
from launcher.workloads.training.stored_tokens import StoredTokens

Row = dict[str, Any]

_IDS = pa.list_(pa.int32())
_ORIGIN = ("origin", pa.struct([("file", pa.string()), ("number", pa.int64()), ("line", pa.int64())]))
_SCHEMAS = {
    "pair": pa.schema([*((f"{name}_ids", _IDS) for name in ("prompt", "chosen", "rejected")), _ORIGIN]),
    "prompt": pa.schema([("ids", _IDS), ("record", pa.string()), _ORIGIN]),
}
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class FeedbackCache(StoredTokens):
    shape: str
    """This is `pair` or `prompt`."""
    prompting: Prompting
    tokenize: Tokenize[Row]

    def table(self, side: Split) -> Any:
        return pa.ipc.open_file(pa.memory_map(str(self.folder / f"{side}.arrow"))).read_all()

    def _fill(self, records: Records, record: DataRecord, stamps: list[object]) -> Account:
        account, digest, sizes = Account(), TokenDigest(self.width, record.today), Counter[str]()
        entries = record.as_when_begun(records.entries(account), self.shape, self.prompting)
        with ExitStack() as stack:
            schema = _SCHEMAS[self.shape]
            add = {s: stack.enter_context(_writing(self.folder / f"{s}.arrow", schema)) for s in SPLITS}
            for entry, row in on_all_cores(self.tokenize, entries, account, self.prompting):
                file = entry.file.encode(errors="replace")
                add[entry.side](row | {"origin": {"file": file, "number": entry.number, "line": entry.line}})
                digest.add(*(ids for name, ids in row.items() if name != "record"))
                if entry.side == "train":
                    sizes[entry.part] += 1
            # Refused now, changed data leaves the tokens that the run began with in place.
            record.require_same(account, digest.saved())
            self._notes_file.unlink(missing_ok=True)
        notes = {"stamps": stamps, "account": account.saved(), "tokens": digest.saved(), "sizes": sizes}
        write_json(self._notes_file, notes | {"formats": sorted(self.prompting.used)})
        return account


@contextmanager
def _writing(path: Path, schema: Any) -> Iterator[Callable[[Row], None]]:
    """Gives the function that adds a row. The file appears once the block has ended."""
    rows: list[Row] = []
    with atomic_file(path, parents=True) as file, pa.ipc.new_file(file, schema) as writer:

        def add(row: Row) -> None:
            rows.append(row)
            if len(rows) == _ROWS_AT_ONCE:
                writer.write_batch(pa.RecordBatch.from_pylist(rows, schema))
                rows.clear()

        yield add
        if rows:
            writer.write_batch(pa.RecordBatch.from_pylist(rows, schema))
