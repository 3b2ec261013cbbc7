"""Runs a causal model on prompts padded on the left and completions padded on the right."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from launcher.workloads.models.structure import unwrap_peft
from launcher.workloads.widths import Widths


def table(rows: Sequence[Sequence[float]], device: torch.device, side: str = "right") -> Tensor:
    """Pads the rows with 0. Only masks tell padding from content, so a model may well sample its own pad token."""
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_side=side).to(device)


def mask_of(rows: Sequence[Sequence[float]], device: torch.device, side: str = "right") -> Tensor:
    return table([[True] * len(row) for row in rows], device, side)


@dataclass(frozen=True)
class Batch:
    ids: Tensor
    attended: Tensor
    completions: Tensor

    @classmethod
    def of(
        cls, prompts: Sequence[list[int]], completions: Sequence[list[int]], device: torch.device
    ) -> "Batch":
        answers = table(completions, device)
        ids = torch.cat([table(prompts, device, "left"), answers], 1)
        attended = torch.cat([mask_of(prompts, device, "left"), mask_of(completions, device)], 1)
        # Nothing is predicted from the last token.
        ids, attended = ids[:, :-1], attended[:, :-1]
        # On the left, padding takes no position.
        left = (Widths.on(device)(ids.shape[1]) - ids.shape[1], 0)
        return cls(pad(ids, left), pad(attended, left), answers)

    @property
    def length(self) -> int:
        return int(self.completions.shape[1])


def model_inputs(model: Any, ids: Tensor, attended: Tensor, last: int) -> dict[str, Any]:
    """Returns the model's arguments for the uncached tokens `ids`, asking only for the `last` positions' outputs."""
    model = model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model
    inner = unwrap_peft(model)
    positions = (attended.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
    # Bloom takes its positions from the mask.
    optional, known = {"position_ids": positions, "logits_to_keep": last}, inspect.signature(inner.forward)
    extras = {name: value for name, value in optional.items() if name in known.parameters}
    return {"input_ids": ids, "attention_mask": attended.long(), **extras}


def log_probs(model: Any, batch: Batch, temperature: float) -> Tensor:
    """Returns the log-probability of each token of the completions."""
    inputs = model_inputs(model, batch.ids, batch.attended, batch.length)
    logits = model(**inputs, use_cache=False).logits[:, -batch.length :].float() / temperature
    return logits.gather(2, batch.completions[..., None])[..., 0] - logits.logsumexp(2)
