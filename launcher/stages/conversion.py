"""The stage `conversion`: a checkpoint, an adapter or shards to one model, or a model to shards."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal

from pydantic import PositiveInt

from launcher.plan import Artifact, Job
from launcher.stages import commands
from launcher.stages.base import Need, Stage
from launcher.stages.model_source import (
    MODEL_OR_ADAPTER,
    MODEL_PACKAGES,
    ModelSource,
    RewritingSettings,
    require_mergeable,
    with_hub_token,
)
from validations.errors import Fault


class ConversionSettings(RewritingSettings):
    model: ModelSource = ModelSource()
    """What to convert. A path may also be a checkpoint, a folder of them, or tensor-parallel shards."""
    take: Literal["output", "checkpoint"] = "output"
    """Of the earlier stage: its finished model, or its newest complete checkpoint."""
    merge_adapter: bool = True
    """Add an adapter into its base model's weights. Otherwise the result is an adapter."""
    tensor_parallel_size: PositiveInt = 1
    """Split the result into this many shards, one file a rank."""


class Conversion(Stage[ConversionSettings]):
    settings_model = ConversionSettings
    cpu_only = True

    def takes(self) -> Sequence[Need]:
        kinds = MODEL_OR_ADAPTER if self.settings.merge_adapter else (Artifact.ADAPTER,)
        return self.settings.model.needs(kinds, "output" if self.settings.take == "output" else "checkpoints")

    def makes(self) -> Sequence[Artifact]:
        if self.settings.tensor_parallel_size > 1:
            return ()
        return (Artifact.MODEL if self.settings.merge_adapter else Artifact.ADAPTER,)

    def check(self) -> Iterable[Fault]:
        if not self.settings.merge_adapter and (size := self.settings.tensor_parallel_size) > 1:
            cure = f"Set {self.context.key}.merge_adapter=true"
            yield self.fault("tensor_parallel_size", "an adapter alone cannot be split", cure, size)

    def job(self, base: Job) -> Job:
        if self.settings.merge_adapter:
            require_mergeable(
                base,
                self.context,
                f"Set {self.context.key}.merge_adapter=false, or convert before that stage",
            )
        return replace(
            with_hub_token(base, self.settings.model),
            command=commands.python(commands.workload("conversion")),
            packages=MODEL_PACKAGES,
        )
