"""Lets a thread of each rank work beside the training, and agree with the others without a collective call."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.training.world import World

T = TypeVar("T")

_LONGEST_PAUSE = 0.5


@dataclass
class Threads:
    """Offers `World`'s ways to agree, through the ranks' store. Collectives of two threads would cross."""

    world: World
    name: str
    """No two of these may have the same name in one attempt."""
    _turn: int = 0

    def run_all(self, work: Callable[[], T]) -> T:
        """Runs `work` on every rank. Then all go on, or all fail."""
        if self.world.size == 1:
            return work()
        store, key = self._next()
        try:
            result = work()
        except Exception as error:
            store.set(
                f"{key}/error",
                json.dumps([getattr(error, "errno", None), getattr(error, "strerror", None) or str(error)]),
            )
            self._meet(store, key)
            raise
        self._meet(store, key)
        if store.check([f"{key}/error"]):
            number, text = json.loads(store.get(f"{key}/error"))
            raise OSError(number, text) if number else WorkloadError(f"another rank failed: {text}")
        return result

    def on_writers(self, work: Callable[[], object]) -> None:
        self.run_all(work if self.world.is_writer else lambda: None)

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value on the writers, and nothing on the others."""
        if self.world.size == 1:
            return [value]
        store, key = self._next()
        store.set(f"{key}/{self.world.rank}", json.dumps(value))
        self._meet(store, key)
        ranks = range(self.world.size if self.world.is_writer else 0)
        return [json.loads(store.get(f"{key}/{rank}")) for rank in ranks]

    def _next(self) -> tuple[Any, str]:
        self._turn += 1
        return torch.distributed.group.WORLD.get_group_store(), f"background/{self.name}/{self._turn}"

    def _meet(self, store: Any, key: str) -> None:
        # Waiting in the store itself would hold its connection, and end at its time-out.
        arrived, pause = store.add(f"{key}/ranks", 1), 0.005
        while arrived < self.world.size:
            time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
            arrived = store.add(f"{key}/ranks", 0)
