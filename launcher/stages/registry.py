"""Stage names, and the classes that serve them."""

from collections.abc import Container
from typing import cast

from launcher.registry import Registry
from launcher.stages.base import ByDevice, ByFamily, StageClass

StageEntry = StageClass | ByFamily | ByDevice

STAGES: Registry[StageEntry] = Registry(
    "recipe_launcher.stages",
    {
        "adapter_learning": "launcher.stages.tuning:AdapterLearning",
        "conversion": "launcher.stages.conversion:Conversion",
        "custom": "launcher.stages.script:CUSTOM",
        "data_preparation": "launcher.stages.data_preparation:DATA_PREPARATION",
        "download": "launcher.stages.download:Download",
        "dpo": "launcher.stages.rlhf:Dpo",
        "evaluation": "launcher.stages.evaluation:EVALUATION",
        "export": "launcher.stages.export:Export",
        "fine_tuning": "launcher.stages.tuning:FineTuning",
        "grpo": "launcher.stages.rlhf:Grpo",
        "ia3_learning": "launcher.stages.tuning:IA3Learning",
        "peft": "launcher.stages.tuning:Peft",
        "prompt_learning": "launcher.stages.tuning:PromptLearning",
        "quality_filtering": "launcher.stages.quality_filtering:QualityFiltering",
        "rlhf_ppo": "launcher.stages.ppo:Ppo",
        "rlhf_rm": "launcher.stages.rlhf:RewardModel",
        "training": "launcher.stages.trainium:TRAINING",
    },
)

SCRIPT_KEY = "training_cfg"
"""Setting any key under this one turns the stage `training` into the user's script."""

EXTERNAL_KEY = "external_trainer"
"""A recipe with this section is written for another trainer, and `external_stage` serves it."""


def config_key(stage: str) -> str:
    """The top-level key, and Hydra group, that holds a stage's settings."""
    return "recipes" if stage == "training" else stage


def external_stage() -> StageClass:
    from launcher.stages.external import ExternalTraining

    return ExternalTraining


def feedback_stage(recipe: Container[str]) -> StageClass | None:
    """A recipe with the section of one of these stages runs on that stage's class, as the stage `training`."""
    stages = {"dpo": "dpo", "grpo": "grpo", "ppo": "rlhf_ppo", "rm": "rlhf_rm"}
    return next((cast(StageClass, STAGES[name]) for key, name in stages.items() if key in recipe), None)


def entry_for(key: str) -> StageEntry | None:
    """What serves a top-level key, if it is a stage's."""
    if key == "training":
        return None
    name = {"recipes": "training", SCRIPT_KEY: "custom"}.get(key, key)
    return STAGES.get(name)
