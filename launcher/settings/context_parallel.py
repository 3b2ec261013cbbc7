"""Refuses context parallelism where it cannot work. The faults' keys are relative to the stage."""

from collections.abc import Iterator

from launcher.settings.training import TrainingSettings
from validations.errors import Fault
from validations.memory.architecture import Architecture
from validations.parallelism import Layout, divisors, nearest

_KEY = "model.context_parallel_degree"


def check_context_degree(
    settings: TrainingSettings, layout: Layout, on_gpu: bool, architecture: Architecture | None, obstacle: str
) -> Iterator[Fault]:
    """`obstacle` says why the stage's examples cannot share a row, if that is so."""
    model, degree = settings.model, settings.model.context_parallel_degree
    if degree == 1:
        return
    if layout.processes % degree:
        problem = f"{degree} does not divide {layout.total} = {layout.processes}"
        yield Fault(_KEY, problem, f"Use {nearest(degree, divisors(layout.processes))}", degree)
    if obstacle:
        yield Fault(_KEY, obstacle, "Use 1", degree)
        return
    conflicts = {
        "model.tensor_model_parallel_degree": model.tensor_model_parallel_degree > 1,
        "model.data.packing=false": not model.data.packing,
        f"model.attn_implementation={model.attn_implementation}": model.attn_implementation
        not in (None, "sdpa"),
        "trainer.precision=fp32 on a GPU": on_gpu and settings.trainer.precision == "fp32",
    }
    for other in filter(conflicts.get, conflicts):
        yield Fault(_KEY, f"does not work together with {other}", "Use 1, or remove that", degree)
    if architecture and architecture.is_recurrent:
        yield Fault(_KEY, "splits only attention, and this model has recurrent layers too", "Use 1", degree)
    elif architecture and architecture.attention_dropout:
        cure = "Use 1, or set that dropout to 0 in model.config_overrides"
        yield Fault(_KEY, "cannot apply the model's dropout within attention", cure, degree)
    elif architecture and (
        architecture.makes_masks
        or (architecture.eager_scores and not model.attn_implementation)
        or (on_gpu and not architecture.suits_flash_attention)
    ):
        yield Fault(_KEY, "needs plain attention, and this model has a kind of its own", "Use 1", degree)
