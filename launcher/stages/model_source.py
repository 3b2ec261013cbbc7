"""Decides which model a stage works on: the user's, or the nearest earlier model or adapter."""

from dataclasses import replace

from launcher.plan import Artifact, Job
from launcher.settings.model_source import MODEL_KEY, ModelSource
from launcher.settings.training import PROMPT_METHODS, TrainingSettings
from launcher.stages.base import Context, Need
from launcher.stages.model_configs import ModelConfig
from validations.errors import ConfigError, Fault

MODEL_OR_ADAPTER = (Artifact.MODEL, Artifact.ADAPTER)
TOKENIZER_PACKAGES = ("sentencepiece", "protobuf")
"""Some models, such as mT5, come with no tokenizer that transformers can read by itself."""
MODEL_PACKAGES = ("torch", "transformers", "accelerate", "peft", "bitsandbytes", *TOKENIZER_PACKAGES)

_UNMERGEABLE = (*PROMPT_METHODS, "bottleneck")


def kernel_packages(config: ModelConfig) -> tuple[str, ...]:
    """Returns what a model may need on a GPU. Without ninja, transformers runs RWKV as a loop in Python."""
    return ("ninja",) if config.fields is None or config.fields.get("model_type") == "rwkv" else ()


def model_needs(
    model: ModelSource, kinds: tuple[Artifact, ...] = MODEL_OR_ADAPTER, folder: str = "output"
) -> tuple[Need, ...]:
    return () if model.hf_model_name_or_path else (Need("model", kinds, MODEL_KEY, folder=folder),)


def with_hub_token(job: Job, model: ModelSource, *, needed: bool = False) -> Job:
    """Passes `HF_TOKEN` on, if there is one, where the model or its base may come from the hub."""
    kinds = {taken.name: taken.kind for taken in job.inputs}
    lacks_base = kinds.get("model") in (Artifact.ADAPTER, Artifact.REWARD_MODEL) and "base_model" not in kinds
    if needed or lacks_base or model.hf_model_name_or_path or model.base_model_name_or_path:
        return replace(job, optional_secrets=(*job.optional_secrets, "HF_TOKEN"))
    return job


def require_mergeable(job: Job, context: Context, cure: str) -> None:
    """Refuses a job that would have to merge a learned prompt or a bottleneck into a model's weights."""
    makers = {stage.context.name: stage.settings for stage in context.earlier}
    for taken in (taken for taken in job.inputs if taken.name == "model"):
        maker = makers[taken.stage]
        if isinstance(maker, TrainingSettings) and maker.model.peft.peft_type in _UNMERGEABLE:
            problem = (
                f"would take the adapter of {taken.stage}, which cannot be merged into a model's weights"
            )
            raise ConfigError([Fault(f"{context.key}.{MODEL_KEY}", problem, cure)])
