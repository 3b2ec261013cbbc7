"""What to settle before torch and its kin are imported."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from launcher.settings.training import TrainingSettings


def hide_unused_deepspeed(settings: TrainingSettings) -> None:
    """accelerate imports it wherever it is installed, which costs every start seconds."""
    if not settings.model.uses_deepspeed:
        sys.modules.setdefault("deepspeed", None)  # type: ignore[arg-type]


@contextmanager
def gc_paused() -> Iterator[None]:
    """The libraries make a million objects that live to the end. The collector would walk them again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
