"""Runs pre-training and supervised tuning of causal, sequence-to-sequence and masked models, and classifiers.

The loss is the mean over all targets of a step, so neither the number of ranks nor packing changes it.
"""

import math
import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property, partial
from typing import Any

import torch
import transformers
from accelerate.utils import send_to_device

from launcher.settings.training import LOW_RANK_METHODS, PROMPT_METHODS, TrainingSettings
from launcher.workloads.data.languages import first_target_token
from launcher.workloads.models import Kind
from launcher.workloads.stage_run import StageRun, WorkloadError
from launcher.workloads.tokens.examples import Example
from launcher.workloads.training import packing, samples
from launcher.workloads.training.batches import Batch, Collator
from launcher.workloads.training.classification import Classification
from launcher.workloads.training.context_parallel import SplitAttention, split_attention
from launcher.workloads.training.data_order import RankBatches
from launcher.workloads.training.document_attention import STARTS, inputs_for
from launcher.workloads.training.loss import summed_loss
from launcher.workloads.training.managed_trainer import trainer_arguments
from launcher.workloads.training.ordered_trainer import OrderedTrainer, cursor_of, total_steps
from launcher.workloads.training.row_batches import OneRowCollator
from launcher.workloads.training.row_feed import HeldOutRows, RowFeed, RowSampler, feed_for, row_arguments
from launcher.workloads.training.row_layout import PARTS, Form, choose_form, empty_part
from launcher.workloads.training.session import Session
from launcher.workloads.training.starting_model import StartingModel
from launcher.workloads.training.training_data import load_data
from launcher.workloads.transformers_internals import attention_implementation
from validations.flops import training_flops
from validations.memory.architecture import Architecture
from validations.memory.model_types import UnknownArchitectureError, read_architecture


