"""Computes a causal model's loss and its gradient from the logits of a few targets at a time.

PyTorch's `linear_cross_entropy` cannot cap logits and holds them all under label smoothing, and TRL's loss cannot
smooth. Both also want the head's bare weight. Here the head's own code runs, within the model's forward pass, so
that a bias, an adapter on the head, FSDP and DDP all work as they do without it.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from launcher.settings.speedups import CHUNKED
from launcher.workloads.tokens.examples import IGNORED
from launcher.workloads.training.speed.speedup import Speedup, Unsuitable, replace_forward
from launcher.workloads.training.transfers import to_device
from validations.memory.activations import targets_in_a_chunk

_SMALL, _HUGE = 2.0**-6, 2.0**40


@dataclass
class ChunkedHead(Speedup):
    model: Any
    device: torch.device
    is_on: bool = False
    _vocabulary: int = 0
    _scale: float = 1.0
    _cap: float | None = None

    name = CHUNKED

    def turn_on(self, undo: ExitStack) -> None:
        self._measure_transform()
        self.is_on = True
        undo.callback(setattr, self, "is_on", False)

    def outputs(self, run_model: Callable[[], Any], labels: torch.Tensor, label_smoothing: float) -> Any:
        """Returns the model's outputs, with the summed cross-entropy in the place of `logits`.

        `labels` has each position's own target. If it is on the host, nothing here waits for the device.
        """
        places = (labels.flatten() != IGNORED).nonzero()[:, 0]
        wanted, places = to_device(labels.flatten()[places], self.device), to_device(places, self.device)
        head, losses = self.model.get_output_embeddings(), []
        loss_of = partial(self._chunk_loss, head.forward, label_smoothing)

        def sum_loss(states: torch.Tensor) -> torch.Tensor:
            # Learned prompts put positions of their own in front.
            states = states[:, -labels.shape[1] :].flatten(0, 1).index_select(0, places)
            size = targets_in_a_chunk(self._vocabulary)
            if not torch.is_grad_enabled():
                return torch.stack(list(map(loss_of, states.split(size), wanted.split(size)))).sum()
            weights = [weight for weight in head.parameters() if weight.requires_grad]
            return _SumOfChunks.apply(loss_of, size, wanted, states, *weights)

        def set_aside(_head: Any, _inputs: Any, loss: torch.Tensor) -> torch.Tensor:
            """Gives the model something else to scale or cap."""
            losses.append(loss)
            return loss.new_zeros(1, 1, self._vocabulary)

        def put_back(_model: Any, _inputs: Any, outputs: Any) -> None:
            """Runs before FSDP and DDP look in the outputs for where the backward pass will start."""
            (outputs.logits,) = losses

        with ExitStack() as undo:
            replace_forward(head, sum_loss, undo)
            undo.enter_context(head.register_forward_hook(set_aside))
            undo.enter_context(self.model.register_forward_hook(put_back, prepend=True))
            return run_model()

    def _chunk_loss(
        self, head: Callable[..., Any], label_smoothing: float, states: torch.Tensor, wanted: torch.Tensor
    ) -> torch.Tensor:
        logits = self._transformed(head(states).float())
        return torch.nn.functional.cross_entropy(
            logits, wanted, reduction="sum", label_smoothing=label_smoothing
        )

    def _transformed(self, logits: torch.Tensor) -> torch.Tensor:
        if self._cap:
            return self._cap * torch.tanh(logits * (self._scale / self._cap))
        return logits if self._scale == 1 else logits * self._scale

    @torch.no_grad()
    def _measure_transform(self) -> None:
        """Finds out how the model scales and caps the head's outputs, by giving it some of every size.

        Configs spell these in many ways, and the logits of a new model are too small to show a cap.
        """
        if (head := self.model.get_output_embeddings()) is None:
            raise Unsuitable("the model names no head")
        given: list[torch.Tensor] = []

        def substitute(_head: Any, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
            logits = torch.zeros_like(output, dtype=torch.float32)
            logits[0, -3], logits[0, -2] = _SMALL, _HUGE
            logits[0, -1] = torch.linspace(-200, 200, output.shape[-1])
            given.append(logits[0, -3:].clone())
            return logits

        ids = torch.arange(3, device=self.device)[None]
        with head.register_forward_hook(substitute):
            found = (
                self.model.eval()(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[0, -3:].float()
            )
        self._vocabulary, self._scale = found.shape[1], float(found[0, 0]) / _SMALL
        self._cap = float(found[1, 0]) if found[1, 0] < self._scale * _HUGE / 2 else None
        is_alike = len(given) == 1 and given[0].shape == found.shape
        if not (is_alike and torch.allclose(self._transformed(given[0]), found, rtol=1e-4, atol=1e-6)):
            raise Unsuitable("the model does more to its head's outputs than to scale and cap them")


class _SumOfChunks(torch.autograd.Function):
    """Takes each chunk's gradient at once, so that its logits are neither kept nor computed twice."""

    @staticmethod
    def forward(
        context: Any,
        loss_of: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
        size: int,
        wanted: torch.Tensor,
        states: torch.Tensor,
        *weights: torch.Tensor,
    ) -> torch.Tensor:
        losses, of_states = [], []
        of_weights: list[torch.Tensor | None] = [None] * len(weights)
        for chunk, own in zip(states.detach().split(size), wanted.split(size), strict=True):
            with torch.enable_grad():
                loss = loss_of(chunk.requires_grad_(), own)
            gradients = list(torch.autograd.grad(loss, (chunk, *weights), allow_unused=True))
            losses.append(loss.detach())
            of_states.append(gradients.pop(0))
            of_weights = list(map(_added, of_weights, gradients))
            del gradients
        context.gradients = [torch.cat(of_states), *of_weights]
        return torch.stack(losses).sum()

    @staticmethod
    def backward(context: Any, factor: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients = vars(context).pop("gradients")
        return None, None, None, *(None if each is None else each.mul_(factor) for each in gradients)


def _added(total: torch.Tensor | None, gradient: torch.Tensor | None) -> torch.Tensor | None:
    if gradient is None:
        return total
    return gradient.float() if total is None else total.add_(gradient)
