"""Checks the recipes for LLMFT and verl, and gives each trainer the files and variables that HyperPod gives it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from launcher.agent import contract
from launcher.plan import Job
from launcher.rendering import to_yaml
from launcher.settings.base import EXTERNAL_KEY
from launcher.settings.dotted import copy_tree, items, pop, put
from launcher.settings.external import IMAGE_RECIPE, OUTPUT_KEYS, TRAINER_CONFIG, ExternalSettings, uses_ray
from launcher.stages import commands
from launcher.stages.base import Context
from validations.errors import Fault
from validations.parallelism import Layout, divisors, nearest, nearest_multiples

_VERL_CONFIG = "verl_config"
_ADDED = {"model": {"ub_tp_comm_overlap": False}}
"""HyperPod's launcher adds this section to a recipe that has none."""


@dataclass(frozen=True)
class PostTraining(ABC):
    """Its keys lie within the recipe's `training_config`."""

    settings: ExternalSettings
    context: Context
    layout: Layout

    model_keys: ClassVar[tuple[str, ...]]
    data_keys: ClassVar[tuple[str, str]]
    """These name the training and the validation data."""
    counts: ClassVar[tuple[str, ...]]
    """Where these are set, they must be whole numbers above 0."""
    rates: ClassVar[tuple[str, ...]]
    """Where these are set, they must be numbers above 0."""

    @property
    def uses_ray(self) -> bool:
        return False

    @property
    def config_name(self) -> Sequence[str]:
        """Returns the words that name the trainer's config file."""
        return ("--config-name=config.yaml",)

    def at(self, key: str) -> Any:
        return self.settings.at(f"{TRAINER_CONFIG}.{key}")

    def _full(self, key: str) -> str:
        return f"{self.context.key}.{TRAINER_CONFIG}.{key}"

    def check(self) -> Iterator[Fault]:
        if not isinstance(self.settings.at(TRAINER_CONFIG), dict):
            yield Fault(
                f"{self.context.key}.{TRAINER_CONFIG}", "is missing", "The trainer's settings go there"
            )
            return
        faults = [
            Fault(self._full(key), f"must be {what} above 0", "", value)
            for keys, types, what in (
                (self.counts, (int,), "a whole number"),
                (self.rates, (int, float), "a number"),
            )
            for key in keys
            if (value := self.at(key)) is not None and (type(value) not in types or value <= 0)
        ]
        yield from faults or self._check_batches()

    @abstractmethod
    def _check_batches(self) -> Iterator[Fault]: ...

    def job(self, job: Job) -> Job:
        reads = {
            self._full(key): paths
            for key in (*self.model_keys, *self.data_keys)
            if (paths := tuple(path for path in map(str, items(self.at(key))) if path.startswith("/")))
        }
        return replace(
            job,
            reads={**job.reads, **reads},
            notes=(*job.notes, *self._notes()),
            warnings=(*job.warnings, *self._warnings()),
        )

    def job_for_image(self, job: Job) -> Job:
        """Returns the job that the image's entry point runs. That starts the ranks or Ray, and sets their variables."""
        job = self.job(job)
        recipe = copy_tree({**_ADDED, **job.config})
        pop(recipe, "run.time_limit")  # It is ours, and has the estimator's max_run.
        if self.settings.at(key := "run.hf_access_token"):
            put(recipe, key, None)  # The image may not resolve a reference. The hub's library reads HF_TOKEN.
        return replace(
            job,
            command=commands.python(("-m", "launcher.bootstrap.sagemaker.image_entry")),
            files={IMAGE_RECIPE: to_yaml(recipe)},
            default_env={},
            notes=(*job.notes, "The image's entry point starts the trainer, from the channel recipe."),
        )

    def _notes(self) -> Iterator[str]:
        if contract.OUTPUT_DIR in str(self.settings.at(OUTPUT_KEYS[self.settings.external_trainer.name])):
            yield "The trainer writes to the stage's output/."
        yield f"{self.context.key}.{EXTERNAL_KEY}=null would translate the recipe for our own trainer."

    def _warnings(self) -> Iterator[str]:
        if not self.at(key := self.data_keys[0]):
            yield f"{self._full(key)} is empty, so the trainer will find no data."
        tried = [str(name).removeprefix("ml.") for name in items(self.settings.at("instance_types"))]
        if tried and self.context.instance.device_count and self.context.instance.name not in tried:
            yield f"{self.context.key}.instance_types has {', '.join(tried)}, and not {self.context.instance.name}."


