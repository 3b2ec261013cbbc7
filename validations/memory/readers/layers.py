"""Describes the sublayers that many model types share."""

from validations.memory.architecture import Experts, Linear, Sublayer


def attention(
    hidden: int, heads: int, key_heads: int, head_dim: int, *, bias: bool = False, last_bias: bool = False
) -> Sublayer:
    queries, keys = heads * head_dim, key_heads * head_dim
    widths = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
    into = (Linear(name, hidden, width, bias) for name, width in widths.items())
    return Sublayer((*into, Linear("o_proj", queries, hidden, last_bias)), heads=heads, cached=2 * keys)


def gated_network(hidden: int, inner: int, *, bias: bool = False) -> Sublayer:
    into = (Linear(name, hidden, inner, bias) for name in ("gate_proj", "up_proj"))
    return Sublayer((*into, Linear("down_proj", inner, hidden, bias)), kept=3 * inner)


def squared_relu_network(hidden: int, inner: int, *, bias: bool) -> Sublayer:
    return Sublayer(pair("up_proj", "down_proj", hidden, inner, inner, bias), kept=inner)


def pair(first: str, second: str, hidden: int, inner: int, back: int, bias: bool) -> tuple[Linear, Linear]:
    return Linear(first, hidden, inner, bias), Linear(second, back, hidden, bias)


def gated_experts(hidden: int, count: int, active: int, width: int) -> Experts:
    return Experts(count, active, width, count * (3 * width + 1) * hidden, hidden)
