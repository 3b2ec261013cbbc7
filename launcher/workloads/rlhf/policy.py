"""Loads the causal model that a stage starts from, and the frozen copy that divergence is measured against."""

from typing import Any

from launcher.workloads import models
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.training.session import Session
from launcher.workloads.training.starting_model import StartingModel


def find_start(session: Session) -> tuple[StartingModel, Any]:
    """Returns the starting model, which must be causal, and its tokenizer."""
    start = StartingModel.find(session)
    if start.kind is not models.Kind.CAUSAL:
        raise WorkloadError(
            f"{start.source} is a {start.kind} model, but this stage needs a causal one. "
            "Name one in model.hf_model_name_or_path."
        )
    return start, start.tokenizer


def load_like(start: StartingModel, auto_class: Any = None, config: Any = None, **options: Any) -> Any:
    """Loads the starting weights once more."""
    settings = start.settings
    return models.load_weights(
        str(start.source),
        config or start.config,
        auto_class,
        new_head=auto_class is not None,
        **start.hub_options,
        attn_implementation=settings.attn_implementation,
        **options,
    )


def load_reference(start: StartingModel) -> Any | None:
    """Loads the frozen reference, or returns None if the policy with its adapter off can serve. All ranks call it.

    Turning it off changes which weights need gradients, which a sharded model does not follow.
    """
    strategy = start.session.strategy
    if start.settings.peft.peft_type and not strategy.owns_gradients:
        return None
    options = strategy.load_options() if strategy.owns_gradients else {"dtype": strategy.compute_dtype}
    return strategy.build(lambda: load_like(start, **options).requires_grad_(False).eval())
