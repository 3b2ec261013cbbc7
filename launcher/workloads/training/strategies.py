"""Defines how ranks share a model: DDP, FSDP, tensor and expert parallelism. DeepSpeed's ZeRO is in zero.py.

A strategy puts the model on its devices, proves that it did, and turns the state into tensors and back.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from launcher.settings.training import ModelSettings, Precision
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.training.saved_model import trained_tensors
from launcher.workloads.training.sharding import Sharding
from launcher.workloads.training.tensor_files import OPTIMIZER, WEIGHTS, Reader, Tensors
from launcher.workloads.training.world import World
from validations import flops

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_VALUES_AT_ONCE = 2**22


@dataclass
class Snapshot:
    """Holds this rank's part of a model and its optimiser. Optimiser entries are named `<parameter>/<key>`."""

    weights: Tensors = field(default_factory=dict)
    moments: Tensors = field(default_factory=dict)
    scalars: dict[str, Any] = field(default_factory=dict)


@dataclass
class Strategy:
    """Runs DDP, or one process: every rank holds everything."""

    settings: ModelSettings
    world: World
    precision: Precision

    owns_gradients: ClassVar[bool] = False
    """The model reduces its own gradients, and must not be wrapped in DDP."""

    @property
    def name(self) -> str:
        return "ddp"

    @property
    def shards_weights(self) -> bool:
        return self.owns_gradients

    @property
    def _ranks_on_a_batch(self) -> int:
        return self.settings.tensor_model_parallel_degree * self.settings.context_parallel_degree

    @property
    def data_parallel(self) -> int:
        return self.world.size // self._ranks_on_a_batch

    @property
    def data_rank(self) -> int:
        """Returns the data-parallel rank. Ranks that share this number see the same batch."""
        return self.world.rank // self._ranks_on_a_batch

    @property
    def compute_dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def peak_flops(self) -> float | None:
        """Returns what one device can compute in a second, if that is known for it and this precision."""
        is_narrow = self.world.device.type == "cuda" and self.precision != "fp32"
        return flops.peak_flops(torch.cuda.get_device_name(self.world.device)) if is_narrow else None

    def autocast(self) -> Any:
        dtype = self.compute_dtype
        return torch.autocast(self.world.device.type, dtype, enabled=dtype is not torch.float32)

    def announce(self) -> None:
        world = self.world
        world.print(f"running {self.name} on {world.size} x {world.device.type}, {self.precision}")

    def trainer_arguments(self) -> dict[str, Any]:
        return {}

    def load_options(self) -> dict[str, Any]:
        """Returns options for `from_pretrained`. A frozen base model needs no fp32 copy."""
        return {"dtype": self.compute_dtype if self.settings.peft.peft_type else torch.float32}

    def build(self, load: Callable[[], Any]) -> Any:
        """Returns the model that `load` gives with any adapter, sharded. The training loop wraps it in DDP."""
        model = load()
        # PEFT widens its own layers, but not a head that learns beside them.
        for value in model.parameters() if self.settings.peft.peft_type else ():
            if value.requires_grad:
                value.data = value.data.float()
        return model

    def is_running(self, model: Any, wrapped: Any) -> bool:
        inner = getattr(wrapped, "_orig_mod", wrapped)
        return self.world.size == 1 or isinstance(inner, nn.parallel.DistributedDataParallel)

    def verify(self, model: Any, wrapped: Any) -> None:
        """Fails unless this strategy is really running, since the libraries fall back to another one silently."""
        if not self.is_running(model, wrapped):
            raise WorkloadError(
                f"{self.name} was asked for, but the model runs as a {type(wrapped).__name__}"
            )

    def reshard(self, model: Any) -> None:
        """Shards again the weights that a forward pass with no backward pass has left gathered."""
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def local_checksum(self, model: Any) -> int:
        """Returns a checksum of this rank's pieces of the parameters that learn."""
        self.reshard(model)
        learning = (getattr(value, "ds_tensor", value) for value in model.parameters() if value.requires_grad)
        return hash(tuple(bit_sum(v.to_local() if isinstance(v, DTensor) else v) for v in learning))

    def parameter_counts(self, model: Any) -> tuple[int, int]:
        """Returns the number of parameters that this rank holds, and the whole model's."""
        self.reshard(model)
        local = (value.to_local() if isinstance(value, DTensor) else value for value in model.parameters())
        return sum(value.numel() for value in local), sum(value.numel() for value in model.parameters())

    def whole_weights(self, model: Any) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields each trained tensor whole, as this rank computes with it. All ranks must call it."""
        self.reshard(model)
        for name, value in trained_tensors(model).items():
            yield name, (value.full_tensor() if isinstance(value, DTensor) else value).detach()

    def snapshot(self, model: Any, optimizer: Any) -> Snapshot:
        self.reshard(model)
        snapshot = Snapshot(trained_tensors(model))
        for name, parameter in snapshot.weights.items():
            for key, value in optimizer.state.get(parameter, {}).items():
                if not torch.is_tensor(value):
                    snapshot.scalars[f"{name}/{key}"] = value
                elif value.dim() == 0:
                    snapshot.scalars[f"{name}/{key}"] = {"tensor": value.item()}
                else:
                    snapshot.moments[f"{name}/{key}"] = value
        return snapshot

    def restore_weights(self, model: Any, folder: Path) -> None:
        self.reshard(model)
        weights = trained_tensors(model)
        reader = Reader(folder / WEIGHTS)
        require_same_model(folder, reader, {name: value.shape for name, value in weights.items()})
        reader.fill(weights)

    def restore(self, model: Any, optimizer: Any, folder: Path, scalars: dict[str, Any]) -> None:
        self.restore_weights(model, folder)
        weights, reader = trained_tensors(model), Reader(folder / OPTIMIZER)
        moments = {}
        for entry, shape in reader.shapes.items():
            parameter, dtype = weights[entry.partition("/")[0]], reader.dtype(entry)
            is_alike = shape == parameter.shape
            moments[entry] = (
                torch.empty_like(parameter, dtype=dtype) if is_alike else torch.empty(shape, dtype=dtype)
            )
        reader.fill(moments)
        numbers = {
            id(parameter): number
            for number, parameter in enumerate(p for group in optimizer.param_groups for p in group["params"])
        }
        state: dict[int, dict[str, Any]] = {}
        for entry, value in (moments | scalars).items():
            name, _, key = entry.partition("/")
            restored = torch.tensor(value["tensor"]) if isinstance(value, dict) else value
            state.setdefault(numbers[id(weights[name])], {})[key] = restored
        optimizer.load_state_dict({**optimizer.state_dict(), "state": state})


class FullySharded(Strategy):
    """Runs FSDP. With a shard degree below the number of ranks, groups of that size each hold one copy."""

    owns_gradients = True

    @property
    def shard_degree(self) -> int:
        return self.settings.shard_degree or 1

    @property
    def name(self) -> str:
        return f"fsdp (shard degree {self.shard_degree})"

    def load_options(self) -> dict[str, Any]:
        # In its stored type a weight is only mapped, not read, so a rank reads only its own part.
        return {"dtype": "auto"}

    @cached_property
    def mesh(self) -> Any:
        shape = (self.world.size // self.shard_degree, self.shard_degree)
        mesh = init_device_mesh(self.world.device.type, shape, mesh_dim_names=("copy", "shard"))
        self._set_timeout(mesh)
        return mesh if shape[0] > 1 else mesh["shard"]

    def _set_timeout(self, mesh: Any) -> None:
        """A mesh's groups start with the back end's own time-out, which is ten minutes for NCCL."""
        for group in mesh.get_all_groups() if self.world.timeout else ():
            group.set_timeout(self.world.timeout)

    def build(self, load: Callable[[], Any]) -> Any:
        return Sharding(self.mesh, self.world.device, self.compute_dtype).build(load)

    def is_running(self, model: Any, wrapped: Any) -> bool:
        local, whole = self.parameter_counts(model)
        return local < whole


class TensorParallel(FullySharded):
    """Splits each layer by transformers' own plan for the architecture. FSDP spans the data-parallel ranks."""

    @property
    def name(self) -> str:
        degree = self.settings.tensor_model_parallel_degree
        return f"tensor parallel (degree {degree}, shard degree {self.shard_degree})"

    def load_options(self) -> dict[str, Any]:
        from transformers.distributed import DistributedConfig

        layout = DistributedConfig(
            tp_size=self.settings.tensor_model_parallel_degree,
            ep_size=self.settings.expert_model_parallel_degree,
            fsdp_size=self.shard_degree,
            dp_replicate_size=self.data_parallel * self.settings.context_parallel_degree // self.shard_degree,
            fsdp_mixed_precision=self.precision == "bf16",
        )
        return {"dtype": torch.float32, "distributed_config": layout}

    def build(self, load: Callable[[], Any]) -> Any:
        """transformers splits the model as it loads."""
        from launcher.workloads.training import tensor_parallel_norms

        tensor_parallel_norms.install()
        model = load()
        for mesh in {value.device_mesh for value in model.parameters() if isinstance(value, DTensor)}:
            self._set_timeout(mesh)
        return model

    def is_running(self, model: Any, wrapped: Any) -> bool:
        return model.tp_size == self.settings.tensor_model_parallel_degree and super().is_running(
            model, wrapped
        )


