"""Ranks a stage's figures by how well they show its quality. A held-out figure goes before that of training."""

from collections.abc import Collection

BOOKKEEPING = frozenset({"step", "total_steps", "time", "attempt", "epoch", "seconds_left"})
EFFICIENCY = frozenset({"mfu", "peak_memory_gib", "data_wait_share", "checkpoint_share"})
"""These figures say how well the hardware is used, and are no results."""
REWARDS = ("eval_reward", "reward")
HEADLINE = (*REWARDS, "eval_accuracy", "eval_loss", "loss")


def rank(name: str, beside: Collection[str]) -> int:
    """Returns the figure's place in `HEADLINE`, or the place after the last. `beside` names all of its stage's."""
    # Training on preferences logs a reward too, which only measures the distance from the reference.
    if name not in HEADLINE or (name in REWARDS and ("margin" in beside or "eval_margin" in beside)):
        return len(HEADLINE)
    return HEADLINE.index(name)


def figure_text(value: float | None) -> str:
    """Returns a count whole, and a measure to four digits."""
    if value is None:
        return "not finite"
    return f"{value:.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"
