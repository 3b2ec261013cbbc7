"""Draws a trainer's examples in the order of data_order.py, so that any number of ranks can resume."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from torch.utils.data import DataLoader

from launcher.workloads.training.data_order import Cursor, RankBatches, Stream
from launcher.workloads.training.divergence import Namer
from launcher.workloads.training.managed_trainer import ManagedTrainer
from launcher.workloads.training.session import Session


def cursor_of(session: Session) -> Cursor:
    """Returns where earlier attempts have left the stream."""
    loop = session.saved.get("loop", {})
    return Cursor(int(loop.get("position", 0)), tuple(loop.get("waiting", ()))).without(session.guard.skips)


def total_steps(session: Session, examples: int) -> int:
    trainer, model = session.run.settings.trainer, session.run.settings.model
    each_step = (
        session.strategy.data_parallel * model.train_batch_size * (trainer.accumulate_grad_batches or 1)
    )
    cursor, end = cursor_of(session), trainer.max_epochs * examples
    left = max(
        0, math.ceil((end - cursor.done - session.guard.skips.between(cursor.unread, end)) / each_step)
    )
    return int(trainer.max_steps or session.first_step + left)


class OrderedTrainer(ManagedTrainer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.cursor = cursor_of(self.session)

    def loop_state(self) -> dict[str, Any]:
        waiting = {"waiting": self.cursor.waiting} if self.cursor.waiting else {}
        return {**super().loop_state(), "position": self.cursor.done, **waiting}

    @property
    def _stream(self) -> Stream:
        args = self.args
        seed = args.seed if args.data_seed is None else args.data_seed
        return Stream(self.train_dataset, seed, shuffles=getattr(args, "shuffle_dataset", True) is not False)

    @property
    def namer(self) -> Namer:
        return self._stream.origins

    def get_train_dataloader(self) -> Any:
        return self._loader(self._stream, batch_sampler=self._batches(), collate_fn=self._collate)

    def _loader(self, dataset: Any, **options: Any) -> Any:
        args = self.args
        return DataLoader(
            dataset,
            **options,
            num_workers=args.dataloader_num_workers,
            # A worker needs the trainer, which cannot be pickled.
            multiprocessing_context="fork" if args.dataloader_num_workers else None,
            prefetch_factor=args.dataloader_prefetch_factor,
            pin_memory=args.dataloader_pin_memory,
        )

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Skips nothing, since the loader starts at the saved position already."""
        return dataloader

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, items = super().get_batch_samples(*args, **kwargs)
        self._advance(len(batches))
        return batches, items

    def _advance(self, batches: int) -> None:
        examples = batches * self.args.per_device_train_batch_size * self.session.strategy.data_parallel
        self.cursor = self.cursor.after(examples, self.session.guard.skips)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        self.state.epoch = self.cursor.done / self._epoch_length()
        super().log(logs, start_time)

    def _epoch_length(self) -> int:
        return len(self.train_dataset)

    def _batches(self) -> Iterable[list[int]]:
        """Returns this rank's batches for the whole run, which Trainer takes for one epoch."""
        args, strategy = self.args, self.session.strategy
        return RankBatches(
            self.cursor.done,
            args.per_device_train_batch_size,
            strategy.data_rank,
            strategy.data_parallel,
            args.max_steps * args.gradient_accumulation_steps,
            self.cursor.waiting,
            self.session.guard.skips,
        )

    def _collate(self, drawn: Sequence[tuple[Any, int]]) -> Any:
        """Makes a batch of examples, each of which comes with a seed."""
        return self.data_collator([example for example, _ in drawn])
