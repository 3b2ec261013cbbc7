"""A checkpoint's tensors: torch.distributed.checkpoint, on safetensors so that nothing is pickled."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Replicate, Shard

WEIGHTS = "weights"
OPTIMIZER = "optimizer"
FILE_BYTES = 2**29

Tensors = dict[str, torch.Tensor]

warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")


class _Writer(dcp.HuggingFaceStorageWriter):
    """A file is built in host memory, at three times its size, so each rank writes several small ones."""

    def write_data(self, plan: Any, planner: Any) -> Any:
        files, total = {}, 0
        for item in plan.items:
            files[item.index.fqn] = 1 + total // FILE_BYTES
            total += item.tensor_data.chunk.sizes.numel() * item.tensor_data.properties.dtype.itemsize
        divided = {**plan.storage_data, "fqn_to_index_mapping": files}
        return super().write_data(replace(plan, storage_data=divided), planner)


def write(folder: Path, tensors: Mapping[str, torch.Tensor]) -> list[Path]:
    """Collective. Each rank writes its pieces, and a tensor that several hold is written once.

    Returns this rank's files.
    """
    together = torch.distributed.is_initialized()
    pieces = {name: _in_blocks(tensor.detach()).contiguous() for name, tensor in tensors.items()}
    writer = _Writer(str(folder), save_distributed=True)
    try:
        dcp.save(pieces, storage_writer=writer, no_dist=not together)
    except dcp.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None
    rank = torch.distributed.get_rank() if together else 0
    return sorted(folder.glob(f"shard-{rank + 1:05d}-*"))


class Reader:
    """Fills tensors from a folder, however either side is sharded."""

    def __init__(self, folder: Path) -> None:
        self._storage = dcp.HuggingFaceStorageReader(str(folder))
        metadata = self._storage.read_metadata() if folder.is_dir() else dcp.Metadata({})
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
        """The named tensors, or all of them."""
        tensors = {
            name: torch.empty(self.shapes[name], dtype=self.dtype(name)) for name in names or self.shapes
        }
        self.fill(tensors)
        return tensors


def read_weights(checkpoint: Path) -> Tensors:
    """The trained tensors of a checkpoint of any strategy, whole, by their names in memory."""
    return Reader(checkpoint / WEIGHTS).whole()


def _in_blocks(tensor: torch.Tensor) -> torch.Tensor:
    """Tensor parallelism can interleave a rank's rows, and a file can only place one block."""
    if not isinstance(tensor, DTensor):
        return tensor
    plain = tuple(p if isinstance(p, Replicate) else Shard(p.dim) for p in tensor.placements)
    strided = any(hasattr(placement, "split_factor") for placement in tensor.placements)
    return tensor.redistribute(placements=plain) if strided else tensor
