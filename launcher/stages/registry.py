"""Maps the names of stages to the classes that serve them."""

from collections.abc import Container
from typing import cast

from launcher.registry import Registry
from launcher.settings.base import SCRIPT_KEY
from launcher.stages.base import ByDevice, ByFamily, StageClass

StageEntry = StageClass | ByFamily | ByDevice

STAGES: Registry[StageEntry] = Registry(
    "recipe_launcher.stages",
    {
        "adapter_learning": "launcher.stages.training.tuning:AdapterLearning",
        "conversion": "launcher.stages.evaluation.conversion:Conversion",
        "custom": "launcher.stages.external.script:CUSTOM",
        "data_preparation": "launcher.stages.data.preparation:DATA_PREPARATION",
        "download": "launcher.stages.data.download:Download",
        "dpo": "launcher.stages.rlhf.stages:Dpo",
        "evaluation": "launcher.stages.evaluation.stages:EVALUATION",
        "export": "launcher.stages.evaluation.conversion:Export",
        "fine_tuning": "launcher.stages.training.tuning:FineTuning",
        "grpo": "launcher.stages.rlhf.stages:Grpo",
        "ia3_learning": "launcher.stages.training.tuning:IA3Learning",
        "peft": "launcher.stages.training.tuning:Peft",
        "prompt_learning": "launcher.stages.training.tuning:PromptLearning",
        "quality_filtering": "launcher.stages.data.quality_filtering:QualityFiltering",
        "rlhf_ppo": "launcher.stages.rlhf.ppo:Ppo",
        "rlhf_rm": "launcher.stages.rlhf.stages:RewardModel",
        "training": "launcher.stages.training.trainium:TRAINING",
    },
)

FEEDBACK_STAGES = {"dpo": "dpo", "grpo": "grpo", "ppo": "rlhf_ppo", "rm": "rlhf_rm"}
"""Maps the section that marks a recipe's method to the stage that serves it."""


def external_stage() -> StageClass:
    from launcher.stages.external.trainers import ExternalTraining

    return ExternalTraining


def feedback_stage(recipe: Container[str]) -> StageClass | None:
    """Returns the class that runs a recipe with a `dpo`, `grpo`, `ppo` or `rm` section as the stage `training`."""
    names = (name for key, name in FEEDBACK_STAGES.items() if key in recipe)
    return next((cast(StageClass, STAGES[name]) for name in names), None)


def entry_for(key: str) -> StageEntry | None:
    """Returns what serves a top-level key, if the key is a stage's."""
    if key == "training":
        return None
    name = {"recipes": "training", SCRIPT_KEY: "custom"}.get(key, key)
    return STAGES.get(name)
