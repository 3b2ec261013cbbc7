"""Keeps a large model's weights in files while one process loads, merges or casts it, so that it needs little memory.

The weights stay ordinary tensors. The system reads them when they are used, and drops them when memory is short.
"""

import ctypes
import mmap
import platform
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

import torch

from launcher.workloads.models.arrivals import is_mapped, on_each_built_weight
from launcher.workloads.models.safetensors_layout import bytes_of
from launcher.workloads.stage_run import WorkloadError

IN_MEMORY_BYTES = 2**30
"""Weights stay in memory up to this total, so that a small model needs no disk."""
SMALLEST_BYTES = 2**20
_MADV_PAGEOUT = 21
_M_MMAP_THRESHOLD = -3


@dataclass
class _Scratch:
    folder: Path
    is_read_once: bool
    in_memory: int = 0

    def release(self, size: int) -> None:
        self.in_memory -= size


_active = ContextVar[_Scratch | None]("scratch", default=None)


@contextmanager
def in_folder(folder: Path, *, is_read_once: bool = False) -> Iterator[None]:
    """Lets weights go to files in `folder`. The files have no names, and vanish with their tensors or the process."""
    token = _active.set(_Scratch(folder, is_read_once))
    try:
        with on_each_built_weight(put_away):
            yield
    finally:
        _active.reset(token)


def put_away(weight: torch.Tensor) -> None:
    """Moves a weight's values to a file, if this is within `in_folder` and the memory for weights is used up."""
    scratch = _active.get()
    if scratch is None or weight.device.type != "cpu" or weight.nbytes < SMALLEST_BYTES or is_mapped(weight):
        return
    if scratch.in_memory + weight.nbytes <= IN_MEMORY_BYTES:
        scratch.in_memory += weight.nbytes
        weakref.finalize(weight.untyped_storage(), scratch.release, weight.nbytes)
        return
    try:
        with tempfile.NamedTemporaryFile(dir=scratch.folder, prefix=".weight-") as file:
            file.write(bytes_of(weight))
            file.flush()
            mapped = torch.from_file(file.name, shared=True, size=weight.numel(), dtype=weight.dtype)
    except OSError as error:
        raise WorkloadError(
            f"cannot keep a copy of the weights under {scratch.folder}: {error}. Make room, then resume."
        ) from error
    weight.data = mapped.view(weight.shape)


def done_with(weights: Iterable[torch.Tensor]) -> None:
    """Gives back the pages of mapped weights that will hardly be read again. Their values stay as they are."""
    scratch = _active.get()
    if not (scratch and scratch.is_read_once and sys.platform == "linux"):
        return
    for weight in weights:
        if weight.nbytes >= SMALLEST_BYTES and is_mapped(weight):
            before = weight.data_ptr() % mmap.PAGESIZE
            span = ctypes.c_void_p(weight.data_ptr() - before), ctypes.c_size_t(before + weight.nbytes)
            ctypes.CDLL(None).madvise(*span, _MADV_PAGEOUT)


def return_freed_memory() -> None:
    """Keeps glibc from holding on to freed tensors for the rest of the process, which can double its memory."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, SMALLEST_BYTES)
