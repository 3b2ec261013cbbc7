"""Refuses the recipes that only AWS's own services can run."""

from launcher.settings.dotted import Tree, has
from validations.errors import ConfigError, Fault

_USE_THEIRS = "Launch it with aws/sagemaker-hyperpod-recipes"
_BY_MODEL_TYPE = {
    "amazon.nova": (
        "is an Amazon Nova recipe. Nova's weights and trainer never leave AWS's service",
        _USE_THEIRS,
    ),
    "mtrl": (
        "is a multi-turn RL (MTRL) recipe, which only SageMaker's model customization service runs",
        "Start it from SageMaker. For rewards on single turns, see the stage grpo",
    ),
    "hyperpod_checkpointless_nemo": (
        "is a checkpointless recipe, which needs the HyperPod training operator to recover from its peers",
        f"{_USE_THEIRS}. Our own recipes recover from checkpoints",
    ),
}


def refuse_service_recipe(recipe: Tree, model_type: str, section: str) -> None:
    for prefix, (problem, cure) in _BY_MODEL_TYPE.items():
        if model_type.startswith(prefix):
            raise ConfigError([Fault(f"{section}.run.model_type", problem, cure, model_type)])
    for name in ("evaluation", "llm_as_judge"):
        if name in recipe and has(recipe, "output.eval_results_dir"):
            problem = "is an evaluation recipe for SageMaker's own evaluation container"
            raise ConfigError(
                [Fault(f"{section}.{name}", problem, f"{_USE_THEIRS}, or use the stage evaluation")]
            )
