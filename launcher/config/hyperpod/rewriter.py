"""Rewrites the keys of SageMaker HyperPod recipes into ours."""

import ast
import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

from launcher.clusters.registry import CLUSTERS
from launcher.config.hyperpod import version_two
from launcher.config.hyperpod.recipes import (
    ENTRY_KEYS,
    choose_image,
    describe_call,
    is_usual_entry,
    trainer_of,
)
from launcher.config.hyperpod.run_dependency import apply_dependency
from launcher.config.hyperpod.spellings import (
    CLUSTER_TYPE,
    ESTIMATOR,
    JOBS,
    MOVED,
    NOT_APPLIED,
    RECIPE_OVERRIDES,
    TYPE_KEYS,
    WITHOUT_EFFECT,
    back_end,
    our_path,
)
from launcher.config.overrides import Override
from launcher.settings.base import EXTERNAL_KEY, SCRIPT_KEY, config_key
from launcher.settings.dotted import Tree, copy_tree, extend, get, has, is_under, items, merge, pop, put
from launcher.settings.external import OUTPUT_KEYS
from launcher.stages.registry import STAGES
from validations.errors import ConfigError, Fault, suggest
from validations.types import absolute_path, unspell

_DOCKER_KEYS = ("docker_args", "post_launch_commands")
_ESTIMATOR_KEYS = {
    **{name: name for name in ("max_wait", "role", "security_group_ids", "subnets", "tags")},
    **{name: name for name in ("volume_kms_key", "volume_size")},
    "enable_infra_check": "patch.InfraCheckConfig.EnableInfraCheck",
    "enable_network_isolation": "patch.EnableNetworkIsolation",
    "enable_remote_debug": "patch.RemoteDebugConfig.EnableRemoteDebug",
    "encrypt_inter_container_traffic": "patch.EnableInterContainerTrafficEncryption",
    "input_mode": "inputs.s3_mode",
    "keep_alive_period_in_seconds": "keep_alive",
    "max_retry_attempts": "patch.RetryStrategy.MaximumRetryAttempts",
    "output_kms_key": "kms_key",
    "training_plan": "training_plan_arn",
    "use_spot_instances": "spot",
}
_IN_SECONDS = ("keep_alive_period_in_seconds", "max_run", "max_wait")


