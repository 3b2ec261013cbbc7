"""Decides which speed-ups a training step is to use. The plan, `fit` and the workload all ask here."""

from collections.abc import Iterator
from dataclasses import dataclass

from launcher.settings.training import TrainingSettings
from validations.errors import Fault

COMPILED = "compiled blocks"
SELECTIVE = "selective recomputation"
CHUNKED = "chunked loss"
FP8 = "FP8 products"
DEFERRED = "one reduction across groups a step"

_KEYS = {
    COMPILED: "trainer.compile",
    SELECTIVE: "model.activation_checkpointing",
    CHUNKED: "trainer.chunked_loss",
    FP8: "trainer.precision",
}


@dataclass(frozen=True)
class Choice:
    settings: TrainingSettings
    on_gpu: bool
    has_speedups: bool = True
    """Only pre-training and supervised tuning, on GPUs and CPUs, have speed-ups."""

    @property
    def names(self) -> list[str]:
        """Returns those that were asked for, and on a GPU the defaults that suit the other settings."""
        return [
            name
            for name, asked in self._asked.items()
            if (self.on_gpu if asked is None else asked) and not self._conflict(name)
        ]

    @property
    def recomputation(self) -> bool | str:
        """Returns `model.activation_checkpointing` with its default settled."""
        return (
            "selective"
            if SELECTIVE in self.names
            else self.settings.model.activation_checkpointing in (True, "auto")
        )

    @property
    def blocks_communicate(self) -> bool:
        """Returns whether ranks exchange tensors within a block, so that all must compile it or none."""
        model = self.settings.model
        return model.tensor_model_parallel_degree > 1 or model.context_parallel_degree > 1

    @property
    def needs_one_shape(self) -> str:
        """Names the setting, if any, under which blocks may be compiled only at the start."""
        if self.blocks_communicate:
            return "tensor or context parallelism"
        # Kernels for any shape are tuned to the first one that they meet, which differs after a resume.
        return "trainer.deterministic" if self.settings.trainer.deterministic else ""

    def defers_reduction(self, ranks: int, micro_batches: int) -> bool:
        """Returns whether a step has several batches on several groups of shards. It needs no key and no GPU."""
        sharding = ranks // self.settings.model.tensor_model_parallel_degree
        is_hybrid = 1 < (self.settings.model.shard_degree or sharding) < sharding
        return is_hybrid and micro_batches > 1 and not self._conflict(DEFERRED)

    def faults(self) -> Iterator[Fault]:
        for name, asked in self._asked.items():
            if asked and (conflict := self._conflict(name)):
                value = {SELECTIVE: "selective", FP8: "fp8"}.get(name, True)
                yield Fault(_KEYS[name], f"does not work {conflict}", "Remove one of the two", value)

    @property
    def _asked(self) -> dict[str, bool | None]:
        trainer, recomputes = self.settings.trainer, self.settings.model.activation_checkpointing
        return {
            CHUNKED: trainer.chunked_loss,
            SELECTIVE: None if recomputes is None else recomputes == "selective",
            FP8: trainer.precision == "fp8",
            COMPILED: trainer.compile,
        }

    def _conflict(self, name: str) -> str | None:
        trainer, model = self.settings.trainer, self.settings.model
        arguments = ["torch_compile", "torch_compile_backend", "torch_compile_mode"]
        if name == SELECTIVE:
            arguments += ["activation_checkpointing", "gradient_checkpointing"]
        if not self.has_speedups:
            return "in this kind of stage"
        if model.uses_deepspeed:
            return f"with model.strategy={model.strategy}"
        # A block then reads back how many tokens each expert gets, and gathers its experts midway.
        if name in (COMPILED, FP8) and model.expert_model_parallel_degree > 1:
            return "with expert parallelism"
        # Splitting a linear layer and narrowing it both replace its forward pass.
        if name == FP8 and model.tensor_model_parallel_degree > 1:
            return "with tensor parallelism"
        if given := [argument for argument in arguments if trainer.args.get(argument)]:
            return f"with trainer.args.{given[0]}"
        method = model.peft.peft_type or ""
        # A learned prefix lives in the cache, which each block writes to.
        if method == "prefix_tuning" and name in (SELECTIVE, COMPILED):
            return "with a learned prefix"
        if method.startswith("qlora") and name == FP8:
            return "with quantised weights"
        if name == COMPILED and self.needs_one_shape and not model.tokens_per_step:
            return f"with {self.needs_one_shape}, unless model.tokens_per_step gives all batches one shape"
        return None
