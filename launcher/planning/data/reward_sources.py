"""Looks in local data for a `data_source` that has no rule, where that column picks the reward."""

import io
import itertools
from collections.abc import Iterable, Mapping
from contextlib import redirect_stderr, suppress
from typing import Any

from launcher.settings.example_data import ExampleSource
from launcher.settings.files.table_header import column_name
from launcher.workloads.data.records import Records
from launcher.workloads.data.shards import Shard, find_shards
from launcher.workloads.rlhf.verl_rewards import rule_for
from launcher.workloads.stage_run import WorkloadError

_COLUMN = "data_source"
_MOST_RECORDS = 100_000
"""Of a format that has no columns to read apart, a launch waits for this many records."""


def source_without_rule(details: Mapping[str, Any]) -> str | None:
    """Returns the job's error for the data at `here`, which the key `side` of the settings `source` names."""
    source, side = ExampleSource.model_validate(details["source"]), details["side"]
    reading = next(reading for key, _, reading in source.places() if key == side)
    try:
        # The job may have the format's library, and the readers' remarks belong in its log.
        with suppress(ImportError, OSError), redirect_stderr(io.StringIO()):
            shards = find_shards(details["here"], reading, "validation" if side == "val_dir" else "train")
            columns = {shard.location: _whole_column(shard) for shard in shards}
            others = [shard for shard in shards if columns[shard.location] is None]
            records = itertools.islice(Records(others, 0, source.skip_broken_lines), _MOST_RECORDS)
            in_records = (record.get(_COLUMN) for record in records)
            for name in itertools.chain(*filter(None, columns.values()), in_records):
                rule_for(name)
    except WorkloadError as error:
        return None if isinstance(error.__context__, ImportError) else str(error)
    return None


def _whole_column(shard: Shard) -> Iterable[object] | None:
    """Returns the distinct values in a Parquet file's column, or None if the file must be read record by record."""
    if not shard.location.endswith(".parquet"):
        return None
    import pyarrow.parquet

    wanted = column_name(shard.reading.columns.get(_COLUMN, _COLUMN))
    with suppress(pyarrow.ArrowException), pyarrow.parquet.ParquetFile(shard.location) as file:
        for name in (name for name in file.schema_arrow.names if column_name(name) == wanted):
            return list(file.read([name]).column(0).unique().to_pylist())
    return None
