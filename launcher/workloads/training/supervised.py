"""The trainer for pre-training and supervised tuning of causal, sequence-to-sequence and masked models.

The loss is the mean over all targets of a step, so neither the number of ranks nor packing changes it.
"""

import math
import time
from collections.abc import Sequence
from typing import Any

import torch

from launcher.settings.training import PROMPT_METHODS
from launcher.workloads.models import Kind
from launcher.workloads.training import packing
from launcher.workloads.training.batches import Batch, Batcher, summed_loss
from launcher.workloads.training.data_order import Share
from launcher.workloads.training.examples import Example
from launcher.workloads.training.ordered_trainer import Ordered


class SupervisedTrainer(Ordered):
    def __init__(self, *args: Any, batcher: Batcher, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.batcher = batcher
        self.loss_is_scaled_for_ga = True
        self._sparse_logits = False
        self._tokens = 0
        self._since: float | None = None

    def _collate(self, drawn: Sequence[tuple[Example, int]]) -> Batch:
        return self.batcher([example for example, _ in drawn], [seed for _, seed in drawn])

    def _prepare_for_training(self, *args: Any) -> Any:
        prepared = super()._prepare_for_training(*args)
        settings, world = self.session.run.settings.model, self.session.world
        if self.batcher.kind is Kind.CAUSAL and settings.peft.peft_type not in PROMPT_METHODS:
            self.model.eval()
            self._sparse_logits = packing.skips_logits(self.model, world.device)
            if settings.data.packing:
                isolates = packing.isolates(self.model, len(self.batcher.tokenizer), world.device)
                self.batcher.pack = not world.any(not isolates)
                self.batcher.one_row = "flash" in (self.model.config._attn_implementation or "")
        world.say(f"batches are {'packed' if self.batcher.pack else 'padded'}")
        return prepared

    def _get_num_items_in_batch(self, batch_samples: list[Batch], device: Any) -> float:
        """The targets of this step, as a mean over the ranks, since their gradients are averaged."""
        self._since = self._since or time.perf_counter()
        world, strategy = self.session.world, self.session.strategy
        own = (sum(int(batch[name]) for batch in batch_samples) for name in ("targets", "tokens"))
        targets, tokens = world.sum(*own)
        self._tokens += round(tokens * strategy.data_parallel / world.size)
        return max(targets, 1) / world.size

    def compute_loss(
        self, model: Any, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        smoothing = self.args.label_smoothing_factor
        loss = summed_loss(
            model, inputs, self.batcher.kind, sparse_logits=self._sparse_logits, label_smoothing=smoothing
        )
        return loss / num_items_in_batch

    def floating_point_ops(self, inputs: Batch) -> int:
        """Trainer would count the parameters anew for every batch."""
        return 0

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self._since is not None:
            logs["tokens_per_second"] = self._tokens / (time.perf_counter() - self._since)
            self._tokens, self._since = 0, None
        super().log(logs, start_time)

    @torch.no_grad()
    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """The mean loss of a held-out target. Every example counts once."""
        session, examples, size = self.session, self.eval_dataset, self.args.per_device_eval_batch_size
        ranks, limit = session.strategy.data_parallel, session.run.settings.trainer.limit_val_batches
        count = min(len(examples), limit * size * ranks) if limit else len(examples)
        is_last = self.state.global_step >= self.state.max_steps
        loss = targets = 0.0
        self.model.eval()
        for positions in Share(0, size, session.strategy.data_rank, ranks, math.ceil(count / (size * ranks))):
            # Sharded ranks must all run the model equally often, with data of their own or not.
            own = [examples[position] for position in positions if position < count]
            batch = self._prepare_inputs(self.batcher(own or [examples[0]]))
            summed = summed_loss(self.model, batch, self.batcher.kind, sparse_logits=self._sparse_logits)
            if own:
                loss, targets = loss + float(summed), targets + int(batch["targets"])
            session.run.heartbeat()
            if not is_last and session.world.any(session.run.stop_requested()):
                self.control.should_evaluate = False
                return {}
        loss, targets = session.world.sum(loss, targets)
        metrics = {"eval_loss": loss / targets, "eval_perplexity": math.exp(min(loss / targets, 700))}
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics
