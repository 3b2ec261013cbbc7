"""Writes and reads a checkpoint's tensors with torch.distributed.checkpoint, as safetensors, never as pickles."""

import hashlib
import warnings
from collections.abc import Mapping
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Replicate, Shard

from launcher.agent import checkpoints
from launcher.workloads.training.collectives import gather_json, gather_rows

WEIGHTS = "weights"
OPTIMIZER = "optimizer"
FILE_BYTES = 2**29

Tensors = dict[str, torch.Tensor]

warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")


class _Writer(dcp.HuggingFaceStorageWriter):
    """Writes several small files for each rank, since a file is built in host memory at three times its size."""

    def write_data(self, plan: Any, planner: Any) -> Any:
        files, total = {}, 0
        for item in plan.items:
            files[item.index.fqn] = 1 + total // FILE_BYTES
            total += item.tensor_data.chunk.sizes.numel() * item.tensor_data.properties.dtype.itemsize
        divided = {"shard_index": _rank() + 1, "fqn_to_index_mapping": files}
        return super().write_data(replace(plan, storage_data=divided), planner)


class _OwnShare(dcp.DefaultSavePlanner):
    """Plans for this rank alone. torch would send the plans between the ranks as pickles."""

    def __init__(self, pieces: Tensors) -> None:
        """Lets a piece's hash choose its writer among the ranks that hold it. All ranks must call it."""
        super().__init__()
        self.set_up_planner(dict(pieces))
        items = self.create_local_plan().items
        own = torch.tensor([_hash(item) for item in items], dtype=torch.int64)
        rows = gather_rows(own)

        def holders(among: list[torch.Tensor]) -> torch.Tensor:
            hashes = torch.cat([own[:0], *among]).sort().values
            return torch.searchsorted(hashes, own, right=True) - torch.searchsorted(hashes, own)

        is_mine = own % holders(rows) == holders(rows[: _rank()])
        self._items = list(compress(items, is_mine.tolist()))

    def create_global_plan(self, all_plans: list[Any]) -> tuple[list[Any], Any]:
        return [replace(all_plans[0], items=self._items)], dcp.Metadata({})


def _hash(item: Any) -> int:
    place = f"{item.index.fqn} {list(item.tensor_data.chunk.offsets)}"
    return int.from_bytes(hashlib.sha256(place.encode()).digest()[:8]) >> 1


def _rank() -> int:
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


def write(folder: Path, tensors: Mapping[str, torch.Tensor]) -> list[Path]:
    """Writes this rank's pieces; all ranks must call it. A tensor that several hold is written once.

    Returns this rank's files. If one rank fails, all do.
    """
    pieces = {name: _in_blocks(tensor.detach()).contiguous() for name, tensor in tensors.items()}
    writer, error = _Writer(str(folder), save_distributed=True), None
    try:
        dcp.save(pieces, storage_writer=writer, planner=_OwnShare(pieces), no_dist=True)
    except dcp.CheckpointException as failure:
        error = next(iter(failure.failures.values()))[0]
    report = error and [getattr(error, "errno", None), getattr(error, "strerror", None) or str(error)]
    if first := next(filter(None, gather_json(report)), None):
        raise error or OSError(*first)
    return sorted(folder.glob(f"shard-{_rank() + 1:05d}-*"))


def _require_none_sealed(folder: Path) -> None:
    """Fails if the manifest lists files in this folder, so that a folder that has gone is not read as empty."""
    for top in folder.parents[:2]:
        sealed = checkpoints.read_manifest(top) if checkpoints.step_of(top) is not None else None
        if any((top / name).parent == folder for name in sealed or ()):
            raise checkpoints.CheckpointError(
                f"cannot read the checkpoint at {folder}: its files are missing"
            )


class Reader:
    """Fills tensors from a folder, however either side is sharded."""

    def __init__(self, folder: Path) -> None:
        self._storage = dcp.HuggingFaceStorageReader(str(folder))
        metadata = self._storage.read_metadata() if folder.is_dir() else dcp.Metadata({})
        if not metadata.state_dict_metadata:
            _require_none_sealed(folder)
        # The planner would otherwise open every file again for each call.
        self._storage.read_metadata = lambda: metadata
        self._saved = metadata.state_dict_metadata
        self.shapes: dict[str, torch.Size] = {name: entry.size for name, entry in self._saved.items()}

    def dtype(self, name: str) -> torch.dtype:
        return self._saved[name].properties.dtype

    @torch.no_grad()
    def fill(self, tensors: Mapping[str, torch.Tensor]) -> None:
        targets = {name: _in_blocks(tensor) for name, tensor in tensors.items()}
        if targets:
            dcp.load(dict(targets), storage_reader=self._storage, no_dist=True)
        for name, tensor in tensors.items():
            if targets[name] is not tensor:
                tensor.copy_(targets[name].redistribute(placements=tensor.placements))

    def whole(self, *names: str) -> Tensors:
        """Returns the named tensors, or all of them."""
        tensors = {
            name: torch.empty(self.shapes[name], dtype=self.dtype(name)) for name in names or self.shapes
        }
        self.fill(tensors)
        return tensors


def read_weights(checkpoint: Path) -> Tensors:
    """Returns the trained tensors of a checkpoint of any strategy, whole, by their names in memory."""
    return Reader(checkpoint / WEIGHTS).whole()


def _in_blocks(tensor: torch.Tensor) -> torch.Tensor:
    """Makes a rank's rows one block, which is all that a file can place. Tensor parallelism can interleave them."""
    if not isinstance(tensor, DTensor):
        return tensor
    plain = tuple(p if isinstance(p, Replicate) else Shard(p.dim) for p in tensor.placements)
    strided = any(hasattr(placement, "split_factor") for placement in tensor.placements)
    return tensor.redistribute(placements=plain) if strided else tensor
