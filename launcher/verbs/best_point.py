"""Picks the point of a sweep that did best on its held-out figure."""

from launcher.runs.run import Run
from launcher.runs.sweep import Sweep


def best_point(sweep: Sweep) -> tuple[Run, str]:
    """Returns that point's run, and words that say why, such as `the best of 4 by eval_loss, 5.21`."""
    raise NotImplementedError
