"""Feeds a rank its part of the steps that are counted in tokens. It reads no example of another rank."""

import itertools
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from launcher.settings.token_batch import COUNT_EXAMPLES, TOKENS_KEY, recipe_rows_for
from launcher.workloads import heartbeats
from launcher.workloads.data.prepared import PackedSequences
from launcher.workloads.models import Kind
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.training.batches import Batch
from launcher.workloads.training.data_order import Cursor, Numbers, Skips, Stream, StreamLengths
from launcher.workloads.training.ordered_trainer import cursor_of
from launcher.workloads.training.row_batches import batch_of
from launcher.workloads.training.row_plan import Row, RowPlan, most_in_a_row
from launcher.workloads.training.session import Session
from launcher.workloads.training.training_data import TokenizedData
from validations.rows import Rows


def lengths_of(examples: Any) -> Numbers:
    """Returns the length of each example. For prepared data, that takes no memory."""
    if isinstance(examples, PackedSequences):
        return np.broadcast_to(np.int64(examples.sequence_length), len(examples))
    lengths: Numbers = examples.lengths()
    return lengths


@dataclass
class RowFeed:
    """Is a data set whose index is a pass's rows."""

    stream: Stream
    shape: Rows
    rank: int
    pad_token: int
    end: int | None
    """Training takes this many examples, repeats included. With None, the number of steps ends it."""
    lengths: Numbers
    most_in_a_row: int
    skips: Skips
    planned_pass: int
    """A pass has this many rows unless memory has run out."""

    @property
    def _is_uniform(self) -> bool:
        return isinstance(self.stream.examples, PackedSequences)

    @cached_property
    def plan(self) -> RowPlan:
        length = int(self.lengths[0])
        length_at = (lambda _: length) if self._is_uniform else StreamLengths(self.lengths, self.stream.seed)
        return RowPlan(
            length_at, self.shape.width, self.shape.count, self.most_in_a_row, self.end, self.skips
        )

    def steps_left(self, cursor: Cursor) -> int:
        assert self.end is not None
        if self._is_uniform:
            left = max(
                self.end - cursor.done - self.skips.between(cursor.unread, self.end), len(cursor.waiting)
            )
            return math.ceil(left / (self.shape.count * self.most_in_a_row))
        return sum(1 for _ in self.plan.steps(cursor))

    def __getitem__(self, rows: list[Row]) -> Batch:
        examples = [[self.stream[position][0] for position in row] for row in rows]
        return batch_of(examples, self.shape.width, self.most_in_a_row, self.pad_token)


def feed_for(session: Session, data: TokenizedData, kind: Kind) -> RowFeed | None:
    """Returns None if the batch is counted in examples."""
    settings, trainer, strategy = session.run.settings.model, session.run.settings.trainer, session.strategy
    if not settings.tokens_per_step:
        return None
    if data.labels or kind is not Kind.CAUSAL:
        other = "classifier" if data.labels else f"{kind} model"
        problem = f"{TOKENS_KEY} is for causal language models, not for a {other}"
        if not settings.fit_tokens_per_step:
            raise WorkloadError(f"{problem}. {COUNT_EXAMPLES}.")
        session.world.print(f"{problem}, so a batch is {settings.train_batch_size} examples on each rank")
        return None
    lengths = lengths_of(data.train)
    known = lengths[:1] if isinstance(data.train, PackedSequences) else lengths
    width = max(data.width, int(known.max()))
    shape = asked = Rows.of(settings.tokens_per_step, width, strategy.data_parallel, settings.tokens_per_pass)
    if settings.fit_tokens_per_step:
        shape = recipe_rows_for(asked, round(known.mean() * len(lengths)), int(known.max()))
    if shape != asked:
        session.world.print(
            f"the data is small, so a step has {shape.tokens:,} tokens and not {asked.tokens:,}"
        )
    seed = trainer.args.get("data_seed")
    return RowFeed(
        Stream(data.train, settings.seed if seed is None else seed),
        replace(shape, most_in_a_pass=session.run.limits.micro_batch(shape.each_pass) * shape.width),
        strategy.data_rank,
        data.tokenizer.pad_token_id,
        None if trainer.max_steps else math.ceil(round(trainer.max_epochs * len(lengths), 6)),
        lengths,
        most_in_a_row(shape.width, int(known.min()), float(known.mean())),
        session.guard.skips,
        shape.each_pass,
    )


def row_arguments(session: Session, feed: RowFeed) -> dict[str, Any]:
    """Returns the arguments of Trainer that follow from the rows. It takes a row for an example."""
    steps = session.run.settings.trainer.max_steps
    if not steps:
        with heartbeats.while_computing(session.run):
            steps = session.first_step + feed.steps_left(cursor_of(session))
    return {
        "max_steps": steps,
        "per_device_train_batch_size": feed.shape.each_pass,
        "gradient_accumulation_steps": feed.shape.passes,
    }


@dataclass
class RowSampler:
    """Yields a rank's passes for the whole run. A loader may ask for them long before they are trained on."""

    feed: RowFeed
    start: Cursor
    steps: int
    cursors: deque[Cursor] = field(default_factory=deque)
    """Holds where each step that was handed out ends, until the trainer takes that step."""

    def __len__(self) -> int:
        return self.steps * self.feed.shape.passes

    def __iter__(self) -> Iterator[list[Row]]:
        self.cursors.clear()
        for step in itertools.islice(self.feed.plan.steps(self.start), self.steps):
            self.cursors.append(step.after)
            yield from step.passes(self.feed.shape, self.feed.rank)


@dataclass
class HeldOutRows:
    """Gives a rank its passes of a validation, in the order of the data. All ranks get equally many."""

    examples: Any
    feed: RowFeed
    most_passes: int | None

    @cached_property
    def _plan(self) -> RowPlan:
        lengths = lengths_of(self.examples)
        longest = lengths[0] if isinstance(self.examples, PackedSequences) else lengths.max()
        width = max(self.feed.shape.width, int(longest))
        count = self.feed.shape.ranks * self.feed.shape.each_pass
        return RowPlan(lambda index: int(lengths[index]), width, count, self.feed.most_in_a_row, len(lengths))

    @property
    def width(self) -> int:
        """Returns the width of training's rows, unless a held-out example is longer."""
        return self._plan.width

    def covered(self) -> int:
        """Returns the number of examples that all ranks together validate on."""
        if not self.most_passes:
            return len(self.examples)
        return max(step.after.done for step in itertools.islice(self._plan.steps(Cursor()), self.most_passes))

    def __iter__(self) -> Iterator[Batch]:
        plan, feed = self._plan, self.feed
        shape = Rows(plan.width, plan.count, feed.shape.ranks, plan.width * feed.shape.each_pass)
        for step in itertools.islice(plan.steps(Cursor()), self.most_passes):
            (rows,) = step.passes(shape, feed.rank)
            examples = [[self.examples[index] for index in row] for row in rows]
            yield batch_of(examples, plan.width, plan.most_in_a_row, feed.pad_token)
