"""Defines the settings of a recipe written for another trainer: the few keys that we read, and the recipe itself."""

import re
from typing import Any, Literal

from pydantic import Field, PositiveInt, model_serializer, model_validator

from launcher.settings.base import EXTERNAL_KEY, RunSettings, StageSettings
from launcher.settings.dotted import get, map_leaves
from validations.secret_forms import is_secret_key
from validations.secrets import Secret
from validations.types import Items, Line, Settings, spell, unspell

TrainerName = Literal["hyperpod_adapter", "neuronx_distributed", "nemo", "llmft", "verl"]

IMAGE_RECIPE = "recipe.yaml"
"""A job that has this file is started by its image's entry point, which gets the file."""
TRAINER_CONFIG = "training_config"
"""LLMFT and verl recipes keep the trainer's own settings in this section."""
OUTPUT_KEYS = {
    "llmft": f"{TRAINER_CONFIG}.training_args.training_dir",
    "verl": f"{TRAINER_CONFIG}.trainer.default_local_dir",
}
"""Maps each of those two trainers to the key that says where it writes."""
BY_DATA_SOURCE = "/built_in.py:by_data_source"
"""`grpo.function` ends so in the translation of a verl recipe that names no reward function."""


def uses_ray(recipe: dict[str, Any]) -> bool:
    """Returns whether a verl recipe is for reinforcement learning, which runs on Ray. The others use torchrun."""
    return bool(recipe.get("ray_cluster") or get(recipe, f"{TRAINER_CONFIG}.actor_rollout_ref.rollout"))


class ExternalTrainer(Settings):
    name: TrainerName
    """The trainer that gets the recipe."""
    entry_script: Line | None = None
    """Its script: a path within the repository, or an absolute one in the image."""
    entry_module: Line | None = None
    """A module to run instead."""
    image_entry_point: bool | None = None
    """Start the image's own entry point, with the recipe in the channel `recipe`, as HyperPod does on SageMaker.
    It is the default there for LLMFT and verl, unless `git.*` names code of your own."""
    import_checkout: bool = False
    """Import the trainer's package from the checkout, and not from the image."""
    install: Items[Line] = ()
    """Requirements that pip installs on each node first."""
    compile_only: bool = False
    """On Trainium: fill the compile cache with `neuron_parallel_compile`, and train nothing."""


class Shape(Settings):
    num_nodes: PositiveInt = 1
    """Nodes."""
    devices: PositiveInt | None = None
    """Processes a node. By default, and for `auto` or -1, one for each GPU or Neuron core."""


class ExternalSettings(StageSettings):
    run: RunSettings = Field(default_factory=RunSettings)
    trainer: Shape = Field(default_factory=Shape)
    external_trainer: ExternalTrainer
    """Which trainer runs the recipe, and how. Every other key goes to that trainer. `null` translates an LLMFT
    or verl recipe for our own."""
    recipe: dict[str, Any]
    """Not a key: all of them, as they were given, with each secret set apart."""

    @model_validator(mode="before")
    @classmethod
    def _pick_our_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        picked = {EXTERNAL_KEY: data.get(EXTERNAL_KEY)}
        for key, model in (("run", RunSettings), ("trainer", Shape)):
            section = data.get(key) or {}
            if isinstance(section, dict):
                section = {
                    k: v for k, v in section.items() if k in model.model_fields and v not in (None, "")
                }
                if section.get("devices") in ("auto", -1):
                    del section["devices"]
            picked[key] = section
        recipe = _with_secrets({key: value for key, value in data.items() if key != EXTERNAL_KEY})
        if isinstance(picked["run"], dict) and "name" in picked["run"]:
            recipe["run"]["name"] = spell(picked["run"]["name"])
        return picked | {"recipe": recipe}

    @model_serializer
    def _as_given(self) -> dict[str, Any]:
        return self.for_trainer() | {EXTERNAL_KEY: self.external_trainer.saved()}

    def for_trainer(self) -> dict[str, Any]:
        """Returns the recipe with `${oc.env:NAME}` for each secret. Each trainer reads it with OmegaConf."""
        return dict(
            map_leaves(self.recipe, lambda leaf: leaf.reference if isinstance(leaf, Secret) else leaf)
        )

    def at(self, key: str) -> Any:
        """Returns the recipe's value under a dotted key, or None."""
        return get(self.recipe, key)


def _with_secrets(value: Any, path: tuple[str, ...] = ()) -> Any:
    if isinstance(value, dict):
        return {key: _with_secrets(child, (*path, str(key))) for key, child in value.items()}
    if isinstance(value, list):
        return [_with_secrets(child, (*path, str(index))) for index, child in enumerate(value)]
    # Some published recipes write Python's None for no token.
    if not is_secret_key(path[-1]) or isinstance(unspell(value), bool) or value in (None, "", "None"):
        return unspell(value)
    own_name = "RECIPE_" + re.sub(r"[^A-Z0-9]", "_", "_".join(path).upper())
    is_for_the_hub = path in (("model", "hf_access_token"), ("run", "hf_access_token"))
    return Secret("HF_TOKEN" if is_for_the_hub else own_name, spell(value))
