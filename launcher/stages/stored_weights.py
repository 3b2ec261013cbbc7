"""Counts the parameters in a model's folder from the index or the headers of its weights, without reading them."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

INDEX = "model.safetensors.index.json"
_OLDER_INDEX = "pytorch_model.bin.index.json"
_LARGEST_HEADER = 2**27
_MOST_PARAMETERS = 2**50
_UNREADABLE = (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


def stored_parameters(folder: Path, dtype: object) -> int | None:
    """Returns the count, if the files give it. An index may have only the bytes, which are of the config's `dtype`."""
    ways: tuple[Callable[[], object], ...] = (
        lambda: _header(folder / "model.safetensors"),
        lambda: _index(folder / INDEX)["metadata"]["total_parameters"],
        lambda: sum(_header(folder / name) for name in set(_index(folder / INDEX)["weight_map"].values())),
        lambda: _in_bytes(folder / INDEX, dtype),
        lambda: _in_bytes(folder / _OLDER_INDEX, dtype),
    )
    for count in ways:
        with suppress(*_UNREADABLE):
            if type(found := count()) is int and 0 < found < _MOST_PARAMETERS:
                return found
    return None


def _index(file: Path) -> Any:
    with _regular(file).open("rb") as stream:
        return json.loads(stream.read(_LARGEST_HEADER))


def _in_bytes(index: Path, dtype: object) -> Any:
    return _index(index)["metadata"]["total_size"] // (4 if dtype == "float32" else 2)


def _header(file: Path) -> int:
    with _regular(file).open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        tensors = json.loads(stream.read(length if length <= _LARGEST_HEADER else 0))
    return sum(math.prod(map(int, one["shape"])) for name, one in tensors.items() if name != "__metadata__")


def _regular(file: Path) -> Path:
    """Refuses a pipe, which would block."""
    if not file.is_file():
        raise FileNotFoundError(file)
    return file
