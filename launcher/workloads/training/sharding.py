"""Shards a model under FSDP so that a rank reads or draws only its own part of each weight."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from launcher.workloads.models.arrivals import on_each_built_weight
from launcher.workloads.models.scratch import return_freed_memory
from launcher.workloads.models.structure import blocks, replace_parameters

_EMPTY = "meta"


@dataclass(frozen=True)
class Sharding:
    mesh: DeviceMesh
    """Its last dimension spans one copy of the model."""
    device: torch.device
    compute_dtype: torch.dtype

    def build(self, load: Callable[[], Any]) -> Any:
        """Returns the model that `load` gives, sharded. Its weights should be mapped from files, or undrawn."""
        if self.device.type == "cpu":
            return_freed_memory()
        parts: dict[nn.Parameter, torch.Tensor] = {}

        def keep_own_part(value: nn.Parameter) -> None:
            parts[value] = self._own_part(value).to("cpu", copy=True)
            value.data = value.new_full((), torch.nan).expand(value.shape)

        with on_each_built_weight(keep_own_part):
            model = load()
        own = {
            name: parts.pop(value) if value in parts else self._own_part(value)
            for name, value in model.named_parameters()
        }
        self._shard_empty(model)
        with torch.no_grad():
            for name, value in model.named_parameters():
                value.to_local().copy_(own.pop(name))
        return model

    def _shard_empty(self, model: Any) -> None:
        buffers = [(one, *entry) for one in model.modules() for entry in one.named_buffers(recurse=False)]
        replace_parameters(model, self._without_values)
        policy = MixedPrecisionPolicy(param_dtype=self.compute_dtype, reduce_dtype=torch.float32)
        for unit in (*blocks(model), model):
            fully_shard(unit, mesh=self.mesh, mp_policy=policy, shard_placement_fn=self._split_of)
        model.to_empty(device=self.device)
        for module, name, values in buffers:
            setattr(module, name, values.to(self.device))

    def _without_values(self, value: nn.Parameter) -> torch.Tensor:
        dtype = torch.float32 if value.requires_grad else self.compute_dtype
        return torch.empty(value.shape, dtype=dtype, device=_EMPTY)

    def _own_part(self, value: torch.Tensor) -> torch.Tensor:
        dim, rank = self._split_of(value).dim, self.mesh.get_local_rank(self.mesh.ndim - 1)
        share = -(-value.shape[dim] // self.mesh.size(-1))
        return value.detach()[(slice(None),) * dim + (slice(rank * share, (rank + 1) * share),)]

    def _split_of(self, value: torch.Tensor) -> Shard:
        """Picks the dimension to shard. FSDP pads the first, so 8 experts on 32 ranks would take fourfold room."""
        degree = self.mesh.size(-1)
        is_uneven = value.dim() == 3 and value.shape[0] % degree
        return Shard(1 if is_uneven and value.shape[1] % degree == 0 else 0)
