"""Keeps a node's ranks from filling its memory with whole copies of a model that each is about to shard.

Most weights are only mapped from their files, so the ranks share one copy. Experts are not: transformers joins or
widens them as it loads, and each rank has its own until they are sharded.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import psutil
import torch

from launcher.workloads import models
from launcher.workloads.training.session import Session
from launcher.workloads.training.strategies import FullySharded

_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
_SHARE_FOR_COPIES = 0.6
"""Copies may take this share of the free memory. The rest is for the layer in conversion and the page cache."""


def distributed(session: Session, config: Any, load: Callable[[], Any]) -> Any:
    """Loads a model and shards it. All ranks must call this, and under FSDP `load` must make no collective call."""
    strategy, world, loaded = session.strategy, session.world, []

    def work() -> None:
        loaded.append(load())
        strategy.distribute(loaded[0])

    if type(strategy) is FullySharded and (turns := _turns(session, config)) > 1:
        world.print(f"the ranks of a node load the model in {turns} turns, to stay within its memory")
        strategy.mesh  # noqa: B018 (making it is collective)
        for turn in range(turns):
            world.run_all(work if world.local_rank % turns == turn else lambda: None)
    else:
        work()
    return loaded[0]


def _turns(session: Session, config: Any) -> int:
    if not any(getattr(config.get_text_config(), name, 0) for name in _EXPERT_COUNTS):
        return 1
    settings = session.run.settings
    with torch.device("meta"):
        empty = models.Kind.of(config).auto_class.from_config(
            copy.deepcopy(config), trust_remote_code=settings.model.trust_remote_code
        )
    stored = torch.float32 if settings.model.is_new else config.dtype or torch.bfloat16
    free = min(session.world.gather(psutil.virtual_memory().available))
    at_once = max(1, int(free * _SHARE_FOR_COPIES / (empty.num_parameters() * stored.itemsize)))
    return math.ceil(int(session.world.size // settings.trainer.num_nodes) / at_once)
