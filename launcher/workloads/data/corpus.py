"""Writes the CORPUS artifact: JSON lines under `train/` and `validation/`."""

import datetime
import decimal
import gzip
import json
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from launcher.agent.files import atomic_file
from launcher.settings.builtin_data import Record
from launcher.workloads.data.shards import SPLITS, Split
from launcher.workloads.stage_run import WorkloadError

_SUFFIX = ".jsonl.gz"
_FAST_COMPRESSION = 3


def _as_json(value: object) -> str:
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal):
        return str(value)
    raise WorkloadError(f"a column holds {type(value).__name__}, which JSON cannot. Use data of text alone.")


def json_line(record: Record) -> bytes:
    # A lone surrogate becomes the JSON escape that it was read from.
    return json.dumps(record, ensure_ascii=False, default=_as_json).encode(errors="backslashreplace") + b"\n"


def write_shard(folder: Path, name: str, lines: Iterable[tuple[Split, bytes]]) -> list[Path]:
    """Writes a file for each split that has lines. Even an empty file would count as validation data."""
    paths = {side: folder / side / f"{name}{_SUFFIX}" for side in SPLITS}
    files: dict[Split, gzip.GzipFile] = {}
    with ExitStack() as stack:
        for side, line in lines:
            if side not in files:
                raw = stack.enter_context(atomic_file(paths[side], parents=True))
                files[side] = stack.enter_context(gzip.GzipFile("", "wb", _FAST_COMPRESSION, raw, mtime=0))
            files[side].write(line)
    for side in paths.keys() - files.keys():
        paths[side].unlink(missing_ok=True)
    return [paths[side] for side in files]


def remove_other_shards(folder: Path, names: Iterable[str]) -> None:
    """Deletes what an earlier attempt made of shards that the data no longer has."""
    wanted = {f"{name}{_SUFFIX}" for name in names}
    for side in SPLITS:
        for path in (folder / side).glob(f"{'[0-9]' * 5}-*{_SUFFIX}"):
            if path.name not in wanted:
                path.unlink()
