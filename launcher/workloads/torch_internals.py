"""Holds every use of the private names of PyTorch's compiler and of torchao, for needs that have no public way.

PyTorch refuses to set an option that it lacks, so a release that drops one fails the tests of compiled blocks.
"""

from collections.abc import Callable
from typing import Any

import torch


def configure_compiler() -> None:
    """Sets the compiler up for blocks that are compiled one by one, inside DDP or FSDP."""
    import torch._dynamo.config
    import torch._functorch.config
    import torch._inductor.config

    # DDP can already overlap its reductions between blocks, and would cut each one's graph into pieces.
    torch._dynamo.config.optimize_ddp = False
    # Blocks that differ in an attribute, such as the width of their window, must never share a graph.
    torch._dynamo.config.skip_fsdp_guards = False
    # transformers notes things in global variables as a block runs, which recomputing the block need not repeat.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    # The backward pass runs outside autocast.
    torch._functorch.config.backward_pass_autocast = "off"
    # A failure to compile the backward pass then shows in the forward pass, where a block can still run without.
    torch._functorch.config.force_non_lazy_backward_lowering = True
    # Dropout draws the same masks as without the compiler, so that the two can be compared.
    torch._inductor.config.fallback_random = True


def fp8_forward(layer: Any, config: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """Returns torchao's forward pass for an existing linear layer.

    torchao's public way puts a new layer in its place, which FSDP would not hand the gathered weight to.
    """
    from torchao.float8.float8_linear import Float8Linear

    twin = Float8Linear(1, 1, config=config, device="meta")
    layer.config, layer.linear_mm_config = twin.config, twin.linear_mm_config
    forward: Callable[[torch.Tensor], torch.Tensor] = Float8Linear.forward.__get__(layer)
    return forward