class Rewriter:
    """Rewrites a draft's tree in place: on creation, after the overrides (`gather`), and once resolved (`finish`)."""

    def __init__(
        self,
        tree: Tree,
        choices: Mapping[str, str | None],
        selected: Mapping[str, str],
        overrides: Sequence[Override],
        resumes: bool,
    ) -> None:
        self._resumes = resumes
        self.faults: list[Fault] = []
        self.warnings: list[str] = []
        self.notes: dict[str, list[str]] = {}
        self.aliases: Tree = {"training": "${recipes}", "launcher_scripts_path": str(Path.cwd())}
        """`${...}` can name these besides our keys."""
        self._choices = choices
        self._typed = {".".join(override.path): override for override in overrides}
        self._origins: dict[str, str] = {}
        self._finished = False
        self._choose_back_end(tree, selected)
        self.trainers: dict[str, str] = {}
        """Maps the key of each recipe that is written for another trainer to the name of that trainer."""
        self.translated: dict[str, str] = {}
        """Maps the key of each recipe that was translated for our trainer to its method."""
        self._typed_in: dict[str, dict[str, Override]] = {}
        self._as_composed: Tree = {}
        self.recognise("recipes", tree.get("recipes"))

    def recognise(self, section: str, recipe: object, inherits: bool = False) -> None:
        """Notes whether the recipe under this key is written for another trainer."""
        typed = {
            key.removeprefix(f"{prefix}."): override
            for prefix in (("recipes", section) if inherits else (section,))
            for key, override in self._typed.items()
            if key.startswith(f"{prefix}.")
        }
        if trainer := trainer_of(recipe, typed, section):
            self.trainers[section], self._typed_in[section] = trainer, typed
            self._as_composed[section] = copy_tree(recipe)

    def as_typed(self, faults: Iterable[Fault]) -> list[Fault]:
        """Returns the faults under the keys that the user wrote."""
        return [replace(fault, key=self._their_key(fault.key)) for fault in faults]

    def _their_key(self, key: str) -> str:
        ours = max((k for k in self._origins if is_under(key, [k])), key=len, default=None)
        return self._origins[ours] + key.removeprefix(ours) if ours else key

    def _is_typed(self, key: str) -> bool:
        typed = (".".join(our_path(override.path)) for override in self._typed.values() if override.text)
        return any(is_under(path, [key]) for path in typed)

    def _not_applied(self, key: str, why: str, cure: str) -> None:
        """Refuses the key if it was typed. In a file, which other launches may share, it only draws a warning."""
        if self._is_typed(key):
            self.faults.append(Fault(key, f"has no effect {why}", cure))
        else:
            self.warnings.append(f"{self._their_key(key)} has no effect {why}. {cure}.")

    def _choose_back_end(self, tree: Tree, selected: Mapping[str, str]) -> None:
        """Sets the back end. What is typed wins over a file's `cluster_type`, which is often left at its default."""
        in_file, chosen = tree.pop(CLUSTER_TYPE, None), back_end(selected.get("cluster"))
        chosen_type = chosen if chosen in CLUSTERS else None
        key = next((key for key in TYPE_KEYS if key in selected), CLUSTER_TYPE)
        typed, inline = selected.get(key), get(tree, "cluster.cluster_type")
        if typed and chosen_type and back_end(typed) != chosen_type:
            cure = "Keep one of the two; cluster= is enough"
            raise ConfigError([Fault(key, f"conflicts with cluster={chosen}", cure, typed)])
        is_script_layout = isinstance(tree.get("cluster"), dict) and "cluster_config" in tree["cluster"]
        if chosen_type and inline and not is_script_layout:
            return
        wanted = typed or chosen_type or (inline if "cluster" in selected else None) or in_file
        if not wanted:
            return
        default = back_end(self._choices.get("cluster"))
        differs = default in CLUSTERS and back_end(wanted) in CLUSTERS and default != back_end(wanted)
        if differs and not inline:
            cure = f"Add cluster={back_end(wanted)}, or make the two agree in the primary config"
            raise ConfigError([Fault(CLUSTER_TYPE, f"the defaults choose cluster: {default}", cure, wanted)])
        if is_script_layout and inline and back_end(inline) != back_end(wanted):
            del tree["cluster"]["cluster_config"]
            self.warnings.append(f"cluster.cluster_config is for {inline}, so {wanted} does not use it.")
        put(tree, "cluster.cluster_type", back_end(wanted))
        self._origins["cluster.cluster_type"] = key

    def applies_empty(self, tree: Tree, override: Override) -> bool:
        """Applies `key=` to another trainer's recipe as Hydra does, as empty text. A number keeps its value."""
        key = ".".join(override.path)
        if override.text or override.deletes or our_path(override.path)[0] not in self.trainers:
            return False
        if len(override.path) < 2 or any(name.isdigit() or "." in name for name in override.path):
            return False
        if isinstance(unspell(get(tree, key)), str | None) and not key.endswith("model_type"):
            put(tree, key, "")
        else:
            self.warnings.append(f"{key}= is empty, so the recipe's value stays.")
        return True

    def gather(self, tree: Tree) -> None:
        """Moves their keys to where we keep them."""
        self.aliases |= deepcopy({key: tree[key] for key in ("cluster", "slurm_docker_cfg") if key in tree})
        if isinstance(nested := get(tree, "cluster.cluster_config"), dict | None):
            for name in list(nested or ()):
                self._move(tree, f"cluster.cluster_config.{name}", f"cluster.{name}")
            pop(tree, "cluster.cluster_config")
        for theirs, ours in MOVED.items():
            self._move(tree, theirs, ours)
        changes = get(tree, RECIPE_OVERRIDES)
        if not changes or isinstance(changes, dict):
            pop(tree, RECIPE_OVERRIDES)
        if changes and isinstance(changes, dict):
            tree["recipes"] = merge(tree.get("recipes"), changes)
        if self.trainers.get("recipes") in OUTPUT_KEYS and isinstance(tree.get("recipes"), dict):
            version_two.move_into_recipe(tree)
            self.warnings += version_two.drop_for_other_clusters(tree)
        if tree.get("base_results_dir") in (None, ""):
            tree.pop("base_results_dir", None)
        results = tree.get("base_results_dir", "results")
        if self.trainers and isinstance(results, str) and "${" not in results and results != "???":
            # Recipes build paths on it, and the trainer runs in another folder.
            tree["base_results_dir"] = absolute_path(results)

    def _move(self, tree: Tree, theirs: str, ours: str) -> None:
        """Moves one key. If both are set, what was typed wins, and otherwise our key does."""
        value, present = pop(tree, theirs), get(tree, ours)
        typed = any(is_under(key, [theirs]) for key in self._typed)
        if value is None and not typed:
            return
        if typed or present in (None, "???"):
            put(tree, ours, merge(present, value))
            names = [f".{name}" for name in value] if isinstance(value, dict) else [""]
            self._origins |= {ours + name: theirs + name for name in names}
        else:
            put(tree, ours, merge(value, present))

    def finish(self, tree: Tree) -> None:
        if self._finished:
            return
        self._finished = True
        if get(tree, "cluster.cluster_type") == "bcm":
            tree["cluster"]["cluster_type"] = "slurm"
        for key, instead in WITHOUT_EFFECT.items():
            if unspell(pop(tree, key)) not in (None, False, "", "???"):
                self.warnings.append(f"{key} has no effect here. {instead}.")
        for key, instead in NOT_APPLIED.items():
            if unspell(pop(tree, key)) not in (None, False, "", "???"):
                self._not_applied(key, "here", instead)
        recipe_name = str(tree.get("training_config") or self._choices.get("recipes") or "")
        for key in [key for key in tree if key.endswith("_config") and key.removesuffix("_config") in STAGES]:
            stage, value = key.removesuffix("_config"), tree.pop(key)
            if stage == "training" or not value or value == self._choices.get(stage):
                continue
            cure = f"Choose the config with {stage}={value}"
            if stage in items(tree.get("stages")):
                self.faults.append(Fault(key, f"is not the config that {stage} would run", cure, value))
            else:
                self.warnings.append(f"{key} has no effect here. {cure}.")
        self._read_wandb_key(tree)
        self._finish_slurm(tree)
        self._finish_kubernetes(tree)
        self._finish_sagemaker(tree)
        self._finish_code(tree, recipe_name)

    def _read_wandb_key(self, tree: Tree) -> None:
        if not (file := tree.pop("wandb_api_key_file", None)):
            return
        try:
            with Path(str(file)).expanduser().open(encoding="utf-8-sig") as opened:
                key, problem = opened.readline(4096).strip(), "has no key on its first line"
        except (OSError, ValueError, RuntimeError) as error:
            key, problem = "", f"cannot be read: {getattr(error, 'strerror', None) or 'it is not text'}"
        if not key:
            # The value is not shown, since it may be the key itself.
            self.faults.append(Fault("wandb_api_key_file", problem, "Name a file that holds the key"))
        elif not get(tree, "env_vars.WANDB_API_KEY"):
            put(tree, "env_vars.WANDB_API_KEY", key)

    def _flag(self, tree: Tree, key: str) -> bool | None:
        value = unspell(pop(tree, key))
        if value in (None, ""):
            return None
        if value not in (True, False):
            self.faults.append(Fault(key, "must be true or false", "", value))
        return bool(value)

    def _finish_slurm(self, tree: Tree) -> None:
        if self._flag(tree, "cluster.slurm_create_submission_file_only"):
            tree["dry_run"] = True
        if self._flag(tree, "cluster.stderr_to_stdout") is False:
            self.warnings.append("cluster.stderr_to_stdout has no effect here. Each node has one log.")
        image = str(tree.get("container") or "")
        mounts = items(pop(tree, "cluster.container_mounts"))
        if image:
            extend(tree, "container_mounts", mounts)
        elif moving := [m for m in mounts if len({*str(m).split(":")} - {"ro", "rw"}) > 1]:
            cure = f"Set container, or let the job use the node's own path in place of {moving[0]}"
            self._not_applied("cluster.container_mounts", "without a container", cure)

        key = "cluster.slurm_docker_cfg"
        is_theirs = has(tree, key) and get(tree, "cluster.cluster_type") == "slurm"
        arguments, lines = (items(pop(tree, f"{key}.{name}")) for name in _DOCKER_KEYS)
        if rest := pop(tree, key):
            name = str(next(iter(rest))) if isinstance(rest, dict) else ""
            problem = "unknown key" if name else "is a section"
            self.faults.append(Fault(f"{key}.{name}".rstrip("."), problem, suggest(name, _DOCKER_KEYS)))
        if is_theirs and image and not image.endswith((".sqsh", ".sif")):
            tree["cluster"]["container_runtime"] = tree["cluster"].get("container_runtime") or "docker"
        if image and get(tree, "cluster.container_runtime") == "docker":
            extend(tree, "pre_script", lines)
            try:
                words = [word for argument in arguments for word in shlex.split(str(argument))]
            except ValueError as error:
                self.faults.append(Fault(f"{key}.docker_args", str(error).lower(), "Quote it as in a shell"))
            else:
                put(tree, "cluster.container_args", items(get(tree, "cluster.container_args")) + words)
        elif arguments or lines:
            self._not_applied(key, "outside Docker", "Commands for every job go in pre_script")

    def _finish_kubernetes(self, tree: Tree) -> None:
        claims = items(get(tree, "cluster.persistent_volume_claims"))
        for volume in claims + items(get(tree, "cluster.volumes")):
            if isinstance(path := get(volume, "mountPath"), str) and path[:1].isalnum():
                volume["mountPath"] = f"/{path}"
        if isinstance(text := get(tree, "cluster.annotations"), str):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                put(tree, "cluster.annotations", ast.literal_eval(text or "None"))

    def _finish_sagemaker(self, tree: Tree) -> None:
        for section in (JOBS, f"{JOBS}.inputs", f"{JOBS}.inputs.s3"):
            if isinstance(keys := get(tree, section), dict):
                put(tree, section, {name: value for name, value in keys.items() if value != ""})
        if not isinstance(get(tree, ESTIMATOR) or {}, dict):
            return
        job, nodes = (SCRIPT_KEY, "run.nodes") if tree.get(SCRIPT_KEY) else ("recipes", "trainer.num_nodes")
        places = {name: f"{JOBS}.{key}" for name, key in _ESTIMATOR_KEYS.items()}
        places |= {"max_run": f"{job}.run.time_limit", "instance_count": f"{job}.{nodes}"}
        for name, value in (pop(tree, ESTIMATOR) or {}).items():
            if name not in places:
                cure = f"{suggest(name, places, most=0)} {JOBS}.patch can set any field of the request"
                self.faults.append(Fault(f"{ESTIMATOR}.{name}", "has no counterpart here", cure.strip()))
            elif value not in (None, "") and unspell(value) is not False and places[name] not in self._typed:
                if name == "tags" and isinstance(value, list):
                    value = {str(get(tag, "Key")): get(tag, "Value") for tag in value}
                in_seconds = name in _IN_SECONDS and str(unspell(value)).isdigit()
                put(tree, places[name], f"{unspell(value)}s" if in_seconds else value)
                self._origins[places[name]] = f"{ESTIMATOR}.{name}"

    def _finish_code(self, tree: Tree, recipe_name: str) -> None:
        """Applies the keys of `git.*` that say what to run."""
        entry = {name: value for name in ENTRY_KEYS if (value := pop(tree, f"git.{name}"))}
        use_default, update = self._flag(tree, "git.use_default"), self._flag(tree, "git.update_adapter")
        script = tree.get(SCRIPT_KEY)
        listed = [] if script else items(tree.get("stages")) or ["training"]
        used = [config_key(str(stage).rpartition("@")[2]) for stage in listed]
        sections = [key for key in used if key in self.trainers and isinstance(tree.get(key), dict)]
        has_own_repository = bool(get(tree, "git.repo_url_or_path"))
        if "recipes" in self.trainers and "recipes" not in sections:
            tree.pop("recipes", None)
        for section in [key for key in sections if tree[key].get(EXTERNAL_KEY, "") is None]:
            sections.remove(section)
            self._translate(tree, section)
        if self.translated and not sections:
            entry = {name: value for name, value in entry.items() if not is_usual_entry(str(value))}
        for section in sections:
            trainer, chosen = self.trainers[section], section != "recipes" and self._choices.get(section)
            is_own = has_own_repository or (use_default is False and trainer not in OUTPUT_KEYS)
            self.warnings += choose_image(tree, trainer, is_own, self.faults)
            describe_call(tree, section, trainer, chosen or recipe_name, entry, use_default is not False)
            if trainer in OUTPUT_KEYS:
                self._finish_version_two(tree, section)
            self.faults += apply_dependency(tree, section, resumes=self._resumes)
            how = f"{section}.{EXTERNAL_KEY}"
            if update:
                put(tree, f"{how}.import_checkout", True)
            self._origins |= {f"{how}.{name}": f"git.{name}" for name in ENTRY_KEYS}
            self._origins[f"{how}.compile_only"] = f"{section}.run.compile"
        if sections:
            return
        if update:
            self._not_applied("git.update_adapter", "where the HyperPod adapter does not run", "Remove it")
        if entry and isinstance(script, dict) and not any(map(script.get, ENTRY_KEYS)):
            script.update(entry)
            return
        for name, value in entry.items():
            cure = f"Remove it, or run a script of your own with {SCRIPT_KEY}.{name}"
            self.faults.append(
                Fault(f"git.{name}", "is for a recipe written for another trainer", cure, value)
            )

    def _finish_version_two(self, tree: Tree, section: str) -> None:
        recipe, trainer, typed = tree[section], self.trainers[section], self._typed_in[section]
        self.faults += version_two.mistyped_keys(self._as_composed[section], typed, section)
        self.faults += version_two.refuse_elastic(recipe, section)
        if trainer == "verl":
            self.faults += version_two.agree_on_shape(recipe, typed, section)
        self.faults += version_two.choose_start(tree, section, typed)
        version_two.keep_output(tree, section, trainer)
        self.warnings += version_two.run_as_the_images_user(tree)

    def _translate(self, tree: Tree, section: str) -> None:
        from launcher.config.hyperpod.translation.recipe import translate

        recipe, trainer, typed = tree[section], self.trainers[section], self._typed_in[section]
        if trainer not in OUTPUT_KEYS:
            problem = "asks for a translation, which only LLMFT and verl recipes have"
            raise ConfigError([Fault(f"{section}.{EXTERNAL_KEY}", problem, "Remove it", None)])
        faults = [*version_two.refuse_elastic(recipe, section), *version_two.refuse_their_image(tree)]
        if trainer == "verl":
            faults += version_two.agree_on_shape(recipe, typed, section)
        if get(tree, "cluster.cluster_type") == "local":
            version_two.take_this_machine(
                tree, section, typed, keeps_instance=self._is_typed("instance_type")
            )
        faults += apply_dependency(tree, section, resumes=self._resumes)
        for key in ("pre_script", "post_script"):
            extend(tree, key, items(recipe.get(key)))
        translation = translate(recipe, trainer, section, typed)
        if faults := [*faults, *translation.faults]:
            # What is left of the recipe would only draw further faults, under keys that nobody wrote.
            raise ConfigError(self.as_typed([*self.faults, *faults]))
        del self.trainers[section]
        tree[section], self.translated[section] = translation.recipe, translation.method
        self._origins |= translation.origins
        self.notes[section] = [translation.summary]
        self.warnings += translation.warnings
