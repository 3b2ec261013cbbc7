"""Defines the stage `export`, which writes a Hugging Face folder with a model card, and ONNX."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from launcher.plan import Artifact, Job
from launcher.settings.export import ExportSettings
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


class Export(Stage[ExportSettings]):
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
