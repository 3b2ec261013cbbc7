"""Defines the stages that write a model in another form: `conversion` and `export`."""

import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from launcher.plan import Artifact, Job
from launcher.settings import gguf_rules, onnx_rules
from launcher.settings.export import ConversionSettings, ExportSettings, GgufSettings
from launcher.stages import commands
from launcher.stages.base import Need, Stage
from launcher.stages.data_flow import taken_by
from launcher.stages.model_configs import ModelConfig, config_of
from launcher.stages.model_source import (
    MODEL_OR_ADAPTER,
    MODEL_PACKAGES,
    model_needs,
    require_mergeable,
    with_hub_token,
)
from launcher.stages.training.stage import Training
from validations.errors import Fault
from validations.memory import host

_PACKAGES = {"onnx": ("onnx", "onnxscript", "onnxruntime"), "gguf": ("gguf",)}
_CONVERTERS_PACKAGES = ("sentencepiece", "protobuf")


class Conversion(Stage[ConversionSettings]):
    """Makes one model of a checkpoint, an adapter or shards, or shards a model."""

    uses_hub_cache = True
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

    def host_need(self) -> host.HostNeed | None:
        model = ModelConfig(_known_config(self)).read_if_known()
        if model is None:
            return None
        need, maker = host.of_rewriting(model, ["huggingface"]), _maker(self)
        # Where nodes share no disk, all checkpoints of the earlier stage are brought here.
        theirs = (
            maker.host_need()
            if maker and self.settings.take == "checkpoint" and not any(maker.check())
            else None
        )
        return replace(need, disk=need.disk + theirs.disk) if theirs else need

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
    """Writes a Hugging Face folder with a model card, ONNX and GGUF, and uploads them to the hub."""

    uses_hub_cache = True
    settings_model = ExportSettings
    cpu_only = True

    def reads_results_of(self) -> Sequence[str]:
        """The model card shows what they measured."""
        return [
            one.context.name for one in self.context.earlier if hasattr(one.settings, "compare_with_base")
        ]

    def takes(self) -> Sequence[Need]:
        has_model = any(map(self.context.maker_of, MODEL_OR_ADAPTER))
        is_reward = not has_model and self.context.maker_of(Artifact.REWARD_MODEL)
        return model_needs(self.settings.model, (Artifact.REWARD_MODEL,) if is_reward else MODEL_OR_ADAPTER)

    def makes(self) -> Sequence[Artifact]:
        is_reward = any(need.kinds == (Artifact.REWARD_MODEL,) for need in self.takes())
        kind = Artifact.REWARD_MODEL if is_reward else Artifact.MODEL
        return (kind,) if "huggingface" in self.settings.formats else ()

    def check(self) -> Iterable[Fault]:
        settings, key = self.settings, self.context.key
        if not settings.formats:
            yield self.fault("formats", "there is nothing to write", "Name huggingface, onnx or gguf", [])
        if not settings.hub_private_repo and not settings.push_to_hub:
            cure = f"Set {key}.push_to_hub=owner/name"
            yield self.fault("hub_private_repo", "nothing is uploaded", cure, False)
        if "onnx" in settings.formats and (
            problem := onnx_rules.problem_with(_known_config(self).get("model_type"))
        ):
            yield Fault(f"{key}.formats", problem, f"Take onnx out of {key}.formats")
        if "gguf" in settings.formats:
            yield from self._check_gguf()
        elif settings.gguf != GgufSettings():
            yield Fault(f"{key}.gguf", "applies only to the format gguf", f"Add gguf to {key}.formats")

    def _check_gguf(self) -> Iterable[Fault]:
        gguf, key = self.settings.gguf, self.context.key
        if found := gguf_rules.problem_with(_known_config(self), gguf, key):
            yield Fault(f"{key}.formats", *found)
        if not (self.context.single_machine and self.context.sees_these_files):
            return
        if gguf.converter and not os.path.isfile(gguf.converter):
            cure = "Name convert_hf_to_gguf.py in a checkout of llama.cpp"
            yield self.fault("gguf.converter", "is not a file", cure, gguf.converter)
        if gguf_rules.needs_quantize_program(gguf) and not shutil.which(gguf.quantize_program):
            problem = f"needs {gguf.quantize_program}, which is not installed"
            cure = gguf_rules.without_quantize_program(key)
            yield self.fault("gguf.quantization", problem, cure, gguf.quantization)

    def host_need(self) -> host.HostNeed | None:
        model, gguf = ModelConfig(_known_config(self)).read_if_known(), self.settings.gguf
        runs_programs = bool(gguf.converter) or gguf_rules.needs_quantize_program(gguf)
        return host.of_rewriting(model, self.settings.formats, runs_programs=runs_programs) if model else None

    def job(self, base: Job) -> Job:
        settings = self.settings
        cure = "Export before that stage; its own output/ is the adapter to serve"
        require_mergeable(base, self.context, cure)
        packages = [package for name in settings.formats for package in _PACKAGES.get(name, ())]
        if settings.gguf.converter:
            packages += _CONVERTERS_PACKAGES
        job = replace(
            with_hub_token(base, settings.model),
            command=commands.python(commands.workload("export")),
            packages=(*MODEL_PACKAGES, *packages),
        )
        if not settings.push_to_hub:
            return job
        visibility = "private" if settings.hub_private_repo else "public"
        note = f"Uploads to the {visibility} repository {settings.push_to_hub}, with an HF_TOKEN that may write there."
        return replace(job, secrets=(*job.secrets, "HF_TOKEN"), notes=(*job.notes, note))


def _maker(stage: Conversion | Export) -> Stage[Any] | None:
    taken = taken_by(stage, "model")
    return next((one for one in stage.context.earlier if taken and one.context.name == taken.stage), None)


def _known_config(stage: Conversion | Export) -> Mapping[str, Any]:
    """Returns what is known before the run of the config.json of the model that the stage takes."""
    source = stage.settings.model
    if source.hf_model_name_or_path:
        return config_of(source.hf_model_name_or_path, source.revision, stage.context).fields or {}
    if (taken := taken_by(stage, "model")) is None:
        return {}
    if taken.kind is Artifact.REWARD_MODEL:
        return {"architectures": ["ForSequenceClassification"]}
    maker = _maker(stage)
    if isinstance(maker, Conversion | Export):
        return _known_config(maker)
    fields = maker.model_config.fields if isinstance(maker, Training) else None
    # Training chooses the head, whatever its starting model had.
    return {name: value for name, value in (fields or {}).items() if name != "architectures"}