class SupervisedTrainer(OrderedTrainer):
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
        before = self._position
        self._advance(len(batches))
        self._since = self._since or time.perf_counter()
        world, strategy = self.session.world, self.session.strategy
        own = (sum(int(batch[name]) for batch in batches) for name in ("targets", "tokens"))
        targets, tokens = world.sum(*own)
        # The ranks of one tensor-parallel or context-parallel group count the same batch.
        share = strategy.data_parallel / world.size
        self._tokens += round(tokens * share)
        examples = self._position - before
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
    _sparse_logits = False
    _split: SplitAttention | None = None

    def __init__(self, *args: Any, width: int = 0, **kwargs: Any) -> None:
        """Context parallelism needs the `width`, which no example and no row exceeds."""
        super().__init__(*args, **kwargs)
        self._width = width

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
            if settings.data.packing:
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
        return ranks * self._loss_of(model, own | inputs_for(own[STARTS]), label_smoothing)

    def _loss_of(self, model: Any, batch: Batch, label_smoothing: float) -> torch.Tensor:
        kind = self.collator.kind
        return summed_loss(
            model, batch, kind, sparse_logits=self._sparse_logits, label_smoothing=label_smoothing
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


class RowTrainer(LanguageModelTrainer):
    """Trains a causal model on steps that are counted in tokens. A step's examples are the same in every form."""

    _form = Form.MASKED

    def __init__(self, *args: Any, feed: RowFeed, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._sampler = RowSampler(feed, cursor_of(self.session), self.args.max_steps)
        self._width = max(self._width, feed.shape.width)
        settings, self._held_out = self.session.run.settings, None
        if self.eval_dataset is not None and not settings.model.val_batch_size:
            self._held_out = HeldOutRows(self.eval_dataset, feed, settings.trainer.limit_val_batches)
            self._width = max(self._width, self._held_out.width)

    def _settle_batches(self) -> None:
        shape = self._sampler.feed.shape
        self._form = (
            Form.DOCUMENTS
            if self._split
            else choose_form(self.session, self.model, self.collator, self._width)
        )
        self.session.world.print(f"a step is {shape}; {self._form.value}")

    def get_train_dataloader(self) -> Any:
        return self._loader(
            self._sampler.feed, sampler=self._sampler, batch_size=None, collate_fn=self._in_form
        )

    def _in_form(self, rows: Batch) -> dict[str, Any]:
        return self._form.of(rows, self.collator)

    def _advance(self, batches: int) -> None:
        cursor = self._sampler.cursors.popleft()
        self._position, self._waiting = cursor.done, cursor.waiting

    def _parts(self, batch: dict[str, Any]) -> list[Batch]:
        """Returns the batches that a pass is computed in, which are equally many on all ranks."""
        if PARTS not in batch:
            return [batch]
        lacking = max(self.session.world.gather(len(batch[PARTS]))) - len(batch[PARTS])
        return [*batch[PARTS], *(empty_part(self.collator) for _ in range(lacking))]

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        *earlier, last = self._parts(inputs)
        step, accelerator = super().training_step, self.accelerator
        ends_step, losses = accelerator.sync_gradients, []
        for part in earlier:
            # DeepSpeed would update the weights after any batch that it takes for the step's last.
            accelerator.sync_gradients = False
            with accelerator.no_sync(model) if self.session.strategy.name == "ddp" else nullcontext():
                losses.append(step(model, part, num_items_in_batch))
        accelerator.sync_gradients = ends_step
        return sum(losses, step(model, last, num_items_in_batch))

    def _summed_loss(self, model: Any, batch: Batch, label_smoothing: float) -> torch.Tensor:
        batch = {name: value for name, value in batch.items() if name != PARTS}
        return super()._summed_loss(model, batch, label_smoothing)

    def _validation_examples(self) -> int:
        return self._held_out.covered() if self._held_out else super()._validation_examples()

    def _validation_batches(self) -> Iterator[tuple[Batch, bool]]:
        if self._held_out is None:
            yield from super()._validation_batches()
            return
        for rows in self._held_out:
            yield from ((part, True) for part in self._parts(self._in_form(rows)))


class ClassifierTrainer(SupervisedTrainer):
    collator: Classification

    def _summed_loss(self, model: Any, batch: Batch, label_smoothing: float) -> torch.Tensor:
        return self.collator.summed_loss(self.collator.logits(model, batch), batch, label_smoothing)

    def _sums(self, batch: Batch) -> torch.Tensor:
        return self.collator.sums(self.collator.logits(self.model, batch), batch)

    def _scores(self, sums: torch.Tensor) -> dict[str, float]:
        return self.collator.scores(sums)


def train(run: StageRun[TrainingSettings]) -> None:
    session = Session.start(run)
    start = StartingModel.find(session)
    data, method = load_data(start), run.settings.model.peft.peft_type
    is_split = run.settings.model.context_parallel_degree > 1
    if is_split and (data.labels or start.kind is not Kind.CAUSAL):
        raise WorkloadError("model.context_parallel_degree is for causal language models. Set it to 1.")
    tokenizer, feed = data.tokenizer, feed_for(session, data, start.kind)
    own = row_arguments(session, feed) if feed else {"max_steps": total_steps(session, len(data.train))}
    arguments = trainer_arguments(session, validates=data.validation is not None, **own)
    parts = {"session": session, "args": arguments, "processing_class": tokenizer}
    parts |= {"train_dataset": data.train, "eval_dataset": data.validation}
    if data.labels:
        if method and method not in LOW_RANK_METHODS:
            raise WorkloadError(
                f"the data has labels, and {method} trains no classifier. Use lora or full tuning."
            )
        session.world.print(f"training a classifier: {data.labels}")
        data.labels.describe(start.config, tokenizer)
        model = start.build(tokenizer, transformers.AutoModelForSequenceClassification, "SEQ_CLS")
        collator = Classification(data.labels, tokenizer.pad_token_id, start.widths)
        ClassifierTrainer(model=model, collator=collator, **parts).train_to_end()
        return
    model = start.build(tokenizer)
    if (first := first_target_token(tokenizer)) is not None:
        model.generation_config.forced_bos_token_id = first
    batches = (OneRowCollator if is_split else Collator)(tokenizer, start.kind, widths=start.widths)
    trainer = partial(RowTrainer, feed=feed) if feed else LanguageModelTrainer
    trainer(model=model, collator=batches, width=data.width, **parts).train_to_end()