class Llmft(PostTraining):
    model_keys = ("model_config.model_name_or_path",)
    data_keys = ("datasets.train_data.file_path", "datasets.val_data.file_path")
    counts = tuple(
        f"training_args.{name}" for name in ("train_batch_size", "micro_train_batch_size", "max_epochs")
    )
    rates = ("training_args.learning_rate", "training_args.beta")

    def _check_batches(self) -> Iterator[Fault]:
        whole, micro = (
            self.at("training_args.train_batch_size"),
            self.at("training_args.micro_train_batch_size"),
        )
        if whole and micro and whole < micro:
            problem = f"is less than micro_train_batch_size = {micro}"
            yield Fault(self._full("training_args.train_batch_size"), problem, "It counts all devices", whole)

    def _warnings(self) -> Iterator[str]:
        yield from super()._warnings()
        whole, micro = (
            self.at("training_args.train_batch_size"),
            self.at("training_args.micro_train_batch_size"),
        )
        if whole and micro and whole % (each_pass := micro * self.layout.processes):
            # LLMFT's source is not published, so whether it refuses this or rounds is unknown.
            yield (
                f"{self._full('training_args.train_batch_size')} = {whole} is not a multiple of {self.layout.total} "
                f"x micro_train_batch_size {micro} = {each_pass}."
            )

    def job(self, job: Job) -> Job:
        config = {**_ADDED, **job.config}
        if isinstance(scales := config.get("scale_config"), dict):
            # Its keys count nodes. Our loader reads every key as text.
            config["scale_config"] = {
                int(key) if str(key).isdigit() else key: one for key, one in scales.items()
            }
        return super().job(replace(job, config=config))


class Verl(PostTraining):
    model_keys = ("model.path", "actor_rollout_ref.model.path")
    data_keys = ("data.train_files", "data.val_files")
    counts = (
        *("data.train_batch_size", "trainer.total_epochs"),
        *("actor_rollout_ref.rollout.n", "actor_rollout_ref.actor.ppo_mini_batch_size"),
        "actor_rollout_ref.rollout.tensor_model_parallel_size",
    )
    rates = ("optim.lr", "trainer.beta", "actor_rollout_ref.actor.optim.lr")

    @property
    def uses_ray(self) -> bool:
        return uses_ray(self.settings.recipe)

    @property
    def config_name(self) -> Sequence[str]:
        # AWS's script for SFT and DPO opens the file by its whole name.
        return ("--config-name", _VERL_CONFIG) if self.uses_ray else (f"--config-name={_VERL_CONFIG}.yaml",)

    def _check_batches(self) -> Iterator[Fault]:
        if not self.uses_ray:
            return
        layout, prompts = self.layout, self.at("data.train_batch_size")
        key = "actor_rollout_ref.actor.ppo_mini_batch_size"
        if prompts and (mini := self.at(key) or 0) > prompts:
            yield Fault(self._full(key), f"is more than data.train_batch_size = {prompts}", "Lower it", mini)
        key = "actor_rollout_ref.rollout.tensor_model_parallel_size"
        if layout.processes % (degree := self.at(key) or 1):
            problem = f"does not divide {layout.total} = {layout.processes}"
            yield Fault(
                self._full(key), problem, f"Use {nearest(degree, divisors(layout.processes))}", degree
            )
        if str(self.at("actor_rollout_ref.actor.strategy")).startswith("fsdp"):
            group = self.at("actor_rollout_ref.rollout.n") or 1
            if prompts and prompts * group % layout.processes:
                problem = (
                    f"with rollout.n = {group}, {layout.total} cannot share {prompts * group} completions"
                )
                cure = (
                    f"Use {nearest_multiples(prompts, layout.processes // math.gcd(group, layout.processes))}"
                )
                yield Fault(self._full("data.train_batch_size"), problem, cure, prompts)

    def job(self, job: Job) -> Job:
        files = {**job.files, f"{_VERL_CONFIG}.yaml": to_yaml(job.config[TRAINER_CONFIG])}
        return super().job(replace(job, files=files, default_env={**job.default_env, **self._variables(job)}))

    def _variables(self, job: Job) -> dict[str, str]:
        if not self.uses_ray:
            return {}
        found = {"PYTHONUNBUFFERED": "1"}
        for name, key in zip(("TRAIN_FILES", "VAL_FILES"), self.data_keys, strict=True):
            if isinstance(self.at(key), str):
                found[name] = self.at(key)
        if self.at("global_profiler") is not None and job.devices_per_node:
            # This section marks verl 0.7, whose vLLM must see all GPUs of its node.
            found["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"] = "1"
            found["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(job.devices_per_node)))
        return found

    def _notes(self) -> Iterator[str]:
        if self.uses_ray and not self.settings.external_trainer.image_entry_point:
            yield "The job starts Ray on its own nodes, and does not read the CPUs and memory of ray_cluster."
        yield from super()._notes()

    def _warnings(self) -> Iterator[str]:
        yield from super()._warnings()
        if not self.uses_ray and self.at(key := "actor_rollout_ref.model.path") not in (
            None,
            "",
            self.at("model.path"),
        ):
            yield f"{self._full(key)} is for GRPO. This recipe names its model in {self._full('model.path')}."
        if (mode := self.at("trainer.resume_mode")) not in (None, "auto"):
            yield (
                f"{self._full('trainer.resume_mode')} is {mode}, so a restart may not go on from the newest "
                "checkpoint. With auto it does, whichever run wrote that to default_local_dir."
            )


POST_TRAINERS: dict[str, type[PostTraining]] = {"llmft": Llmft, "verl": Verl}
