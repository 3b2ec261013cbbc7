"""Describes everything that decides the memory of a training step on one device."""

from dataclasses import dataclass
from typing import Literal

from validations.memory.architecture import Architecture, Linear

Objective = Literal["tokens", "rm", "dpo", "grpo", "ppo"]

_LOW_RANK = ("lora", "dora", "qlora_4bit", "qlora_8bit")


@dataclass(frozen=True)
class Adapter:
    method: str
    rank: int = 16
    targets: tuple[str, ...] = ()
    """If this is empty, every linear layer is adapted."""
    drops: bool = False
    virtual_tokens: int = 0

    @property
    def is_low_rank(self) -> bool:
        return self.method in _LOW_RANK

    def adapts(self, linear: Linear) -> bool:
        names = (target.rpartition(".")[2] for target in self.targets)
        return self.is_low_rank and linear.takes_adapters and (not self.targets or linear.name in names)

    def parameters(self, model: Architecture) -> int:
        """Counts the adapter's parameters: exactly for LoRA, and roughly for the other, tiny methods."""
        if self.is_low_rank:
            return sum(
                count
                * (self.rank * (linear.inputs + linear.outputs) + linear.outputs * (self.method == "dora"))
                for count, linear in model.linears()
                if self.adapts(linear)
            )
        per_layer = {
            "bottleneck": 4 * self.rank * model.hidden,
            "ia3": 5 * model.hidden,
            "prefix_tuning": self.virtual_tokens * model.cached,
        }
        return model.layers * per_layer.get(self.method, 0) or self.virtual_tokens * model.hidden


@dataclass(frozen=True)
class Sampler:
    """Describes the sampling that GRPO and PPO do between two updates."""

    sequences: int
    """A device generates this many at once."""
    new_tokens: int
    reward_model: Architecture | None = None
    is_detached: bool = False
    """If true, other devices than the trainers' sample and score."""
    offloads: bool = False


@dataclass(frozen=True)
class Load:
    model: Architecture
    rows: int
    """One pass has this many sequences."""
    width: int
    precision: int = 2
    """A value has this many bytes in the arithmetic."""
    strategy: str = "ddp"
    ranks: int = 1
    """Counts the ranks that compute on different tokens."""
    shard_degree: int = 1
    tensor_degree: int = 1
    context_degree: int = 1
    """This many ranks split a sequence, and `width` is one's part of it."""
    expert_degree: int = 1
    accumulates: bool = False
    checkpointing: bool = False
    selective: bool = False
    """A block keeps the results of its products and of attention, and recomputes the rest."""
    chunked_loss: bool = False
    adapter: Adapter | None = None
    optimizer: str = "adamw"
    attention: str | None = None
    skips_documents: bool = False
    """Attention is told where each example of a row begins, and needs no mask."""
    on_gpu: bool = True
    objective: Objective = "tokens"
    has_reference: bool = False
    sampler: Sampler | None = None

    @property
    def tokens(self) -> int:
        return self.rows * self.width

    @property
    def zero_stage(self) -> int:
        return int(self.strategy[-1]) if self.strategy.startswith("zero") else 0

    @property
    def casts_weights(self) -> bool:
        """Returns whether the weights are fp32, and autocast makes a narrower copy of each as it is used."""
        return self.strategy == "ddp" and self.precision < 4 and self.adapter is None

    @property
    def stream_precision(self) -> int:
        """Returns the bytes of a value in the residual stream, which follows the embedding's type."""
        return 4 if self.casts_weights else self.precision
