"""Draws a trainer's examples in the order of data_order.py, so that any number of ranks can resume."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from torch.utils.data import DataLoader

from launcher.workloads.training.data_order import Cursor, RankBatches, Stream
from launcher.workloads.training.managed_trainer import ManagedTrainer
from launcher.workloads.training.session import Session


def position_of(session: Session) -> int:
    """Returns the number of examples that earlier attempts have trained on."""
    return int(session.saved.get("loop", {}).get("position", 0))


def cursor_of(session: Session) -> Cursor:
    return Cursor(position_of(session), tuple(session.saved.get("loop", {}).get("waiting", ())))


def total_steps(session: Session, examples: int) -> int:
    trainer, model = session.run.settings.trainer, session.run.settings.model
    each_step = (
        session.strategy.data_parallel * model.train_batch_size * (trainer.accumulate_grad_batches or 1)
    )
    left = max(0, math.ceil((trainer.max_epochs * examples - position_of(session)) / each_step))
    return int(trainer.max_steps or session.first_step + left)


class OrderedTrainer(ManagedTrainer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._position = position_of(self.session)
        self._waiting = cursor_of(self.session).waiting

    def loop_state(self) -> dict[str, Any]:
        waiting = {"waiting": self._waiting} if self._waiting else {}
        return {**super().loop_state(), "position": self._position, **waiting}

    def get_train_dataloader(self) -> Any:
        args = self.args
        stream = Stream(self.train_dataset, args.seed if args.data_seed is None else args.data_seed)
        return self._loader(stream, batch_sampler=self._batches(), collate_fn=self._collate)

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
        self._position, self._waiting = self._position + examples, self._waiting[examples:]

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        self.state.epoch = self._position / self._epoch_length()
        super().log(logs, start_time)

    def _epoch_length(self) -> int:
        return len(self.train_dataset)

    def _batches(self) -> Iterable[list[int]]:
        """Returns this rank's batches for the whole run, which Trainer takes for one epoch."""
        args, strategy = self.args, self.session.strategy
        return RankBatches(
            self._position,
            args.per_device_train_batch_size,
            strategy.data_rank,
            strategy.data_parallel,
            args.max_steps * args.gradient_accumulation_steps,
            self._waiting,
        )

    def _collate(self, drawn: Sequence[tuple[Any, int]]) -> Any:
        """Makes a batch of examples, each of which comes with a seed."""
        return self.data_collator([example for example, _ in drawn])
