"""Which of a stage's figures tell best how well it did. A held-out figure goes before its twin from training."""

from collections.abc import Collection

BOOKKEEPING = frozenset({"step", "total_steps", "time", "attempt", "epoch"})
REWARDS = ("eval_reward", "reward")
HIGHER_IS_BETTER = (*REWARDS, "eval_accuracy")
HEADLINE = (*HIGHER_IS_BETTER, "eval_loss", "loss")


def rank(name: str, beside: Collection[str]) -> int:
    """The figure's place in `HEADLINE`, or the place after the last. `beside` has all names of its stage."""
    # Training on preferences logs a reward too, which only measures the distance from the reference.
    if name not in HEADLINE or (name in REWARDS and ("margin" in beside or "eval_margin" in beside)):
        return len(HEADLINE)
    return HEADLINE.index(name)
