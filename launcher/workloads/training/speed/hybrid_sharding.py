"""Lets hybrid sharding add up a step's gradients within each group, and cross the slow links between groups once."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from torch.distributed.fsdp import FSDPModule

from launcher.settings.speedups import DEFERRED
from launcher.workloads.training.speed.speedup import Speedup


@dataclass
class DeferredReduction(Speedup):
    model: Any
    _units: list[Any] = field(default_factory=list)

    name = DEFERRED
    micro_batches = 2

    def turn_on(self, undo: ExitStack) -> None:
        self._units += [module for module in self.model.modules() if isinstance(module, FSDPModule)]
        undo.callback(self._units.clear)
        undo.callback(self.before_batch, is_last=True)

    def before_batch(self, *, is_last: bool) -> None:
        for unit in self._units:
            unit.set_requires_all_reduce(is_last, recurse=False)
