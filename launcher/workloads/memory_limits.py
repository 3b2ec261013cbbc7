"""Applies what earlier attempts have learned by running out of memory: a smaller micro-batch, and recomputation."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.agent import healing
from launcher.agent.files import read_json
from launcher.settings import dotted
from validations.parallelism import divisors

_DECIDE_MEMORY = (
    *("trainer.num_nodes", "trainer.devices", "trainer.precision", "trainer.on_out_of_memory"),
    *("model.train_batch_size", "model.val_batch_size", "model.tokens_per_pass", "model.max_context_width"),
    *("model.activation_checkpointing", "model.strategy", "model.shard_degree"),
    *(f"model.{kind}_parallel_degree" for kind in ("tensor_model", "expert_model", "context")),
)


@dataclass(frozen=True)
class MemoryLimits:
    """Holds limits and not settings, so that they suit the layout on any number of nodes of a range."""

    basis: str = ""
    """This digest stands for the plan that they were found under. They lapse if `resume` changes it."""
    at_once: int | None = None
    """A device computes at most this many examples, or rows, at once."""
    recomputes: bool = False

    @classmethod
    def of(cls, stage_dir: Path, config: dotted.Tree) -> "MemoryLimits":
        stages = read_json(stage_dir.parent / "run.json").get("stages", ())
        hardware = [stage.get("instance_type") for stage in stages if stage.get("name") == stage_dir.name]
        plan = json.dumps([hardware, *(dotted.get(config, key) for key in _DECIDE_MEMORY)], default=str)
        basis = hashlib.sha256(plan.encode()).hexdigest()[:16]
        given = json.loads(os.environ.get(healing.LIMITS) or "{}")
        return cls(**given) if given.get("basis") == basis else cls(basis)

    @property
    def are_set(self) -> bool:
        return bool(self.at_once or self.recomputes)

    def micro_batch(self, planned: int) -> int:
        """Returns the largest size within the limit that divides the planned one, so that a step stays the same."""
        return max(size for size in divisors(planned) if size <= (self.at_once or planned))

    def changes(self, settings: Any) -> dict[str, object]:
        """Returns the keys to change in a trainer's settings."""
        model, passes = settings.model, settings.trainer.accumulate_grad_batches or 1
        size = self.micro_batch(model.train_batch_size)
        return {
            "model.train_batch_size": size,
            "trainer.accumulate_grad_batches": passes * model.train_batch_size // size,
            "model.val_batch_size": model.val_batch_size and self.micro_batch(model.val_batch_size),
            "model.activation_checkpointing": self.recomputes or model.activation_checkpointing,
        }
