"""Which model a stage works on: the user's, or the nearest earlier model or adapter."""

from dataclasses import replace
from typing import Literal

from pydantic import Field

from launcher.plan import Artifact, Job
from launcher.stages.base import Context, Need, StageSettings
from launcher.stages.training_settings import PROMPT_METHODS, TrainingSettings
from validations.errors import ConfigError, Fault
from validations.secrets import HubToken
from validations.types import Line, Location, Settings

MODEL_KEY = "model.hf_model_name_or_path"
MODEL_OR_ADAPTER = (Artifact.MODEL, Artifact.ADAPTER)
MODEL_PACKAGES = ("torch", "transformers", "accelerate", "peft", "bitsandbytes")

_UNMERGEABLE = (*PROMPT_METHODS, "bottleneck")


class ModelSource(Settings):
    hf_model_name_or_path: Location | None = None
    """A model or an adapter, as a folder or a hub name. Else the nearest earlier stage's."""
    base_model_name_or_path: Location | None = None
    """The model that it was trained from, where that has moved or is not recorded."""
    revision: Line | None = None
    """The branch, tag or commit of a hub model."""
    hf_access_token: HubToken = None
    """For a gated or private model. `HF_TOKEN` in the environment does the same."""
    trust_remote_code: bool = False
    """Let a model run the Python code that it brings."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Of the weights. `auto` is the stored one; a tuned model is written in the narrowest that keeps its tuning."""

    def needs(
        self, kinds: tuple[Artifact, ...] = MODEL_OR_ADAPTER, folder: str = "output"
    ) -> tuple[Need, ...]:
        return () if self.hf_model_name_or_path else (Need("model", kinds, MODEL_KEY, folder=folder),)


class RewritingSettings(StageSettings):
    min_kept_share: float = Field(0.9, ge=0, le=1)
    """The stage fails if its result keeps less than this share of the change that tuning made."""


def with_hub_token(job: Job, model: ModelSource, *, needed: bool = False) -> Job:
    """Pass `HF_TOKEN` on, if there is one, where the model or its base may come from the hub."""
    kinds = {taken.name: taken.kind for taken in job.inputs}
    lacks_base = kinds.get("model") in (Artifact.ADAPTER, Artifact.REWARD_MODEL) and "base_model" not in kinds
    if needed or lacks_base or model.hf_model_name_or_path or model.base_model_name_or_path:
        return replace(job, optional_secrets=tuple(dict.fromkeys((*job.optional_secrets, "HF_TOKEN"))))
    return job


def require_mergeable(job: Job, context: Context, cure: str) -> None:
    """Refuse a job that would have to merge a learned prompt or a bottleneck into a model's weights."""
    makers = {stage.context.name: stage.settings for stage in context.earlier}
    for taken in (taken for taken in job.inputs if taken.name == "model"):
        maker = makers[taken.stage]
        if isinstance(maker, TrainingSettings) and maker.model.peft.peft_type in _UNMERGEABLE:
            problem = (
                f"would take the adapter of {taken.stage}, which cannot be merged into a model's weights"
            )
            raise ConfigError([Fault(f"{context.key}.{MODEL_KEY}", problem, cure)])
