"""Holds the trainers of language models and classifiers.

The loss is the mean over all targets of a step, so neither the number of ranks nor packing changes it.
"""

import math
import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from accelerate.utils import send_to_device

from launcher.agent.records import warn
from launcher.settings.training import PROMPT_METHODS
from launcher.workloads.models import Kind
from launcher.workloads.tokens.examples import Example
from launcher.workloads.training import packing, samples
from launcher.workloads.training.batches import Batch, Collator
from launcher.workloads.training.classification import Classification
from launcher.workloads.training.context_parallel import SplitAttention, split_attention
from launcher.workloads.training.data_order import RankBatches
from launcher.workloads.training.document_attention import STARTS, inputs_for
from launcher.workloads.training.loss import leaves_experts_unbalanced, summed_loss
from launcher.workloads.training.speed.trainer import FastTrainer
from launcher.workloads.transformers_internals import attention_implementation
from validations.flops import training_flops
from validations.memory.architecture import Architecture
from validations.memory.model_types import UnknownArchitectureError, read_architecture


class SupervisedTrainer(FastTrainer):
    """Trains on examples whose loss is a sum over targets. Its two subclasses say what a target is."""

    def __init__(self, *args: Any, collator: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.collator = collator
        self.loss_is_scaled_for_ga = True
        self._tokens, self._flops = 0, 0.0
        self._since: float | None = None

    def _collate(self, drawn: Sequence[tuple[Example, int]]) -> Batch:
        batch: Batch = self.collator([example for example, _ in drawn], [seed for _, seed in drawn])
        return batch

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        """Returns a step's batches and its targets, as a mean over the ranks, since their gradients are averaged."""
        batches = self.draw(epoch_iterator, num_batches)
        before = self.cursor
        self._advance(len(batches))
        self._since = self._since or time.perf_counter()
        world, strategy = self.session.world, self.session.strategy
        own = (sum(int(batch[name]) for batch in batches) for name in ("targets", "tokens"))
        targets, tokens = world.sum(*own)
        # The ranks of one tensor-parallel or context-parallel group count the same batch.
        share = strategy.data_parallel / world.size
        self._tokens += round(tokens * share)
        examples = (
            self.cursor.done
            - before.done
            - self.session.guard.skips.between(before.unread, self.cursor.unread)
        )
        self._flops += self._flops_of(tokens * share, targets * share, tokens * share / max(1, examples))
        return batches, max(targets, 1) / world.size

    def _flops_of(self, tokens: float, targets: float, length: float) -> float:
        """Returns a step's arithmetic, or 0 if that is unknown."""
        return 0.0

    def compute_loss(
        self, model: Any, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        return self._summed_loss(model, inputs, self.args.label_smoothing_factor) / num_items_in_batch

    @abstractmethod
    def _summed_loss(self, model: Any, batch: Batch, label_smoothing: float) -> torch.Tensor: ...

    @abstractmethod
    def _sums(self, batch: Batch) -> torch.Tensor:
        """Returns what validation adds up over batches and ranks."""

    @abstractmethod
    def _scores(self, sums: torch.Tensor) -> dict[str, float]: ...

    def floating_point_ops(self, inputs: Batch) -> int:
        """Counts nothing, since Trainer would count the parameters anew for every batch."""
        return 0

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self._since is not None:
            seconds, world = time.perf_counter() - self._since, self.session.world
            logs["tokens_per_second"] = self._tokens / seconds
            if self._flops and (peak := self.session.strategy.peak_flops):
                logs["mfu"] = self._flops / (seconds * world.size * peak)
            self._tokens, self._flops, self._since = 0, 0.0, None
        super().log(logs, start_time)

    def _validation_batches(self) -> Iterator[tuple[Batch, bool]]:
        """Yields this rank's batches, each with whether it counts."""
        examples, size, strategy = (
            self.eval_dataset,
            self.args.per_device_eval_batch_size,
            self.session.strategy,
        )
        count, ranks = self._validation_examples(), strategy.data_parallel
        for positions in RankBatches(0, size, strategy.data_rank, ranks, math.ceil(count / (size * ranks))):
            # Sharded ranks must all run the model equally often, with data of their own or not.
            own = [examples[position] for position in positions if position < count]
            yield self.collator(own or [examples[0]]), bool(own)

    @torch.no_grad()
    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Measures the mean loss of a held-out target. Every example counts once."""
        session, is_last = self.session, self.state.global_step >= self.state.max_steps
        sums: Any = 0
        self.model.eval()
        for batch, counts in self._validation_batches():
            found = self._sums(send_to_device(batch, self.args.device))
            sums += found if counts else torch.zeros_like(found)
            session.run.heartbeat()
            if not is_last and session.world.any(session.run.stop_requested()):
                self.control.should_evaluate = False
                return {}
        whole = torch.tensor(session.world.sum(*sums.tolist()), dtype=torch.float64)
        metrics = {f"eval_{name}": value for name, value in self._scores(whole).items()}
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics


class LanguageModelTrainer(SupervisedTrainer):
    collator: Collator
    kept_on_host = (*SupervisedTrainer.kept_on_host, "labels")
    _sparse_logits = False
    _split: SplitAttention | None = None

    def __init__(self, *args: Any, width: int = 0, **kwargs: Any) -> None:
        """Context parallelism needs the `width`, which no example and no row exceeds."""
        super().__init__(*args, **kwargs)
        self._width = width

    @property
    def is_causal(self) -> bool:
        return self.collator.kind is Kind.CAUSAL

    @property
    def _widest_row(self) -> int:
        """Returns the most tokens that packing may put in a row."""
        sizes = self.args.per_device_train_batch_size, self.args.per_device_eval_batch_size
        return int(self._width * max(sizes))

    @cached_property
    def _architecture(self) -> Architecture | None:
        with suppress(UnknownArchitectureError):
            return read_architecture(self.model.config.to_dict())
        return None

    def _flops_of(self, tokens: float, targets: float, length: float) -> float:
        if self.collator.kind is not Kind.CAUSAL or not self._architecture:
            return 0.0
        is_frozen = bool(self.session.run.settings.model.peft.peft_type)
        return training_flops(self._architecture, tokens, targets, length, is_frozen=is_frozen)

    def before_first_step(self) -> None:
        super().before_first_step()
        settings, world = self.session.run.settings.model, self.session.world
        if self.collator.kind is Kind.CAUSAL and settings.peft.peft_type not in PROMPT_METHODS:
            self.model.eval()
            self._sparse_logits = packing.skips_logits(self.model, world.device)
            is_chosen = "output_router_logits" in settings.known_config
            if (
                settings.is_new
                and not is_chosen
                and leaves_experts_unbalanced(self.model, world.device)
                and not world.rank
            ):
                warn(
                    f"transformers has no balancing loss for {self.model.config.model_type} models, and never moves "
                    "their routers' biases, so pre-training may leave some experts unused"
                )
            if settings.data.packing and not packing.counts_from_the_row(self.model, self._widest_row):
                isolates = packing.isolates(self.model, len(self.collator.tokenizer), world.device)
                self.collator.pack = not world.any(not isolates)
                self.collator.one_row = "flash" in attention_implementation(self.model)
        if settings.context_parallel_degree > 1:
            self._split = split_attention(self.session, self.model, self.collator, self._width)
        self._settle_batches()

    def _settle_batches(self) -> None:
        """Is called once it is known whether the model can take packed rows."""
        self.session.world.print(f"batches are {'packed' if self.collator.pack else 'padded'}")

    def _summed_loss(self, model: Any, batch: Batch, label_smoothing: float) -> torch.Tensor:
        if STARTS not in batch:
            return self._loss_of(model, batch, label_smoothing)
        own, ranks = (self._split.share_of(batch), self._split.degree) if self._split else (batch, 1)
        # Each of the ranks counts all of the row's targets, and has the loss of only its own.
        return ranks * self._loss_of(model, own | inputs_for(own[STARTS], own["input_ids"]), label_smoothing)

    def _loss_of(self, model: Any, batch: Batch, label_smoothing: float) -> torch.Tensor:
        kind, head = self.collator.kind, self.chunked_head
        return summed_loss(
            model, batch, kind, sparse_logits=self._sparse_logits, label_smoothing=label_smoothing, head=head
        )

    def _sums(self, batch: Batch) -> torch.Tensor:
        loss = float(self._summed_loss(self.model, batch, 0.0))
        return torch.tensor([loss, int(batch["targets"])], dtype=torch.float64)

    def _scores(self, sums: torch.Tensor) -> dict[str, float]:
        loss = float(sums[0] / sums[1])
        return {"loss": loss, "perplexity": math.exp(min(loss, 700))}

    def before_publishing(self, step: int) -> None:
        session, held_out = self.session, self.eval_dataset or ()
        if session.strategy.name == "ddp" and session.world.rank == 0 and self.collator.kind is Kind.CAUSAL:
            first = (held_out[index] for index in range(min(len(held_out), samples.AT_A_STEP)))
            samples.answer_held_out(session, step, self.model.eval(), self.processing_class, first)


class ClassifierTrainer(SupervisedTrainer):
    collator: Classification

    def _summed_loss(self, model: Any, batch: Batch, label_smoothing: float) -> torch.Tensor:
        return self.collator.summed_loss(self.collator.logits(model, batch), batch, label_smoothing)

    def _sums(self, batch: Batch) -> torch.Tensor:
        return self.collator.sums(self.collator.logits(self.model, batch), batch)

    def _scores(self, sums: torch.Tensor) -> dict[str, float]:
        return self.collator.scores(sums)
