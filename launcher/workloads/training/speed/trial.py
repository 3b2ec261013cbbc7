"""Tries each speed-up on the model itself, and keeps those that change neither the loss nor the gradient."""

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import transformers
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from launcher.workloads.training.batches import Batch
from launcher.workloads.training.session import Session
from launcher.workloads.training.speed.speedup import Speedup, Unsuitable, summary

_SHORT_ROW = 256
_ROUNDING = {"fp32": 0.002, "tf32": 0.03, "fp16": 0.03, "bf16": 0.12, "fp8": 0.6}
"""Rounding may move the whole gradient by this share of its length, and the loss by a tenth of that share."""
_ONE_TENSOR = 4
"""One parameter's gradient may move this many times as far."""
_MOST = 0.9
"""A gradient that is lost or doubled has moved by its whole length, which no precision excuses."""
_SMALL = 0.1
"""A gradient below this share of the typical one, such as that of the keys' bias, may be all rounding."""


@dataclass(frozen=True)
class _Result:
    loss: float
    gradients: dict[str, torch.Tensor]
    """Each is projected to a vector, which keeps its distances and takes no room to speak of."""


@dataclass
class Trial:
    """All ranks must call each method together, and all come to the same decisions."""

    session: Session
    model: Any
    """It is sharded already, but not wrapped in DDP."""
    batch: Batch
    """This one has the shape of those to come."""
    backward: Callable[[Batch, bool], torch.Tensor]
    """Adds a batch's gradient and returns its mean loss. It is told whether that batch is the last of its step."""
    kept: list[Speedup] = field(default_factory=list)

    def run(self, speedups: Iterable[Speedup]) -> list[str]:
        """Tries each on top of those before it, and returns the names of those that stay on."""
        for speedup in speedups:
            with ExitStack() as undo:
                if problem := self._problem(speedup, undo):
                    self.session.world.print(f"left off {speedup.name}: {problem}")
                else:
                    undo.pop_all()
                    self.kept.append(speedup)
                    speedup.keep()
        return [speedup.name for speedup in self.kept]

    def _problem(self, speedup: Speedup, undo: ExitStack) -> str | None:
        batch = self.batch if speedup.needs_whole_batch else _short_row(self.batch)
        measure = partial(self._measure, batch, speedup.micro_batches)
        results: list[_Result] = []

        def compare() -> None:
            results.append(measure())
            if speedup.failure:
                raise speedup.failure
            _require_alike(results[0], results[1], self._rounding(speedup))

        return (
            self._on_all_ranks(lambda: results.append(measure()))
            or self._on_all_ranks(lambda: speedup.turn_on(undo))
            or self._on_all_ranks(compare)
        )

    def _on_all_ranks(self, work: Callable[[], None]) -> str | None:
        """Returns why the work has failed on the first rank where it has."""
        problem = None
        try:
            work()
        except torch.OutOfMemoryError:
            # It strikes one rank while the others wait for it, and the step itself would need no less.
            raise
        except Exception as error:
            problem = summary(error)
            if isinstance(self.model, FSDPModule):
                self.model.reset_iter_state()
        self.session.strategy.reshard(self.model)
        self.session.run.heartbeat()
        return next(filter(None, self.session.world.gather(problem)), None)

    def _rounding(self, speedup: Speedup) -> float:
        precisions = [self.session.checks.precision, *(each.precision for each in (*self.kept, speedup))]
        return max(_ROUNDING.get(name, _ROUNDING["fp8"]) for name in precisions if name)

    def _measure(self, batch: Batch, micro_batches: int) -> _Result:
        """Runs a step without its update, and leaves no trace of it in the model."""
        model = self.model
        buffers = {name: value.clone() for name, value in model.named_buffers()}
        transformers.set_seed(self.session.strategy.data_rank)
        model.train()
        try:
            for number in range(1, micro_batches + 1):
                loss = self.backward(batch, number == micro_batches)
            learning = ((name, value.grad) for name, value in model.named_parameters())
            return _Result(
                loss.item(), {name: _projected(each) for name, each in learning if each is not None}
            )
        finally:
            model.zero_grad()
            with torch.no_grad():
                for name, value in model.named_buffers():
                    if name in buffers and value.shape == buffers[name].shape:
                        value.copy_(buffers[name])


def _short_row(batch: Batch) -> Batch:
    shape = batch["input_ids"].shape
    width = min(shape[1], _SHORT_ROW)

    def cut(name: str, value: torch.Tensor) -> torch.Tensor:
        if name in ("tokens", "targets"):
            return (value * width // shape.numel()).clamp(min=1)
        if name.startswith("cu_seq_lens"):  # transformers' name for where the documents begin
            return value.clamp(max=width)
        if value.dim() != 2:
            return value
        return value[:1, :width] if value.shape == shape else value[:1]

    return {name: cut(name, value) for name, value in batch.items()}


def _projected(gradient: torch.Tensor) -> torch.Tensor:
    own = gradient.to_local() if isinstance(gradient, DTensor) else gradient
    if own.dim() < 2:
        return own.flatten().double().cpu()
    direction = torch.randn(own.shape[-1], generator=torch.Generator().manual_seed(0))
    return (own @ direction.to(own) / math.sqrt(max(1, len(direction)))).flatten().double().cpu()


def _require_alike(plain: _Result, found: _Result, rounding: float) -> None:
    if not abs(found.loss - plain.loss) <= rounding / 10 * max(abs(plain.loss), 1):
        raise Unsuitable(f"the loss changes from {plain.loss:.6g} to {found.loss:.6g}")
    if differing := sorted(plain.gradients.keys() ^ found.gradients.keys()):
        raise Unsuitable(f"{differing[0]} gets a gradient only with it, or only without it")
    lengths = {name: float(value.norm()) for name, value in plain.gradients.items()}
    moves = {name: float((found.gradients[name] - value).norm()) for name, value in plain.gradients.items()}
    length, move = math.hypot(*lengths.values()), math.hypot(*moves.values())
    if not move <= rounding * length:
        raise Unsuitable(f"the gradient changes by {move / (length or 1):.1%}")
    least = _SMALL * length / math.sqrt(len(lengths) or 1)
    for name, own in lengths.items():
        if moves[name] > min(_ONE_TENSOR * rounding, _MOST) * max(own, least):
            raise Unsuitable(f"the gradient of {name} changes by {moves[name] / max(own, least):.1%}")
