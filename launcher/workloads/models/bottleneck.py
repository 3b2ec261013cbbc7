"""Implements bottleneck adapters (Houlsby et al., 2019), which PEFT does not have: add, save and load them."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.pytorch_utils import Conv1D

from launcher.workloads.models.structure import towers
from launcher.workloads.stage_run import WorkloadError

CONFIG_FILE = "bottleneck_config.json"
WEIGHTS_FILE = "bottleneck_model.safetensors"

# The last projection of an attention or feed-forward sublayer, in the families that we know.
_SUBLAYER_ENDS = (
    r"o_proj|out_proj|c_proj|down_proj|fc2|dense_4h_to_h|o|wo"
    r"|output\.dense|(self_)?attention\.dense|attention\.output|feed_forward\.value"
)


@dataclass(frozen=True)
class BottleneckConfig:
    base_model_name_or_path: str
    rank: int
    dropout: float = 0.0
    target_modules: tuple[str, ...] = ()
    revision: str | None = None
    """This is the base model's commit on the hub."""
    spares_towers: bool = True
    """Only a stored adapter may have layers in the towers."""

    def save_pretrained(self, folder: Path | str) -> None:
        text = json.dumps({"format": 1, **asdict(self)}, indent=2)
        (Path(folder) / CONFIG_FILE).write_text(text, encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "BottleneckConfig":
        saved = json.loads((folder / CONFIG_FILE).read_text(encoding="utf-8"))
        targets = tuple(saved["target_modules"])
        fields = (saved["base_model_name_or_path"], saved["rank"], saved["dropout"], targets)
        return cls(*fields, saved.get("revision"), saved.get("spares_towers", False))


class Bottleneck(nn.Module):
    """Computes x + up(gelu(down(x))). `up` starts at zero, so training starts from the base model exactly."""

    def __init__(self, width: int, config: BottleneckConfig) -> None:
        super().__init__()
        self.down = nn.Linear(width, config.rank, dtype=torch.float32)
        self.up = nn.Linear(config.rank, width, dtype=torch.float32)
        self.dropout = nn.Dropout(config.dropout)
        nn.init.zeros_(self.up.weight)
        nn.init.zeros_(self.up.bias)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        narrow = nn.functional.gelu(self.down(hidden.to(self.down.weight.dtype)))
        return hidden + self.dropout(self.up(narrow)).to(hidden.dtype)


def _apply(module: Any, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
    return module.bottleneck(output)


def attach(model: Any, config: BottleneckConfig) -> Any:
    """Freezes the model and puts an adapter after each target. The model keeps its class and its names."""
    ends = "|".join(map(re.escape, config.target_modules)) or _SUBLAYER_ENDS
    frozen = tuple(f"{name}." for name in towers(model) if config.spares_towers)
    targets = [
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
        and re.search(rf"(^|\.)({ends})$", name)
        and not f"{name}.".startswith(frozen)
    ]
    if not targets:
        raise WorkloadError(
            f"{type(model).__name__} has no linear layer named {ends} to put an adapter after. "
            "Name the layers in model.peft.target_modules."
        )
    model.requires_grad_(False)
    for module in targets:
        width = module.nf if isinstance(module, Conv1D) else module.out_features
        module.bottleneck = Bottleneck(width, config).to(module.weight.device).train(model.training)
        module.register_forward_hook(_apply)
    model.bottleneck_config = config
    return model


def save(config: BottleneckConfig, weights: Mapping[str, torch.Tensor], folder: Path) -> None:
    config.save_pretrained(folder)
    save_file({name: weight.contiguous() for name, weight in weights.items()}, folder / WEIGHTS_FILE)


def load(model: Any, folder: Path) -> Any:
    attach(model, BottleneckConfig.read(folder))
    weights = load_file(folder / WEIGHTS_FILE)
    if set(weights) != {name for name, _ in model.named_parameters() if ".bottleneck." in name}:
        raise WorkloadError(
            f"the adapter in {folder} was trained on another architecture than its base model"
        )
    model.load_state_dict(weights, strict=False)
    return model
