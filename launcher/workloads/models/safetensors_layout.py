"""Lays out a safetensors file, so that it can be written tensor by tensor. The library wants all tensors at once."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import safetensors.torch
import torch


@dataclass(frozen=True)
class FileLayout:
    header: bytes
    offsets: dict[str, int]
    """These say where each tensor starts in the file, and are in the file's order."""

    @classmethod
    def of(cls, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> "FileLayout":
        """Reads only the tensors' shapes and types."""
        index: dict[str, Any] = {}
        end = 0
        # With the widest type first, every tensor is aligned.
        for name, values in sorted(tensors.items(), key=lambda entry: -entry[1].itemsize):
            span = [end, end := end + values.nbytes]
            index[name] = {
                "dtype": _type_name(values.dtype),
                "shape": list(values.shape),
                "data_offsets": span,
            }
        text = json.dumps({"__metadata__": {**metadata, "format": "pt"}, **index}).encode()
        text += b" " * (-len(text) % 8)
        header = len(text).to_bytes(8, "little") + text
        return cls(header, {name: len(header) + entry["data_offsets"][0] for name, entry in index.items()})


def bytes_of(values: torch.Tensor) -> Any:
    return values.detach().contiguous().cpu().reshape(-1).view(torch.uint8).numpy()


@cache
def _type_name(dtype: torch.dtype) -> str:
    return str(json.loads(safetensors.torch.save({"one": torch.empty(0, dtype=dtype)})[8:])["one"]["dtype"])
