"""Writes and reads a checkpoint's tensors, in the safetensors layout of torch.distributed.checkpoint."""

import hashlib
import json
import os
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain, compress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Replicate, Shard

from launcher.agent import checkpoints
from launcher.agent.checkpoints import Entry
from launcher.workloads.models import scratch
from launcher.workloads.models.safetensors_layout import FileLayout, bytes_of
from launcher.workloads.training.collectives import gather_rows

WEIGHTS = "weights"
OPTIMIZER = "optimizer"
FILE_BYTES = 2**29

Tensors = dict[str, torch.Tensor]

warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")


class Piece(NamedTuple):
    name: str
    offsets: list[int]
    """These say where it starts in the whole tensor."""
    values: torch.Tensor


def own_pieces(tensors: Mapping[str, torch.Tensor]) -> list[Piece]:
    """Returns the pieces that this rank is to write; all ranks must call it. They are views of the tensors.

    A piece's hash chooses its writer among the ranks that hold it. torch would send plans between them as pickles.
    """
    planner = dcp.DefaultSavePlanner()
    planner.set_up_planner({name: _in_blocks(tensor.detach()) for name, tensor in tensors.items()})
    items = planner.create_local_plan().items
    own = torch.tensor([_hash(item) for item in items], dtype=torch.int64)
    rows = gather_rows(own)

    def holders(among: list[torch.Tensor]) -> torch.Tensor:
        hashes = torch.cat([own[:0], *among]).sort().values
        return torch.searchsorted(hashes, own, right=True) - torch.searchsorted(hashes, own)

    is_mine = own % holders(rows) == holders(rows[: _rank()])
    return [
        Piece(item.index.fqn, list(item.tensor_data.chunk.offsets), planner.resolve_data(item))
        for item in compress(items, is_mine.tolist())
    ]


def _hash(item: Any) -> int:
    place = f"{item.index.fqn} {list(item.tensor_data.chunk.offsets)}"
    return int.from_bytes(hashlib.sha256(place.encode()).digest()[:8]) >> 1


def _rank() -> int:
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


def write(folder: Path, pieces: Sequence[Piece]) -> dict[Path, Entry]:
    """Writes this rank's pieces to the disk, in files of about `FILE_BYTES`. It makes no collective call."""
    files, total = defaultdict[int, list[Piece]](list), 0
    for piece in pieces:
        files[total // FILE_BYTES].append(piece)
        total += piece.values.nbytes
    folder.mkdir(parents=True, exist_ok=True)
    names = (
        f"shard-{_rank() + 1:05d}-model-{n + 1:05d}-of-{len(files):05d}.safetensors"
        for n in range(len(files))
    )
    return {
        folder / name: _write_file(folder / name, own)
        for name, own in zip(names, files.values(), strict=True)
    }


def _write_file(path: Path, pieces: Sequence[Piece]) -> Entry:
    """Hashes as it writes, tensor by tensor. safetensors would build the file in memory, and hold the GIL."""
    places = json.dumps({piece.name: {"saved_offsets": piece.offsets} for piece in pieces})
    values = {piece.name: piece.values for piece in pieces}
    layout = FileLayout.of(values, {"DCP_SHARDING_INFO": places, "DCP_VERSION": "1.0"})
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for block in chain([layout.header], (bytes_of(values[name]) for name in layout.offsets)):
            file.write(block)
            digest.update(block)
        file.flush()
        os.fsync(file.fileno())
        return Entry(file.tell(), digest.hexdigest())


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
        tensors = {name: torch.empty(self.shapes[name], dtype=self.dtype(name)) for name in names}
        self.fill(tensors)
        return tensors


def read_weights(checkpoint: Path) -> Tensors:
    """Returns the trained tensors of a checkpoint of any strategy, whole, by their names in memory."""
    reader, weights = Reader(checkpoint / WEIGHTS), Tensors()
    for name in reader.shapes:
        weights |= reader.whole(name)
        scratch.put_away(weights[name])
    return weights


def _in_blocks(tensor: torch.Tensor) -> torch.Tensor:
    """Makes a rank's rows one block, which is all that a file can place. Tensor parallelism can interleave them."""
    if not isinstance(tensor, DTensor):
        return tensor
    plain = tuple(p if isinstance(p, Replicate) else Shard(p.dim) for p in tensor.placements)
    strided = any(hasattr(placement, "split_factor") for placement in tensor.placements)
    return tensor.redistribute(placements=plain) if strided else tensor
