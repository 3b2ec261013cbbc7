"""Makes the policy's weights whole once for a rollout: in place, or as a copy for another process."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from launcher.workloads import transformers_internals
from launcher.workloads.models import untuned, weight_writer
from launcher.workloads.models.structure import unwrap_peft
from launcher.workloads.training import saved_model
from launcher.workloads.training.strategies import Strategy


@contextmanager
def gathered(policy: Any) -> Iterator[None]:
    """Keeps all of a sharded model's weights on this rank, so that it computes without the others. All ranks enter."""
    units = [module for module in policy.modules() if isinstance(module, FSDPModule)]
    # FSDP leaves the outermost unit gathered by itself.
    for unit in units[1:]:
        unit.set_reshard_after_forward(False, recurse=False)
    for unit in units:
        unit.unshard()
    try:
        yield
    finally:
        for unit in units[1:]:
            unit.set_reshard_after_forward(True, recurse=False)
        for unit in units:
            unit.reshard()


def trained(
    strategy: Strategy, policy: Any, dtype: torch.dtype, leave_out: Container[str] = ()
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields each trained tensor whole, narrowed before it is gathered. All ranks must take all of them."""
    strategy.reshard(policy)
    for name, value in saved_model.trained_tensors(policy).items():
        if name in leave_out:
            continue
        narrow = value.detach().to(_dtype_of(policy, name, value, dtype))
        yield name, narrow.full_tensor() if isinstance(narrow, DTensor) else narrow


def write(policy: Any, dtype: torch.dtype, weights: Iterator[tuple[str, torch.Tensor]], folder: Path) -> None:
    """Writes what `trained` yields as a model's or an adapter's folder, and leaves the policy as it is."""
    if hasattr(policy, "peft_config"):
        import peft

        adapter = {name: value.cpu().contiguous() for name, value in weights}
        stored = peft.get_peft_model_state_dict(policy, adapter, save_embedding_layers=False)
        safetensors.torch.save_file(stored, folder / "adapter_model.safetensors")
        policy.peft_config["default"].save_pretrained(folder)
        return
    outline = saved_model.outline(policy)
    for name, value in outline.named_parameters():
        value.data = value.data.to(_dtype_of(policy, name, value, dtype))
    # Sampling has no use for layers that transformers does not load.
    untuned.attach(outline, replace(untuned.of(outline), unloaded={}, left_out=()))
    weight_writer.write(outline, weights, folder)


def _dtype_of(policy: Any, name: str, value: torch.Tensor, dtype: torch.dtype) -> torch.dtype:
    """Leaves buffers, and the layers that the model keeps in float32, as they are."""
    kept = transformers_internals.float32_modules(unwrap_peft(policy), str(dtype).removeprefix("torch."))
    is_weight = isinstance(value, torch.nn.Parameter) and value.is_floating_point()
    return dtype if is_weight and not kept.intersection(name.split(".")) else value.dtype
