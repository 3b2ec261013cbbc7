"""Sums the gradients of the norms that see only one rank's heads under tensor parallelism, such as Qwen3's.

transformers sums `.grad` across the ranks after every pass. Without FSDP that still holds the step's earlier passes,
which would be multiplied by the degree each time. Here each pass's own gradient is summed, before it is added.
"""

from typing import Any

import torch
import torch.distributed as dist
from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES, ReplicatedWithGradAllReduce


class _SummedOnArrival(ReplicatedWithGradAllReduce):
    def install_forward(self, module: Any, mesh: Any, **_: Any) -> Any:
        watched: dict[str, torch.Tensor] = {}

        def summed(gradient: torch.Tensor) -> torch.Tensor:
            total = gradient.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(total, group=mesh.get_group())
            return total

        def watch(module: Any, _inputs: Any) -> None:
            """Loading and FSDP both replace the parameters, so only a pass shows which ones compute."""
            for name, value in module.named_parameters(recurse=False):
                if torch.is_grad_enabled() and value.requires_grad and watched.get(name) is not value:
                    value.register_hook(summed)
                    watched[name] = value

        module.register_forward_pre_hook(watch)
        return module


def install() -> None:
    ALL_PARALLEL_STYLES.register("replicated_with_grad_allreduce", _SummedOnArrival())
