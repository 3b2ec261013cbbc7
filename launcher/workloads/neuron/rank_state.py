"""Stores one rank's state in one safetensors file. optimum-neuron cannot resume, and its checkpoints are pickles."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file


def write(file: Path, state: Any) -> None:
    """Writes `state`, which may hold tensors, dicts, lists, tuples and plain values."""
    tensors: dict[str, torch.Tensor] = {}

    def outline(value: Any) -> Any:
        if torch.is_tensor(value):
            name = str(len(tensors))
            tensors[name] = value.detach().to("cpu", copy=True).contiguous()
            return {"tensor": name}
        if isinstance(value, dict):
            return {"dict": [[key, outline(child)] for key, child in value.items()]}
        if isinstance(value, tuple):
            return {"tuple": list(map(outline, value))}
        return list(map(outline, value)) if isinstance(value, list) else value

    described = json.dumps({"format": 1, "state": outline(state)})
    save_file(tensors, file, {"outline": described})


def read(file: Path) -> Any:
    with safe_open(file, "pt") as stored:

        def filled(value: Any) -> Any:
            if not isinstance(value, dict):
                return list(map(filled, value)) if isinstance(value, list) else value
            if "tensor" in value:
                return stored.get_tensor(value["tensor"])
            if "tuple" in value:
                return tuple(map(filled, value["tuple"]))
            return {key: filled(child) for key, child in value["dict"]}

        return filled(json.loads(stored.metadata()["outline"])["state"])
