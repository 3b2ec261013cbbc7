"""Reads the start of local data as its job will, so that a wrong column shows before submission."""

import io
import itertools
import os
from collections.abc import Mapping
from contextlib import redirect_stderr
from typing import Any

from launcher.settings.data_source import DataSource
from launcher.settings.files import formats
from launcher.workloads.data.prepared import is_prepared
from launcher.workloads.data.records import Records
from launcher.workloads.data.shapes import shape_named
from launcher.workloads.data.shards import Shard, find_shards
from launcher.workloads.stage_run import WorkloadError

_RECORDS = 50
_FILES = 3


class _FirstRows(Shard):
    def rows(self) -> formats.Rows:
        return itertools.islice(super().rows(), _RECORDS)


def problem_in(path: str, side: str, settings: Mapping[str, Any], shape: str) -> str | None:
    """Returns the first error in `path`, which is the `train_dir` or the `val_dir`, as `side` says."""
    source = DataSource.model_validate(settings)
    try:
        if is_prepared(path):
            return None
        # The readers' remarks belong in the job's log.
        with redirect_stderr(io.StringIO()):
            shards = find_shards(path, source, "train" if side == "train_dir" else "validation")
            files = [_FirstRows(shard.location, source) for shard in shards if os.path.isfile(shard.location)]
            found = list(Records(list(files[:_FILES]), 0, source.skip_broken_lines, shape_named(shape)))
    except WorkloadError as error:
        return None if isinstance(error.__context__, ImportError) else str(error)
    except ImportError:
        return None  # The job may have the format's library.
    except OSError as error:
        return f"cannot be read: {error.strerror}"
    return "holds no record" if 0 < len(files) <= _FILES and not found else None
