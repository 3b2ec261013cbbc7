"""Makes a model whose weights come from no stored model: they are drawn, or left blank for a checkpoint to fill."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from launcher.agent.files import read_json
from launcher.workloads import models, transformers_internals
from launcher.workloads.models.structure import replace_parameters
from launcher.workloads.training import undrawn
from launcher.workloads.training.saved_model import trained_tensors


@dataclass(frozen=True)
class _Slices:
    """Stands for a tensor in a file, of which transformers reads only a rank's part."""

    values: torch.Tensor

    def get_shape(self) -> list[int]:
        return list(self.values.shape)

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self.values[index].clone(memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class FreshWeights:
    auto_class: Any
    config: Any
    trust_remote_code: bool
    options: dict[str, Any]
    """These are for `from_pretrained`."""

    def drawn(self, *, whole: bool) -> Any:
        """Draws the same weights for any strategy and any number of ranks. Unless `whole`, large ones stay undrawn."""
        model = self._undrawn()
        if "distributed_config" in self.options:
            parts = {name: _Slices(value.detach()) for name, value in trained_tensors(model).items()}
            return self._loaded(model, parts, torch.float32)
        if whole:
            replace_parameters(model, undrawn.drawn)
        return model

    def write(self, folder: Path) -> None:
        """Stores the drawn weights, for ZeRO-3 to read."""
        with transformers_internals.without_zero3():
            model = self.drawn(whole=True)
        transformers_internals.save_from_this_rank(model, folder)

    def blank(self, checkpoint: Path, *, whole: bool) -> Any:
        """Returns a stored model as loading would give it, but with zeros. Unless `whole`, they take no memory."""
        model, dtype = self._undrawn(), self.options["dtype"]
        if dtype == "auto":
            # Buffers that no file holds are made in this type.
            dtype = self.config.dtype or getattr(torch, read_json(checkpoint / "config.json")["dtype"])
        is_real, zeros = whole or "distributed_config" in self.options, dict[str, Any]()
        for name, value in trained_tensors(model).items():
            zero = torch.zeros((), dtype=dtype if value.is_floating_point() else value.dtype).expand(
                value.shape
            )
            zeros[name] = _Slices(zero) if is_real or not isinstance(value, undrawn.Undrawn) else zero
        blank = self._loaded(model, zeros, dtype)
        blank.name_or_path = blank.config.name_or_path = self.config.name_or_path
        if (checkpoint / "generation_config.json").exists():
            blank.generation_config = transformers.GenerationConfig.from_pretrained(checkpoint)
        return blank

    def _plain_config(self) -> Any:
        config = copy.deepcopy(self.config)
        vars(config).pop("quantization_config", None)
        return config

    def _undrawn(self) -> Any:
        options = {name: value for name, value in self.options.items() if name == "attn_implementation"}
        options |= {"dtype": torch.float32, "trust_remote_code": self.trust_remote_code}
        return undrawn.new_model(self.auto_class, self._plain_config(), **options)

    def _loaded(self, like: Any, tensors: dict[str, Any], dtype: torch.dtype) -> Any:
        options: dict[str, Any] = self.options | {"dtype": dtype, "state_dict": tensors}
        return models.load_weights(None, like.config, type(like), **options)
