"""What to settle before torch and its kin are imported."""

import sys

from launcher.stages.training_settings import TrainingSettings


def hide_unused_deepspeed(settings: TrainingSettings) -> None:
    """accelerate imports it wherever it is installed, which costs every start seconds."""
    if not settings.model.uses_deepspeed:
        sys.modules.setdefault("deepspeed", None)  # type: ignore[arg-type]
