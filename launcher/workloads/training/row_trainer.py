"""Trains on steps that are counted in tokens."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch

from launcher.workloads.training.batches import Batch
from launcher.workloads.training.ordered_trainer import cursor_of
from launcher.workloads.training.row_feed import HeldOutRows, RowFeed, RowSampler
from launcher.workloads.training.row_layout import PARTS, Form, choose_form, empty_part
from launcher.workloads.training.supervised_trainers import LanguageModelTrainer


class RowTrainer(LanguageModelTrainer):
    """Trains a causal model on steps that are counted in tokens. A step's examples are the same in every form."""

    batch_unit = "row"
    _form = Form.MASKED

    def __init__(self, *args: Any, feed: RowFeed, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._sampler = RowSampler(feed, cursor_of(self.session), self.args.max_steps)
        self._width, self.may_end_short = max(self._width, feed.shape.width), feed.end is not None
        settings, self._held_out = self.session.run.settings, None
        if self.eval_dataset is not None and not settings.model.val_batch_size:
            passes = (settings.trainer.limit_val_batches or 0) * feed.planned_pass // feed.shape.each_pass
            self._held_out = HeldOutRows(self.eval_dataset, feed, passes or None)
            self._width = max(self._width, self._held_out.width)

    @property
    def _widest_row(self) -> int:
        return int(self._width * (self.session.run.settings.model.val_batch_size or 1))

    def _settle_batches(self) -> None:
        shape = self._sampler.feed.shape
        self._form = (
            Form.DOCUMENTS
            if self._split
            else choose_form(self.session, self.model, self.collator, self._width)
        )
        self.session.world.print(f"a step is {shape}; {self._form.value}")

    @property
    def has_fixed_shapes(self) -> bool:
        return self._form is not Form.PADDED

    def get_train_dataloader(self) -> Any:
        return self._loader(
            self._sampler.feed, sampler=self._sampler, batch_size=None, collate_fn=self._in_form
        )

    def _in_form(self, rows: Batch) -> dict[str, Any]:
        return self._form.of(rows, self.collator)

    def _advance(self, batches: int) -> None:
        self.cursor = self._sampler.cursors.popleft()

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
