"""Recognises a recipe written for another trainer, and works out how that trainer is called."""

import posixpath
from collections.abc import Mapping

from launcher.agent import contract
from launcher.clusters.registry import CLUSTERS
from launcher.config.hyperpod.service_only import refuse_service_recipe
from launcher.config.overrides import Override
from launcher.settings.base import EXTERNAL_KEY
from launcher.settings.dotted import Tree, extend, get, has, items, merge, put
from launcher.settings.external import uses_ray
from validations.errors import ConfigError, Fault, suggest
from validations.types import unspell

ENTRY_KEYS = ("entry_script", "entry_module")

_MODEL_TYPES = {
    "hf": "hyperpod_adapter",
    "neuron-hf": "neuronx_distributed",
    "llm_finetuning_aws": "llmft",
    "verl": "verl",
}
_ONLY_OURS = ("hf_model_name_or_path", "max_context_width", "train_batch_size")
_ONLY_NEMO = (
    *("run.dependency", "trainer.enable_checkpointing", "trainer.logger", "trainer.max_time"),
    *("exp_manager.explicit_log_dir", "exp_manager.name", "exp_manager.resume_if_exists"),
    *("model.encoder_seq_length", "model.mcore_gpt", "model.micro_batch_size", "model.num_layers"),
    *("model.pipeline_model_parallel_size", "model.tensor_model_parallel_size", "model.data.data_prefix"),
)
_ADAPTER_FAMILIES = ("deepseek", "llama", "mistral", "mixtral")
_ADAPTER_IMAGE = "658645717510.dkr.ecr.{}.amazonaws.com/smdistributed-modelparallel:2.4.1-gpu-py311-cu121"
_LLMFT_MODULE = "amzn_awsllm_fine_tuning.train_hp"
_VERL_MODULE = "verl.trainer.main_ppo"
_VERL_SCRIPT = "verl_trainer_script.py"
_NEMO_SCRIPTS = {"bert": "bert", "mt5": "t5", "t5": "t5"}
_NEWER_TRANSFORMERS = {"deepseek_r1": "4.48.2", "llama_v4": "4.51.3"}
_MULTI_MODAL_TRANSFORMERS = "4.45.2"


def trainer_of(recipe: object, typed: Mapping[str, Override], section: str) -> str | None:
    """Returns the other trainer that a recipe is for, if any. NeMo's recipes are known by the keys in their files.

    `typed` has the overrides by their keys within the recipe, which lies under `section`.
    """
    if not isinstance(recipe, dict) or has(recipe, "model.architecture"):
        return None

    def given(key: str) -> str:
        override = typed.get(key)
        return str((override and override.text.strip("'\"")) or get(recipe, key) or "null")

    if (named := given(f"{EXTERNAL_KEY}.name")) != "null":
        return named
    refuse_service_recipe(recipe, model_type := given("run.model_type"), section)
    if model_type != "null":
        if model_type not in _MODEL_TYPES:
            problem = (
                "names no trainer that can be launched here. Our own recipes and NeMo's have no such key"
            )
            cure = suggest(model_type, _MODEL_TYPES)
            raise ConfigError([Fault(f"{section}.run.model_type", problem, cure, model_type)])
        return _MODEL_TYPES[model_type]
    signs = sum(has(recipe, key) for key in _ONLY_NEMO) + 2 * has(recipe, "run.results_dir")
    return "nemo" if signs >= 2 and not any(has(recipe, f"model.{key}") for key in _ONLY_OURS) else None


