"""Defines the settings that name the model of an evaluation, a conversion or an export."""

from typing import Literal

from pydantic import Field

from launcher.settings.base import StageSettings
from validations.secrets import HubToken
from validations.types import Line, Location, Settings

MODEL_KEY = "model.hf_model_name_or_path"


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


class RewritingSettings(StageSettings):
    min_kept_share: float = Field(0.9, ge=0, le=1)
    """The stage fails if its result keeps less than this share of the change that tuning made."""
