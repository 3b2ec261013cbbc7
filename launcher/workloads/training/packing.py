"""Tries out on the model itself whether it can take packed rows, and compute logits only where asked."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from launcher.workloads.models.structure import unwrap_peft

LENGTH = 8
"""Each of the two examples that are tried has this many tokens."""


def takes_argument(model: Any, name: str) -> bool:
    return name in inspect.signature(unwrap_peft(model).forward).parameters


def counts_from_the_row(model: Any, width: int) -> bool:
    """Says whether a row of this width reaches where the model goes by a token's place in it, not by its position.

    Llama 4 does so for its chunks of attention and for its temperature, far beyond what `isolates` tries.
    """
    config = unwrap_peft(model).config.get_text_config()
    chunk = getattr(config, "attention_chunk_size", None)
    is_tuned = getattr(config, "attn_temperature_tuning", False)
    return bool((chunk and width > chunk) or (is_tuned and width >= config.floor_scale))


def isolates(
    model: Any,
    vocabulary: int,
    device: torch.device,
    run_packed: Callable[[torch.Tensor, torch.Tensor], Any] | None = None,
) -> bool:
    """Says whether packed examples are computed independently of each other. All ranks must call it.

    Recurrent layers, convolutions and older attention code carry the first example into the second.
    `run_packed` is another way to run the model on the packed ids and their positions.
    """
    if not takes_argument(model, "position_ids") or not hasattr(model, "get_input_embeddings"):
        return False
    ids = torch.randint(vocabulary, (1, 2 * LENGTH), generator=torch.Generator().manual_seed(0)).to(device)
    running = torch.arange(2 * LENGTH, device=device)[None]
    restarting = running % LENGTH

    def second_logits(ids: torch.Tensor, positions: torch.Tensor, run: Any = None) -> torch.Tensor:
        found = run(ids, positions) if run else model(input_ids=ids, position_ids=positions, use_cache=False)
        return found.logits[0, -LENGTH:].float()

    with torch.no_grad():
        isolated = second_logits(ids[:, LENGTH:], running[:, :LENGTH])
        # What seeing the first example does to the second is the yardstick, whatever the precision.
        seen = (second_logits(ids, running) - isolated).norm()
    packed, gradient = _with_input_gradient(model, lambda: second_logits(ids, restarting, run_packed))
    # A leak in a new model is smaller than a rounding error, and grows in training. Its gradient is not 0.
    leaks = gradient[0, :LENGTH].any()
    return bool(not leaks and (packed - isolated).norm() < 0.25 * seen)


@torch.enable_grad()
def _with_input_gradient(
    model: Any, forward: Callable[[], torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the logits, and their gradient for each input embedding. No weight gets a gradient."""
    embeddings: list[torch.Tensor] = []

    def watch(module: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        embeddings.append(output.detach().requires_grad_())
        return embeddings[-1].clone()

    with model.get_input_embeddings().register_forward_hook(watch):
        logits = forward()
    (gradient,) = torch.autograd.grad(logits.amax(-1).sum(), embeddings[0])
    return logits.detach(), gradient


@torch.no_grad()
def skips_logits(model: Any, device: torch.device) -> bool:
    """Returns whether `logits_to_keep` may be a mask of positions."""
    if not takes_argument(model, "logits_to_keep"):
        return False
    ids = torch.arange(4, device=device).view(2, 2)
    try:
        return tuple(model(input_ids=ids, logits_to_keep=ids > 0, use_cache=False).logits.shape[:-1]) == (3,)
    except (IndexError, RuntimeError, TypeError):
        return False
