"""Shortens the import of torch and its kin."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from launcher.settings.training import TrainingSettings
from validations.types import Settings


def hide_unused_deepspeed(settings: Settings | None = None) -> None:
    """Hides DeepSpeed unless it is used. accelerate imports it wherever it is installed, which costs seconds."""
    if not (isinstance(settings, TrainingSettings) and settings.model.uses_deepspeed):
        sys.modules.setdefault("deepspeed", None)  # type: ignore[arg-type]


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pauses garbage collection. The libraries make a million lasting objects, which it would walk again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
