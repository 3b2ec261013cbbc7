"""Stage names, and the classes that serve them."""

from launcher.registry import Registry
from launcher.stages.base import ByDevice, ByFamily, StageClass

StageEntry = StageClass | ByFamily | ByDevice

STAGES: Registry[StageEntry] = Registry(
    "recipe_launcher.stages",
    {
        "custom": "launcher.stages.script:CUSTOM",
        "data_preparation": "launcher.stages.data_preparation:DATA_PREPARATION",
        "evaluation": "launcher.stages.evaluation:EVALUATION",
        "training": "launcher.stages.training:TRAINING",
    },
)

SCRIPT_KEY = "training_cfg"
"""Setting any key under this one turns the stage `training` into the user's script."""


def config_key(stage: str) -> str:
    """The top-level key, and Hydra group, that holds a stage's settings."""
    return "recipes" if stage == "training" else stage


def entry_for(key: str) -> StageEntry | None:
    """What serves a top-level key, if it is a stage's."""
    if key == "training":
        return None
    name = {"recipes": "training", SCRIPT_KEY: "custom"}.get(key, key)
    return STAGES[name] if name in STAGES else None
