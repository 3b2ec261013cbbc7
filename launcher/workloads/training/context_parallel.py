"""Splits a row's tokens between the ranks of a group. Each attends with its own queries to the gathered keys.

A rank takes one piece from the front of the row and its mirror image from the back, so that causal work is even.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.tokens.examples import IGNORED
from launcher.workloads.training import attention_trial, document_attention
from launcher.workloads.training.attention_kernels import Documents, attend
from launcher.workloads.training.batches import Batch, Collator
from launcher.workloads.training.document_attention import STARTS, DocumentAttention, inputs_for
from launcher.workloads.training.loss import NEXT_LABELS
from launcher.workloads.training.session import Session

_TRIED_PIECE = 4


@dataclass(frozen=True)
class SplitAttention(DocumentAttention):
    group: Any
    rank: int
    degree: int

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        starts: Tensor,
        scale: float | None,
        window: int | None,
    ) -> Tensor:
        size, found = len(query) // 2, []
        both = _Gathered.apply(torch.cat([key, value], -1), self.group, self.degree)
        pieces = both.unflatten(0, (self.degree, 2, size))
        both = torch.cat([pieces[:, 0], pieces[:, 1].flip(0)]).flatten(0, 1)
        key, value = both.split([key.shape[-1], value.shape[-1]], -1)
        for own, number in zip(query.split(size), self._own_pieces, strict=True):
            first, end = number * size, (number + 1) * size
            documents = Documents(starts.clamp(first, end) - first, starts.clamp(max=end), self.longest)
            found.append(attend(own, key[:end], value[:end], documents, scale, window))
        return torch.cat(found)

    @property
    def _own_pieces(self) -> tuple[int, int]:
        return self.rank, 2 * self.degree - 1 - self.rank

    def own(self, row: Tensor, fill: int = 0) -> Tensor:
        """Returns this rank's tokens of a row, which is first padded to whole pieces."""
        row = torch.nn.functional.pad(row, (0, -row.shape[1] % (2 * self.degree)), value=fill)
        pieces = row.chunk(2 * self.degree, 1)
        return torch.cat([pieces[number] for number in self._own_pieces], 1)

    def share_of(self, batch: Batch) -> Batch:
        """Returns this rank's part of a batch of one row. The padding counts as the end of the last document."""
        own = {name: self.own(batch[name]) for name in ("input_ids", "position_ids", "is_token")}
        # The target of a piece's last token is on another rank, so the labels are shifted before they are split.
        labels = self.own(torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED), IGNORED)
        starts, length = batch[STARTS], batch["input_ids"].shape[1]
        starts = starts.masked_fill(starts == length, labels.shape[1] * self.degree)
        return {**own, NEXT_LABELS: labels, STARTS: starts, "targets": batch["targets"] / self.degree}


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: Tensor, group: Any, degree: int) -> Tensor:
        context.group, context.degree = group, degree
        whole = own.new_empty(degree * len(own), *own.shape[1:])
        dist.all_gather_single(whole, own.contiguous(), group=group)
        return whole

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        own = gradient.new_empty(len(gradient) // context.degree, *gradient.shape[1:], dtype=torch.float32)
        dist.reduce_scatter_single(own, gradient.float().contiguous(), group=context.group)
        return own.to(gradient.dtype), None, None


def split_attention(session: Session, model: Any, collator: Collator, width: int) -> SplitAttention:
    """Gives the model attention over a group of ranks, or fails with the reason. All ranks must call it."""
    world, degree = session.world, session.run.settings.model.context_parallel_degree
    vocabulary = len(collator.tokenizer)
    if not collator.pack:
        problem = "something other than attention carries one token to the next"
    elif "longrope" in str(getattr(model.config.get_text_config(), "rope_parameters", "")):
        problem = "its positions are scaled by the largest one, which differs between the ranks"
    else:
        problem = attention_trial.objection(model, vocabulary, width, world)
    if not problem:
        group, _ = dist.new_subgroups(degree, timeout=world.timeout)
        attention = SplitAttention(width + 2 * degree, group, world.rank % degree, degree)
        document_attention.install(model, attention)
        if not world.any(not _gives_whole_rows_logits(model, attention, vocabulary, world.device)):
            world.print(f"each row is split between {degree} ranks")
            return attention
        problem = "splitting a row changes its outputs"
    raise WorkloadError(f"this model cannot use model.context_parallel_degree: {problem}. Set it to 1.")


@torch.no_grad()
def _gives_whole_rows_logits(
    model: Any, attention: SplitAttention, vocabulary: int, device: torch.device
) -> bool:
    length = 2 * attention.degree * _TRIED_PIECE
    ids = torch.randint(vocabulary, (1, length), generator=torch.Generator().manual_seed(0)).to(device)
    positions = torch.arange(length, device=device)[None]

    def logits(ids: Tensor, positions: Tensor, **more: Tensor) -> Tensor:
        found: Tensor = model(input_ids=ids, position_ids=positions, use_cache=False, **more).logits
        return found[0].float()

    whole = logits(ids, positions)[attention.own(positions)[0]]
    own = attention.own(ids), attention.own(positions)
    split = logits(*own, **inputs_for(torch.tensor([0, length], dtype=torch.int32, device=device)))
    # What not seeing the other ranks' tokens does is the yardstick, whatever the precision.
    return bool((split - whole).norm() < 0.25 * (logits(*own) - whole).norm())
