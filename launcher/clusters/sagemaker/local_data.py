"""Finds the files of this machine that a stage takes along."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator
from pathlib import Path

from launcher.bootstrap.sagemaker.s3 import files_under


def files_of(target: str, source: str) -> Iterator[tuple[str, Path]]:
    """Yields each file of a path or pattern, with its absolute path in the container less the first slash."""
    for match in [source] if os.path.exists(source) else glob.iglob(source, recursive=True):
        for file in files_under(Path(match)):
            place = file if target == source else Path(target, file.relative_to(source))
            yield str(place).lstrip("/"), file
