"""Computes causal attention within each of the documents that lie end to end, and none between them.

Tensors are (tokens, heads, values). `starts` lists where each document begins, then the total, which may repeat.
A document may have fewer queries than keys: its queries are then those of its last tokens.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Documents:
    query_starts: Tensor
    key_starts: Tensor
    longest: int
    """No document is longer. It is the same in every pass, so that nothing is compiled again."""


def attend(
    query: Tensor, key: Tensor, value: Tensor, documents: Documents, scale: float | None, window: int | None
) -> Tensor:
    """With a `window`, a token sees only that many, itself included."""
    kernel = in_one_kernel if query.is_cuda else _in_a_loop
    return kernel(query, key, value, documents, scale, window)


def in_one_kernel(
    query: Tensor, key: Tensor, value: Tensor, documents: Documents, scale: float | None, window: int | None
) -> Tensor:
    """Needs a GPU, or fake tensors."""
    from torch.nn.attention.varlen import varlen_attn

    starts, longest = (documents.query_starts, documents.key_starts), documents.longest
    found: Tensor = varlen_attn(
        *(query, key, value, *starts, longest, longest),
        scale=scale,
        window_size=(window - 1 if window else -1, 0),
        enable_gqa=query.shape[1] != key.shape[1],
    )
    return found


def _in_a_loop(
    query: Tensor, key: Tensor, value: Tensor, documents: Documents, scale: float | None, window: int | None
) -> Tensor:
    loop: Any = _opaque if torch.compiler.is_compiling() else _one_by_one
    found: Tensor = loop(query, key, value, documents.query_starts, documents.key_starts, scale, window)
    return found


def _one_by_one(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    scale: float | None,
    window: int | None,
) -> Tensor:
    queries, keys = (starts.diff().tolist() for starts in (query_starts, key_starts))
    used = [count > 0 for count in keys]
    queries, keys = list(itertools.compress(queries, used)), list(itertools.compress(keys, used))
    # One split has one backward pass, whereas each slice would fill a gradient of the whole size.
    pieces = zip(query.split(queries), key.split(keys), value.split(keys), strict=True)
    return torch.cat([_one_document(*piece, scale, window) for piece in pieces if len(piece[0])])


def _one_document(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
) -> Tensor:
    mask, earlier = None, len(key) - len(query)
    if earlier or (window and window < len(key)):
        mask = query.new_ones(len(query), len(key), dtype=torch.bool).tril(earlier)
        mask = mask.triu(earlier - window + 1) if window else mask
    found = torch.nn.functional.scaled_dot_product_attention(
        *(part.transpose(0, 1)[None] for part in (query, key, value)),
        attn_mask=mask,
        is_causal=mask is None,
        scale=scale,
        enable_gqa=query.shape[1] != key.shape[1],
    )
    return found[0].transpose(0, 1)


# The compiler sees the loop as one operator of fixed shapes, so other lengths are no other graph.
_opaque = torch.library.custom_op("recipe_launcher::document_attention", _one_by_one, mutates_args=())


@_opaque.register_fake
def _output_shape(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
    return query.new_empty(*query.shape[:2], value.shape[2])


@torch.library.custom_op("recipe_launcher::document_attention_backward", mutates_args=())
def _gradients(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    scale: float | None,
    window: int | None,
) -> list[Tensor]:
    def forward(*parts: Tensor) -> Tensor:
        return _one_by_one(parts[0], parts[1], parts[2], query_starts, key_starts, scale, window)

    return [part.contiguous() for part in torch.func.vjp(forward, query, key, value)[1](gradient)]


@_gradients.register_fake
def _gradient_shapes(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> list[Tensor]:
    return [part.new_empty(part.shape) for part in (query, key, value)]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return (*_gradients(gradient, *ctx.saved_tensors, *ctx.options), None, None, None, None)


_opaque.register_autograd(_backward, setup_context=_keep)
