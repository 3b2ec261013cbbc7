"""Refuses the speed-ups that a training stage cannot have, and tells the plan which are on."""

from collections.abc import Iterator

from launcher.hardware import cuda
from launcher.settings.speedups import CHUNKED, COMPILED, DEFERRED, FP8
from launcher.stages.training.sized import SizedStage
from validations.errors import Fault


def check(stage: SizedStage) -> Iterator[Fault]:
    """Yields faults whose keys are relative to the stage."""
    trainer, instance = stage.settings.trainer, stage.context.instance
    yield from stage.speedups.faults()
    if trainer.precision == "fp8" and (not stage.on_gpu or cuda.lacks_fp8(instance)):
        device = f"the {instance.device_name}" if stage.on_gpu else "a CPU"
        cure = "Use bf16, or a GPU such as the H100, B200, L4 or L40S"
        yield Fault("trainer.precision", f"{device} has no FP8", cure, "fp8")
    if trainer.chunked_loss and not _may_be_causal(stage):
        yield Fault("trainer.chunked_loss", "is for causal language models", "Remove it", True)


def notes(stage: SizedStage) -> Iterator[str]:
    choice, ranks = stage.speedups, stage.layout.data_parallel
    names = [name for name in choice.names if name != CHUNKED or _may_be_causal(stage)]
    if choice.defers_reduction(stage.layout.processes, stage.global_batch // (ranks * stage.micro_batch)):
        names.append(DEFERRED)
    if names:
        yield f"Speed-ups, each tried on the model at the start: {', '.join(names)}."
    if FP8 in names and COMPILED not in names:
        yield "Without compiled blocks, FP8 is slower than bf16."
    if stage.layout.processes_per_node % stage.layout.context_degree and stage.on_gpu:
        yield "A group of context_parallel_degree ranks spans nodes, so every attention layer waits for the network."


def _may_be_causal(stage: SizedStage) -> bool:
    architecture = stage.model_config.read_if_known()
    return architecture is None or architecture.is_causal
