"""Runs pre-training and supervised tuning of causal, sequence-to-sequence and masked models.

The loss is the mean over all targets of a step, so neither the number of ranks nor packing changes it.
"""

import itertools
import math
import time
from collections.abc import Sequence
from typing import Any

import torch
from accelerate.utils import send_to_device

from launcher.settings.training import PROMPT_METHODS, TrainingSettings
from launcher.workloads.data.languages import first_target_token
from launcher.workloads.models import Kind
from launcher.workloads.stage_run import StageRun
from launcher.workloads.training import packing
from launcher.workloads.training.batches import Batch, Collator, summed_loss
from launcher.workloads.training.data_order import RankBatches
from launcher.workloads.training.examples import Example
from launcher.workloads.training.managed_trainer import trainer_arguments
from launcher.workloads.training.ordered_trainer import OrderedTrainer, total_steps
from launcher.workloads.training.session import Session
from launcher.workloads.training.starting_model import StartingModel
from launcher.workloads.training.training_data import load_data
from launcher.workloads.transformers_internals import attention_implementation


class SupervisedTrainer(OrderedTrainer):
    def __init__(self, *args: Any, collator: Collator, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.collator = collator
        self.loss_is_scaled_for_ga = True
        self._sparse_logits = False
        self._tokens = 0
        self._since: float | None = None

    def _collate(self, drawn: Sequence[tuple[Example, int]]) -> Batch:
        return self.collator([example for example, _ in drawn], [seed for _, seed in drawn])

    def before_first_step(self) -> None:
        super().before_first_step()
        settings, world = self.session.run.settings.model, self.session.world
        if self.collator.kind is Kind.CAUSAL and settings.peft.peft_type not in PROMPT_METHODS:
            self.model.eval()
            self._sparse_logits = packing.skips_logits(self.model, world.device)
            if settings.data.packing:
                isolates = packing.isolates(self.model, len(self.collator.tokenizer), world.device)
                self.collator.pack = not world.any(not isolates)
                self.collator.one_row = "flash" in attention_implementation(self.model)
        world.print(f"batches are {'packed' if self.collator.pack else 'padded'}")

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        """Returns a step's batches and its targets, as a mean over the ranks, since their gradients are averaged."""
        batches = list(itertools.islice(epoch_iterator, num_batches))
        self._advance(len(batches))
        self._since = self._since or time.perf_counter()
        world, strategy = self.session.world, self.session.strategy
        own = (sum(int(batch[name]) for batch in batches) for name in ("targets", "tokens"))
        targets, tokens = world.sum(*own)
        self._tokens += round(tokens * strategy.data_parallel / world.size)
        return batches, max(targets, 1) / world.size

    def compute_loss(
        self, model: Any, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        smoothing = self.args.label_smoothing_factor
        loss = summed_loss(
            model, inputs, self.collator.kind, sparse_logits=self._sparse_logits, label_smoothing=smoothing
        )
        return loss / num_items_in_batch

    def floating_point_ops(self, inputs: Batch) -> int:
        """Counts nothing, since Trainer would count the parameters anew for every batch."""
        return 0

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self._since is not None:
            logs["tokens_per_second"] = self._tokens / (time.perf_counter() - self._since)
            self._tokens, self._since = 0, None
        super().log(logs, start_time)

    @torch.no_grad()
    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Measures the mean loss of a held-out target. Every example counts once."""
        session, examples, size = self.session, self.eval_dataset, self.args.per_device_eval_batch_size
        ranks, limit = session.strategy.data_parallel, session.run.settings.trainer.limit_val_batches
        count = min(len(examples), limit * size * ranks) if limit else len(examples)
        is_last = self.state.global_step >= self.state.max_steps
        loss = targets = 0.0
        self.model.eval()
        for positions in RankBatches(
            0, size, session.strategy.data_rank, ranks, math.ceil(count / (size * ranks))
        ):
            # Sharded ranks must all run the model equally often, with data of their own or not.
            own = [examples[position] for position in positions if position < count]
            batch = send_to_device(self.collator(own or [examples[0]]), self.args.device)
            summed = summed_loss(self.model, batch, self.collator.kind, sparse_logits=self._sparse_logits)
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


def train(run: StageRun[TrainingSettings]) -> None:
    session = Session.start(run)
    start = StartingModel.find(session)
    data = load_data(start)
    steps = total_steps(session, len(data.train))
    arguments = trainer_arguments(session, validates=data.validation is not None, max_steps=steps)
    model = start.build(data.tokenizer)
    if (first := first_target_token(data.tokenizer)) is not None:
        model.generation_config.forced_bos_token_id = first
    SupervisedTrainer(
        session=session,
        args=arguments,
        model=model,
        processing_class=data.tokenizer,
        train_dataset=data.train,
        eval_dataset=data.validation,
        collator=Collator(data.tokenizer, start.kind),
    ).train_to_end()