def describe_call(
    tree: Tree, section: str, name: str, recipe_name: str, entry: Tree, default_repository: bool
) -> None:
    """Fills in a recipe's `external_trainer` and `git`. `entry` is the user's choice of script or module, if any."""
    from launcher.stages.external.trainers import TRAINERS

    recipe, trainer = tree[section], TRAINERS.get(name)
    how = recipe[EXTERNAL_KEY] = merge({"name": name}, recipe.get(EXTERNAL_KEY) or {})
    if trainer is None or not isinstance(how, dict):
        return
    if name == "neuronx_distributed" and get(recipe, "run.compile") not in (None, ""):
        how["compile_only"] = get(recipe, "run.compile")
    was_described = any(map(how.get, ENTRY_KEYS))
    if entry or not was_described:
        how.update(dict.fromkeys(ENTRY_KEYS) | (entry or _entry(tree, recipe, name, recipe_name)))
    if trainer.image_folder and how.get("entry_script") and not get(tree, "git.repo_url_or_path"):
        how["entry_script"] = posixpath.join(trainer.image_folder, str(how["entry_script"]))
    if was_described:
        return  # a run's saved config, which has all the rest already
    if trainer.repository and default_repository and not get(tree, "git.repo_url_or_path"):
        put(tree, "git.repo_url_or_path", trainer.repository)
        if not get(tree, "git.commit"):
            put(tree, "git.branch", get(tree, "git.branch") or trainer.branch)
    _keep_checkpoints(recipe)
    for key in ("pre_script", "post_script"):
        extend(tree, key, items(recipe.get(key)))
    version = _NEWER_TRANSFORMERS.get(str(get(recipe, "model.model_type")))
    version = version or (unspell(get(recipe, "model.multi_modal")) and _MULTI_MODAL_TRANSFORMERS)
    if version and tree.get("container") and name == "hyperpod_adapter":
        how.setdefault("install", [f"transformers=={version}"])


def _keep_checkpoints(recipe: Tree) -> None:
    """Moves checkpoints to the stage's folder if an empty `exp_dir` would put them where they go with the job."""
    key = "exp_manager.checkpoint_dir"
    if not get(recipe, "exp_manager.exp_dir") and str(get(recipe, key)).startswith(("/checkpoints", "None/")):
        put(recipe, key, f"${{oc.env:{contract.CHECKPOINT_DIR}}}")


def choose_image(tree: Tree, name: str, has_own_repository: bool, faults: list[Fault]) -> list[str]:
    """Picks or demands an image where the back end's default one would lack the trainer. Returns warnings."""
    cluster = str(get(tree, "cluster.cluster_type"))
    if tree.get("container") or cluster not in CLUSTERS or not CLUSTERS[cluster].default_image:
        return []
    if name == "hyperpod_adapter" and CLUSTERS[cluster].name == "sm_jobs":
        from launcher.bootstrap.sagemaker.layout import OPEN_REGION

        tree["container"] = _ADAPTER_IMAGE.format(get(tree, "cluster.sm_jobs_config.region") or OPEN_REGION)
        return [f"container is not set, so the job runs in AWS's {_ADAPTER_IMAGE.rpartition('/')[2]}."]
    problem = "is not set, and the default image does not have the trainer that the recipe is for"
    if has_own_repository:
        return [f"container {problem}."]
    faults.append(Fault("container", problem, "Name the image that you train in"))
    return []


def is_usual_entry(entry: str) -> bool:
    """Returns whether this script or module is LLMFT's or verl's own, and none of the user's."""
    return entry in (_LLMFT_MODULE, _VERL_MODULE) or posixpath.basename(entry) in (
        "train_hp.py",
        _VERL_SCRIPT,
    )


def _entry(tree: Tree, recipe: Tree, trainer: str, recipe_name: str) -> Tree:
    if trainer == "llmft":
        return {"entry_module": _LLMFT_MODULE}
    if trainer == "verl":
        return {"entry_module": _VERL_MODULE} if uses_ray(recipe) else {"entry_script": _VERL_SCRIPT}
    return {"entry_script": _script(tree, trainer, recipe_name)}


def _script(tree: Tree, trainer: str, recipe_name: str) -> str:
    """Returns the trainer's script for the recipe's family, which is `llama` in `fine-tuning/llama/8b`."""
    folders = recipe_name.split("/")[-2 if recipe_name.startswith("/") else 0 : -1]
    family = folders[:2][-1] if folders else ""
    if trainer == "nemo":
        return f"examples/nlp/language_modeling/megatron_{_NEMO_SCRIPTS.get(family, 'gpt')}_pretraining.py"
    if trainer == "hyperpod_adapter" and family in _ADAPTER_FAMILIES:
        return f"examples/{family}/{family}_pretrain.py"
    if trainer == "hyperpod_adapter":
        return "examples/custom_model/custom_pretrain.py"
    # train.sh asks Slurm for the nodes. Where it cannot, each node would train alone.
    sees_slurm = get(tree, "cluster.cluster_type") == "slurm" and not tree.get("container")
    return "examples/train.sh" if sees_slurm else "examples/training_orchestrator.py"
