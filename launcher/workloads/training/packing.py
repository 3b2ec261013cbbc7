"""Tries out on the model itself whether it can take packed rows, and compute logits only where asked."""

import inspect
from typing import Any

import torch

_LENGTH = 8


def takes_argument(model: Any, name: str) -> bool:
    inner = model.get_base_model() if hasattr(model, "peft_config") else model
    return name in inspect.signature(inner.forward).parameters


@torch.no_grad()
def isolates(model: Any, vocabulary: int, device: torch.device) -> bool:
    """Whether an example after a restart of `position_ids` is computed as if it were alone.

    Recurrent layers and older attention code carry the first example into the second.
    """
    if not takes_argument(model, "position_ids"):
        return False
    first, other, second = torch.randint(
        vocabulary, (3, 1, _LENGTH), generator=torch.Generator().manual_seed(0)
    )
    restarting = torch.arange(_LENGTH).repeat(1, 2)

    def logits(before: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        ids = torch.cat([before, second], dim=1).to(device)
        output = model(input_ids=ids, position_ids=positions.to(device), use_cache=False)
        return output.logits[0, -_LENGTH:].float()

    alone = logits(first[:, :0], restarting[:, :_LENGTH])
    packed, repacked = logits(first, restarting), logits(other, restarting)
    # What seeing the first example does to the second is the yardstick, whatever the precision.
    seen = (logits(first, torch.arange(2 * _LENGTH)[None]) - alone).norm()
    return bool((packed - repacked).norm() < 0.01 * seen and (packed - alone).norm() < 0.25 * seen)


@torch.no_grad()
def skips_logits(model: Any, device: torch.device) -> bool:
    """Whether `logits_to_keep` may be a mask of positions."""
    if not takes_argument(model, "logits_to_keep"):
        return False
    ids = torch.arange(4, device=device).view(2, 2)
    try:
        return tuple(model(input_ids=ids, logits_to_keep=ids > 0, use_cache=False).logits.shape[:-1]) == (3,)
    except (IndexError, RuntimeError, TypeError):
        return False
