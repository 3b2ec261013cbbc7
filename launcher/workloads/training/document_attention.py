"""Gives a transformers model attention that skips across the documents of a row, and needs no mask."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from launcher.workloads.models.structure import for_the_language_model, unwrap_peft
from launcher.workloads.training.attention_kernels import Documents, attend

STARTS = "cu_seq_lens_q"
"""A model hands the input of this name on to its attention. It lists where the documents begin."""

USUAL = "sdpa"
_NAME = "documents"
_USUAL_ATTENTION = AttentionInterface()[USUAL]
_UNSUPPORTED = ("dropout", "softcap", "s_aux", "position_bias")


def install(model: Any, attention: "DocumentAttention") -> None:
    AttentionInterface.register(_NAME, attention)
    AttentionMaskInterface.register(_NAME, AttentionMaskInterface()[USUAL])
    unwrap_peft(model).set_attn_implementation(for_the_language_model(model.config, _NAME))


def uninstall(model: Any) -> None:
    unwrap_peft(model).set_attn_implementation(for_the_language_model(model.config, USUAL))


def inputs_for(starts: Tensor, ids: Tensor) -> dict[str, Tensor]:
    """Returns the inputs that ask for document attention. Given a mask of four dimensions, a model builds none."""
    # The routers' balancing loss reads the mask too, and needs an entry for each token.
    return {STARTS: starts, "attention_mask": starts.new_ones(1, 1, 1, ids.numel(), dtype=torch.bool)}


@dataclass(frozen=True)
class DocumentAttention:
    """Is an attention function of transformers, for a batch of one row. Without `inputs_for`, it is the usual one."""

    longest: int

    def __call__(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
    ) -> tuple[Tensor, None]:
        if options.get(STARTS) is None:
            usual: tuple[Tensor, None] = _USUAL_ATTENTION(
                module, query, key, value, attention_mask, **options
            )
            return usual
        mask = attention_mask
        if mask is not None and (mask.dtype != torch.bool or mask.shape != (1, 1, 1, query.shape[2])):
            raise NotImplementedError("the model makes a mask of its own")
        for name in _UNSUPPORTED:
            if options.get(name) is not None and (torch.is_tensor(options[name]) or options[name]):
                raise NotImplementedError(f"the model's attention has {name}")
        # Under autocast, rotary positions leave queries and keys in fp32.
        device = query.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
        query, key, value = (part.squeeze(0).transpose(0, 1).to(dtype) for part in (query, key, value))
        found = self.attend(
            query, key, value, options[STARTS], options.get("scaling"), options.get("sliding_window")
        )
        return found[None], None

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        starts: Tensor,
        scale: float | None,
        window: int | None,
    ) -> Tensor:
        return attend(query, key, value, Documents(starts, starts, self.longest), scale, window)
