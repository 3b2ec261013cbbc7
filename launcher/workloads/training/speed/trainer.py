"""Gives a trainer the speed-ups that the plan names, as far as they pass their trial."""

from typing import Any, ClassVar

import torch

from launcher.settings.speedups import COMPILED, Choice
from launcher.workloads.training.batches import Batch
from launcher.workloads.training.ordered_trainer import OrderedTrainer
from launcher.workloads.training.speed.chunked_head import ChunkedHead
from launcher.workloads.training.speed.compiled_blocks import CompiledBlocks
from launcher.workloads.training.speed.fp8 import Fp8Products
from launcher.workloads.training.speed.hybrid_sharding import DeferredReduction
from launcher.workloads.training.speed.recomputation import SelectiveRecomputation
from launcher.workloads.training.speed.speedup import Speedup
from launcher.workloads.training.speed.trial import Trial
from launcher.workloads.training.transfers import to_device
from launcher.workloads.transformers_internals import MovesOwnBatches

_TRIAL_SCALE = 256


class FastTrainer(MovesOwnBatches, OrderedTrainer):
    """Its `compute_loss` must take the loss through `chunked_head` whenever that is on."""

    kept_on_host: ClassVar[tuple[str, ...]] = ("tokens", "targets")
    """The host reads these parts of a batch, and would have to wait to get them back from the device."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.chunked_head = ChunkedHead(self.model, self.args.device)
        self._reduction = DeferredReduction(self.model)
        self._speedups: list[str] = []

    @property
    def is_causal(self) -> bool:
        """Returns whether each position is trained to predict the next token."""
        return False

    @property
    def has_fixed_shapes(self) -> bool:
        """Returns whether the model gets inputs of the same shapes in every pass."""
        return False

    def move_batch(self, batch: Batch) -> Batch:
        moved = {name for name, value in batch.items() if torch.is_tensor(value)} - {*self.kept_on_host}
        return batch | {name: to_device(batch[name], self.args.device) for name in moved}

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._reduction.before_batch(is_last=self.accelerator.sync_gradients)
        return super().training_step(*args, **kwargs)

    def loop_state(self) -> dict[str, Any]:
        return {**super().loop_state(), "speedups": self._speedups}

    def speed_up(self) -> None:
        super().speed_up()
        session, planned = self.session, self._planned()
        if planned and (batch := next(iter(self.get_train_dataloader()), None)):
            batch = {name: value for name, value in batch.items() if torch.is_tensor(value)}
            if self.is_causal:
                # With a target at each position the trial sees all of the model, whatever the examples are.
                batch |= {"labels": batch["input_ids"], "targets": torch.tensor(batch["input_ids"].numel())}
            self._speedups = Trial(session, self.model, batch, self._trial_pass).run(planned)
            session.world.print(f"speed-ups: {', '.join(self._speedups) or 'none'}")
        earlier = session.saved.get("loop", {}).get("speedups", self._speedups)
        if earlier != self._speedups and session.first_step < self.state.max_steps:
            session.world.print(
                f"the checkpoint's steps had {', '.join(earlier) or 'none'}, and rounded otherwise"
            )

    def _planned(self) -> list[Speedup]:
        session, model, device = self.session, self.model, self.args.device
        choice = Choice(session.run.settings, on_gpu=device.type == "cuda")
        # The compiler comes last, so that it compiles what the others have made of the blocks, and only once.
        speedups: list[Speedup] = [
            *([self.chunked_head] if self.is_causal else []),
            self._reduction,
            SelectiveRecomputation(model),
            Fp8Products(model, device),
            CompiledBlocks(session, model, self.has_fixed_shapes, choice.blocks_communicate),
        ]
        if self.chunked_head.name in choice.names and not self.is_causal:
            session.world.print(f"left off {self.chunked_head.name}: it is for causal language models")
        names = choice.names
        if COMPILED in names and choice.needs_one_shape and not self.has_fixed_shapes:
            session.world.print(f"left off {COMPILED}: with {choice.needs_one_shape}, batches need one shape")
            names.remove(COMPILED)
        if choice.defers_reduction(session.world.size, self.args.gradient_accumulation_steps):
            names.append(self._reduction.name)
        return [speedup for speedup in speedups if speedup.name in names]

    def _trial_pass(self, batch: Batch, is_last: bool) -> torch.Tensor:
        # The loss scale of fp16 starts too high, and a trial has no later step to lower it in.
        excess = scaler.get_scale() / _TRIAL_SCALE if (scaler := self.accelerator.scaler) else 1
        self.accelerator.sync_gradients = is_last
        return excess * self.training_step(self.model, batch, excess * max(1, int(batch["targets"])))