class ExpertParallel(TensorParallel):
    """Gives each rank some of a layer's experts, and sends it their tokens. FSDP shards all other weights."""

    @property
    def name(self) -> str:
        degree = self.settings.expert_model_parallel_degree
        return f"expert parallel (degree {degree}, shard degree {self.shard_degree})"

    def is_running(self, model: Any, wrapped: Any) -> bool:
        self.reshard(model)
        meshes = (value.device_mesh for value in model.parameters() if isinstance(value, DTensor))
        return any("ep" in mesh.mesh_dim_names for mesh in meshes)


def require_same_model(folder: Path, saved: Reader, shapes: dict[str, torch.Size]) -> None:
    if differing := [name for name in shapes | saved.shapes if shapes.get(name) != saved.shapes.get(name)]:
        raise WorkloadError(
            f"{folder} holds another model than the settings now describe ({differing[0]} differs). "
            "Put the settings back, or launch a new run."
        )


def bit_sum(value: torch.Tensor) -> int:
    """Returns the exact sum of a tensor's bit patterns, computed on its own device."""
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[value.element_size()]
    # Summing widens its input, so a large tensor goes in parts.
    parts = value.detach().contiguous().flatten().view(bits).split(_VALUES_AT_ONCE)
    return int(torch.stack([part.sum(dtype=torch.int64) for part in parts]).sum())
