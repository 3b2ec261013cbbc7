"""Describes the tensors of a model, as far as their sizes decide its parameter count and its memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal


@dataclass(frozen=True)
class Linear:
    name: str
    """This is the name that `target_modules` uses."""
    inputs: int
    outputs: int
    bias: bool = False

    @property
    def size(self) -> int:
        return (self.inputs + self.bias) * self.outputs


@dataclass(frozen=True)
class Sublayer:
    """Describes attention or a feed-forward network. Its last linear layer writes to the residual stream."""

    linears: tuple[Linear, ...]
    kept: float = 0
    """Its inner functions keep this many values a token for the backward pass, in the arithmetic's precision."""
    heads: int = 0
    """Counts the heads of softmax attention."""


@dataclass(frozen=True)
class Experts:
    count: int
    active: int
    width: int
    size: int
    """Counts the parameters of all experts and the router. They are no linear layers, and are never quantised."""


@dataclass(frozen=True)
class Block:
    repeats: int
    sublayers: tuple[Sublayer, ...]
    norms: int
    """Counts the norms over the residual stream."""
    other: int
    """Counts the parameters of norms and the like."""
    experts: Experts | None = None
    head_norms: int = 0
    """Counts the values a token that the norms of queries and keys see."""

    @cached_property
    def linears(self) -> tuple[Linear, ...]:
        return tuple(linear for sublayer in self.sublayers for linear in sublayer.linears)

    @cached_property
    def linear_size(self) -> int:
        return sum(linear.size for linear in self.linears)

    @cached_property
    def size(self) -> int:
        return self.linear_size + self.other + (self.experts.size if self.experts else 0)


@dataclass(frozen=True)
class Architecture:
    model_type: str
    vocabulary: int
    hidden: int
    blocks: tuple[Block, ...]
    tied: bool
    other: int
    """Counts the parameters outside the blocks, the embedding and the head."""
    positions: int | None = None
    cached: int = 0
    """One block keeps this many values of each token while it generates."""
    norm: Literal["layer", "rms", "gemma"] = "rms"
    """RMS norms compute in fp32; Gemma's applies its weight in fp32 too."""
    eager_scores: int = 0
    """Without fused attention, the model keeps this many copies of the scores besides their softmax."""
    attention_dropout: bool = False
    residual_dropout: bool = False
    caps_logits: bool = False
    has_encoder: bool = False
    stored_head: bool = False
    """The config ties the head, but the published weights hold one of their own, which loading keeps."""

    @property
    def embedding(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def is_causal(self) -> bool:
        return not self.has_encoder and self.model_type != "bert"

    @property
    def can_skip_documents(self) -> bool:
        """Returns whether its attention is the plain kind that a kernel for rows of documents can replace."""
        is_own = self.eager_scores or self.attention_dropout or self.model_type in ("falcon", "rwkv")
        return self.is_causal and not is_own

    @property
    def layers(self) -> int:
        return sum(block.repeats for block in self.blocks)

    @property
    def outside_blocks(self) -> int:
        return self.embedding * (1 if self.tied else 2) + self.other

    @cached_property
    def parameters(self) -> int:
        """Returns the number of parameters, as transformers counts them for this config."""
        return self.outside_blocks + sum(block.repeats * block.size for block in self.blocks)

    def linears(self) -> Iterator[tuple[int, Linear]]:
        """Yields the linear layers of the blocks, each with the number of its copies."""
        return ((block.repeats, linear) for block in self.blocks for linear in block.linears)
