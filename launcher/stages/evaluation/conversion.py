"""Defines the stages that write a model in another form: `conversion` and `export`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from launcher.plan import Artifact, Job
from launcher.settings.export import ConversionSettings, ExportSettings
from launcher.stages import commands
from launcher.stages.base import Need, Stage
from launcher.stages.model_source import (
    MODEL_OR_ADAPTER,
    MODEL_PACKAGES,
    model_needs,
    require_mergeable,
    with_hub_token,
)
from validations.errors import Fault


class Conversion(Stage[ConversionSettings]):
    """Makes one model of a checkpoint, an adapter or shards, or shards a model."""

    settings_model = ConversionSettings
    cpu_only = True

    def takes(self) -> Sequence[Need]:
        kinds = MODEL_OR_ADAPTER if self.settings.merge_adapter else (Artifact.ADAPTER,)
        folder = "output" if self.settings.take == "output" else "checkpoints"
        return model_needs(self.settings.model, kinds, folder)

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
            cure = f"Set {self.context.key}.merge_adapter=false, or convert before that stage"
            require_mergeable(base, self.context, cure)
        return replace(
            with_hub_token(base, self.settings.model),
            command=commands.python(commands.workload("conversion")),
            packages=MODEL_PACKAGES,
        )


class Export(Stage[ExportSettings]):
    """Writes a Hugging Face folder with a model card, and ONNX."""

    settings_model = ExportSettings
    cpu_only = True

    def takes(self) -> Sequence[Need]:
        has_model = any(map(self.context.maker_of, MODEL_OR_ADAPTER))
        is_reward = not has_model and self.context.maker_of(Artifact.REWARD_MODEL)
        return model_needs(self.settings.model, (Artifact.REWARD_MODEL,) if is_reward else MODEL_OR_ADAPTER)

    def makes(self) -> Sequence[Artifact]:
        is_reward = any(need.kinds == (Artifact.REWARD_MODEL,) for need in self.takes())
        kind = Artifact.REWARD_MODEL if is_reward else Artifact.MODEL
        return (kind,) if "huggingface" in self.settings.formats else ()

    def check(self) -> Iterable[Fault]:
        if not self.settings.formats:
            yield self.fault("formats", "there is nothing to write", "Name huggingface, onnx or both", [])

    def job(self, base: Job) -> Job:
        cure = "Export before that stage; its own output/ is the adapter to serve"
        require_mergeable(base, self.context, cure)
        for_onnx = ("onnx", "onnxscript", "onnxruntime") if "onnx" in self.settings.formats else ()
        command = commands.python(commands.workload("export"))
        return replace(
            with_hub_token(base, self.settings.model), command=command, packages=(*MODEL_PACKAGES, *for_onnx)
        )
