"""Describes the tensors of a model, as far as their sizes decide its parameter count and its memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

_WIDEST_FLASH_HEAD = 256


@dataclass(frozen=True)
class Linear:
    name: str
    """This is the name that `target_modules` uses."""
    inputs: int
    outputs: int
    bias: bool = False
    takes_adapters: bool = True

    @property
    def size(self) -> int:
        return (self.inputs + self.bias) * self.outputs


@dataclass(frozen=True)
class Recurrence:
    """Describes linear attention or a state-space layer, which sums a sequence up in a state of fixed size."""

    state: int
    """A sequence has this many values in fp32 while it is generated."""
    kept: float
    """It keeps this many values a token in fp32 for the backward pass."""
    kept_mixed: float
    """Under autocast, what it keeps takes the room of this many."""
    products: float
    """The forward pass multiplies and adds this many times a token."""


@dataclass(frozen=True)
class Sublayer:
    """Describes a mixer of tokens or a feed-forward network. Its last linear layer writes to the residual stream."""

    linears: tuple[Linear, ...]
    kept: float = 0
    """Its inner functions keep this many values a token for the backward pass, in the arithmetic's precision."""
    heads: int = 0
    """Counts the heads of softmax attention."""
    cached: int = 0
    """It keeps this many values of each token while it generates."""
    window: int = 0
    """If set, it keeps those of only this many tokens."""
    queries: int = 0
    """Counts a token's values in the queries of latent attention, which may differ from those in its result."""
    recurrence: Recurrence | None = None

    @property
    def attended(self) -> int:
        """Returns the values of a token's query and of its result, which both take a product with each token."""
        result = self.linears[-1].inputs
        return (self.queries or result) + result if self.heads else 0


@dataclass(frozen=True)
class Experts:
    count: int
    active: int
    width: int
    size: int
    """Counts the parameters of all experts and the router. They are no linear layers, and are never quantised."""
    inputs: int
    """An expert takes and returns this many values."""
    kept: int = 3
    """Its inner functions keep this many times its width for the backward pass."""
    runs_all: bool = False
    """If true, a token passes through the experts that were not chosen too."""

    @property
    def computed(self) -> int:
        return self.count if self.runs_all else self.active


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
    spaces_experts: bool = False
    """No two blocks with experts follow each other."""
    makes_masks: bool = False
    """Its blocks make attention masks of their own."""
    per_layer_embedding: int = 0
    """Counts the parameters of a table that gives each block an input of its own."""
    per_layer_projection: Linear | None = None
    """It adds the token's embedding to those inputs."""
    towers: int = 0
    """Counts the parameters for images and sound. They are loaded and saved, but neither run nor trained."""
    rough: str = ""
    """If the model's type has no formula, this says what the sizes rest on."""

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
        is_other = is_own or self.makes_masks or self.is_recurrent
        return self.is_causal and self.suits_flash_attention and not is_other

    @property
    def suits_flash_attention(self) -> bool:
        """Returns whether every head has as many values in its result as in its query, and few enough."""
        results = ((one, one.linears[-1].inputs) for _, one in self.sublayers() if one.heads)
        return all(
            one.queries in (0, width) and width <= _WIDEST_FLASH_HEAD * one.heads for one, width in results
        )

    @property
    def is_recurrent(self) -> bool:
        return any(sublayer.recurrence for _, sublayer in self.sublayers())

    @property
    def cached(self) -> int:
        """Returns the values of each token that a block keeps on average while it generates, without windows."""
        return -(-sum(count * sublayer.cached for count, sublayer in self.sublayers()) // self.layers)

    def cache_bytes(self, width: int, precision: int) -> int:
        """Returns what a sequence of this width keeps while it is generated: keys, values and recurrent states."""
        return sum(
            count * precision * one.cached * min(width, one.window or width)
            + count * 4 * (one.recurrence.state if one.recurrence else 0)
            for count, one in self.sublayers()
        )

    @property
    def layers(self) -> int:
        return sum(block.repeats for block in self.blocks)

    @property
    def outside_blocks(self) -> int:
        """Returns the language model's parameters that lie in no block."""
        per_layer = self.per_layer_embedding + (
            self.per_layer_projection.size if self.per_layer_projection else 0
        )
        return self.embedding * (1 if self.tied else 2) + per_layer + self.other

    @cached_property
    def language_parameters(self) -> int:
        """Returns the parameters of the language model and its head, which full tuning trains."""
        return self.outside_blocks + sum(block.repeats * block.size for block in self.blocks)

    @property
    def parameters(self) -> int:
        """Returns the number of parameters, as transformers counts them for this config."""
        return self.language_parameters + self.towers

    def sublayers(self) -> Iterator[tuple[int, Sublayer]]:
        """Yields the sublayers of the blocks, each with the number of its copies."""
        return ((block.repeats, sublayer) for block in self.blocks for sublayer in block.sublayers)

    def linears(self) -> Iterator[tuple[int, Linear]]:
        """Yields the language model's linear layers but its head, each with the number of its copies."""
        yield from ((block.repeats, linear) for block in self.blocks for linear in block.linears)
        if self.per_layer_projection:
            yield 1, self.per_layer_projection
