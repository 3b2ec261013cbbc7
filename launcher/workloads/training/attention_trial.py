"""Tries document attention on the model itself, before it is trusted with training."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from launcher.workloads.models.structure import unwrap_peft
from launcher.workloads.training import packing
from launcher.workloads.training.attention_kernels import Documents, attend
from launcher.workloads.training.document_attention import (
    USUAL,
    DocumentAttention,
    inputs_for,
    install,
    uninstall,
)
from launcher.workloads.training.world import World
from launcher.workloads.transformers_internals import attention_implementation, takes_unmasked_attention

_KERNEL_STARTS = (0, 3, 150, 151, 300, 300, 300)
_KERNEL_WINDOW = 20
_MOST_ERROR = 0.03


def objection(model: Any, vocabulary: int, width: int, world: World) -> str:
    """Returns why the model cannot use document attention, or nothing. All ranks must call it, and agree."""
    if (usual := attention_implementation(model)) != USUAL:
        return f"the model's attention runs as {usual}"
    if not takes_unmasked_attention(unwrap_peft(model)):
        return "the model's attention depends on its mask"
    watched = _Watched(2 * packing.LENGTH)
    install(model, watched)
    try:
        return _objection_in_use(model, watched, vocabulary, width, world)
    finally:
        uninstall(model)


def _objection_in_use(model: Any, watched: "_Watched", vocabulary: int, width: int, world: World) -> str:
    starts = torch.tensor([0, packing.LENGTH, 2 * packing.LENGTH], dtype=torch.int32, device=world.device)

    def packed(ids: Tensor, positions: Tensor) -> Any:
        return model(input_ids=ids, position_ids=positions, use_cache=False, **inputs_for(starts))

    with torch.no_grad():
        # Only a model in training asks for dropout.
        model.train()
        places = torch.arange(2 * packing.LENGTH, device=world.device)[None]
        packed(places % vocabulary, places % packing.LENGTH)
        model.eval()
    window = getattr(unwrap_peft(model).config.get_text_config(), "sliding_window", None)
    if not watched.windows:
        watched.problems.append("the model does not tell its attention where documents begin")
    elif window and window < width and window not in watched.windows:
        watched.problems.append("the model keeps its sliding window to itself")
    if problem := max(world.gather(next(iter(watched.problems), ""))):
        return problem
    is_right = packing.isolates(model, vocabulary, world.device, packed) and not watched.problems
    return "it changes the model's outputs" if world.any(not is_right) else ""


@dataclass(frozen=True)
class _Watched(DocumentAttention):
    """Notes what goes wrong and carries on, since an exception would leave a sharded model in mid-pass."""

    problems: list[str] = field(default_factory=list)
    windows: set[int | None] = field(default_factory=set)
    kinds: set[tuple[int, ...]] = field(default_factory=set)
    """The kernel has been checked for layers of these shapes."""

    def __call__(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
    ) -> tuple[Tensor, None]:
        try:
            return super().__call__(module, query, key, value, attention_mask, **options)
        except Exception as error:  # Kernels fail in many ways, and each means the same here.
            self.problems.append(" ".join(str(error).split())[:200] or type(error).__name__)
            return value.new_zeros(len(query), query.shape[2], query.shape[1], value.shape[3]), None

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        starts: Tensor,
        scale: float | None,
        window: int | None,
    ) -> Tensor:
        self.windows.add(window)
        if (kind := (*query.shape, *key.shape, *value.shape, bool(window))) not in self.kinds:
            self.kinds.add(kind)
            _require_right_kernel(query, key, value, window and _KERNEL_WINDOW)
        return super().attend(query, key, value, starts, scale, window)


@torch.enable_grad()
def _require_right_kernel(query: Tensor, key: Tensor, value: Tensor, window: int | None) -> None:
    """Holds the kernel's outputs and gradients, for heads like these, against the definition of attention."""
    random, total = torch.Generator().manual_seed(0), _KERNEL_STARTS[-1]
    parts = [
        torch.randn(total, *like.shape[1:], generator=random).to(like).requires_grad_()
        for like in (query, key, value)
    ]
    starts = torch.tensor(_KERNEL_STARTS, dtype=torch.int32, device=query.device)
    weights = torch.randn(total, query.shape[1], value.shape[2], generator=random).to(query.device)
    # Context parallelism asks for the later queries only.
    for first in (0, 2 * total // 3):
        documents = Documents((starts - first).clamp(min=0), starts, total)
        found = attend(parts[0][first:], parts[1], parts[2], documents, None, window)
        right = _by_definition(parts[0], parts[1], parts[2], starts, window)[first:]
        ours, theirs = (
            (output.detach(), *torch.autograd.grad((output * weights[first:]).sum(), parts))
            for output in (found.float(), right)
        )
        for one, other in zip(ours, theirs, strict=True):
            if not (one.float() - other.float()).norm() <= _MOST_ERROR * other.float().norm():
                raise ArithmeticError("its kernel gives wrong results on this device")


def _by_definition(query: Tensor, key: Tensor, value: Tensor, starts: Tensor, window: int | None) -> Tensor:
    places = torch.arange(len(key), device=key.device)
    document, behind = (places[:, None] >= starts).sum(1), places[:, None] - places
    sees = (document[:, None] == document) & (behind >= 0) & (behind < (window or len(key)))
    key, value = (part.float().repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
    with torch.autocast(query.device.type, enabled=False):
        scores = torch.einsum("qhd,khd->hqk", query.float(), key) / query.shape[2] ** 0.5
        return torch.einsum("hqk,khd->qhd", scores.masked_fill(~sees, -torch.inf).softmax(-1), value)
