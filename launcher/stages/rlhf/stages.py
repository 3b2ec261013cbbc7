"""Defines the stages `rlhf_rm`, `dpo` and `grpo`, and what they share with `rlhf_ppo`."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from launcher.plan import Artifact, Job, LocalCode
from launcher.settings.data_source import is_hub_name
from launcher.settings.example_data import NO_TEMPLATE, LabelFormat
from launcher.settings.rlhf import DpoSettings, GrpoSettings, RewardModelSettings, Sampling
from launcher.settings.training import Strategy
from launcher.stages import commands
from launcher.stages.base import Need
from launcher.stages.model_configs import config_of
from launcher.stages.rlhf import engines
from launcher.stages.rlhf.reward_file import names_in
from launcher.stages.training.library_names import lacks_classifier
from launcher.stages.training.stage import Training
from launcher.stages.training.tuning import Tuning
from validations.errors import Fault, suggest
from validations.memory.architecture import Architecture
from validations.memory.load import Load, Sampler
from validations.parallelism import divisors, nearest
from validations.types import spell


class AlignmentStage(Tuning):
    methods = (None, "lora")
    record_shape = "pair"
    has_speedups = False
    section: ClassVar[str]
    """The method's own settings lie under this key."""
    strategies: ClassVar[tuple[Strategy, ...]] = ("ddp", "fsdp", "zero1", "zero2", "zero3")
    libraries: ClassVar[tuple[str, ...]] = ("datasets", "trl")
    owned_arguments: ClassVar[Mapping[str, str]] = {}
    """Maps each field of TRL's config that `trainer.args` may not set to what to do instead."""

    @property
    def obstacle_to_rows(self) -> str:
        return f"{self.section.upper()} scores each example in a row of its own"

    def takes(self) -> Sequence[Need]:
        # A tokenized data set holds neither pairs nor prompts.
        return [replace(n, kinds=(Artifact.CORPUS,)) if n.name == "data" else n for n in super().takes()]

    def check(self) -> Iterable[Fault]:
        yield from super().check()
        model, cannot = self.settings.model, f"{self.section.upper()} cannot use it"
        if model.strategy and model.strategy not in self.strategies:
            yield self.fault("model.strategy", cannot, f"Use {', '.join(self.strategies)}", model.strategy)
        if (degree := model.tensor_model_parallel_degree) > 1:
            yield self.fault("model.tensor_model_parallel_degree", cannot, "Use model.strategy=fsdp", degree)
        if (degree := model.expert_model_parallel_degree) > 1:
            yield self.fault("model.expert_model_parallel_degree", cannot, "Use model.strategy=fsdp", degree)
        for name in ("concatenate", "loss_on_prompt", *LabelFormat.model_fields):
            if value := getattr(model.data, name):
                yield self.fault(f"model.data.{name}", "is for supervised training", "Remove it", value)
        as_chat, template = getattr(self.settings, self.section).apply_chat_template, model.data.chat_template
        if template and as_chat == (template == NO_TEMPLATE):
            problem = f"contradicts {self.section}.apply_chat_template={spell(as_chat)}"
            yield self.fault("model.data.chat_template", problem, "Set that to null", template)
        for name, value in self.settings.trainer.args.items():
            if cure := self.owned_arguments.get(name):
                cure = re.sub(r"\b(?=(grpo|model)\.)", f"{self.context.key}.", cure)
                yield self.fault(f"trainer.args.{name}", "the launcher depends on this", cure, value)

    def _check_scoring_head(self, cure: str) -> Iterable[Fault]:
        config = self.model_config.fields or {}
        if self.context.checks_names and lacks_classifier(config):
            problem = f"transformers has no head that scores a text for {config['model_type']} models"
            yield Fault(f"{self.context.key}.model.hf_model_name_or_path", problem, cure)

    def _packages(self) -> Iterable[str]:
        return (*super()._packages(), *self.libraries)


class OnPolicyStage(AlignmentStage):
    """Learns from completions that it samples."""

    version = 3
    record_shape = "prompt"

    @property
    def sampling(self) -> Sampling:
        options: Sampling = getattr(self.settings, self.section)
        return options

    @property
    def uses_reward_model(self) -> bool:
        return True

    def takes(self) -> Sequence[Need]:
        if not self.uses_reward_model or self.sampling.reward_model.hf_model_name_or_path:
            return super().takes()
        key = f"{self.section}.reward_model.hf_model_name_or_path"
        return [*super().takes(), Need("reward_model", (Artifact.REWARD_MODEL,), key)]

    def check(self) -> Iterable[Fault]:
        yield from super().check()
        width, new = self.settings.model.max_context_width, self.sampling.max_new_tokens
        if width and new >= width:
            problem = f"leaves no room for a prompt in model.max_context_width = {width}"
            yield self.fault(f"{self.section}.max_new_tokens", problem, "Lower it, or raise that", new)
        yield from engines.check(self, self.section, self.sampling)

    @property
    def sampling_nodes(self) -> int:
        return self.sampling.vllm.nodes

    @property
    def obstacle_to_range(self) -> str:
        return "vLLM's nodes come after a fixed number of the trainer's" if self.sampling.vllm.nodes else ""

    def job(self, base: Job) -> Job:
        return engines.with_engine(super().job(base), self, self.section, self.sampling)

    def _sampler(self, policy: Architecture, sequences: int) -> Sampler:
        """Describes the sampling. A reward model whose config is unknown here counts as the policy's size."""
        source, maker = self.sampling.reward_model, self.context.maker_of(Artifact.REWARD_MODEL)
        found = maker.model_config if isinstance(maker, Training) else None
        if source.hf_model_name_or_path:
            found = config_of(source.hf_model_name_or_path, source.revision, self.context)
        reward = ((found and found.read_if_known()) or policy) if self.uses_reward_model else None
        is_elsewhere = self.sampling.vllm.nodes > 0
        copy = 0.0 if is_elsewhere else engines.share_of_copy(self, self.sampling)
        return Sampler(
            sequences, self.sampling.max_new_tokens, reward, share_of_copy=copy, has_own_nodes=is_elsewhere
        )

    def _uses_hub(self, base: Job) -> bool:
        return super()._uses_hub(base) or is_hub_name(self.sampling.reward_model.hf_model_name_or_path or "")

    def _packages(self) -> Iterable[str]:
        # The reward model may be an adapter.
        return (*super()._packages(), *(("peft",) if self.uses_reward_model else ()))


class RewardModel(AlignmentStage):
    settings_model: ClassVar[type[RewardModelSettings]] = RewardModelSettings
    section = "rm"
    program = (*commands.workload("rlhf"), section)
    libraries = ("datasets",)

    def makes(self) -> Sequence[Artifact]:
        return (Artifact.REWARD_MODEL,)

    def check(self) -> Iterable[Fault]:
        yield from super().check()
        yield from self._check_scoring_head("Name a model of another family; it need not be the policy's")

    def load(self, architecture: Architecture) -> Load:
        load = super().load(architecture)
        return replace(load, objective="rm", rows=2 * load.rows)


_FIXED_REFERENCE = "Remove it: a resumed run takes the starting model as its reference"


class Dpo(AlignmentStage):
    settings_model: ClassVar[type[DpoSettings]] = DpoSettings
    section = "dpo"
    arguments_class = "DPOConfig"
    program = (*commands.workload("rlhf"), section)
    owned_arguments: ClassVar[Mapping[str, str]] = {
        "max_length": "Use model.max_context_width",
        "sync_ref_model": _FIXED_REFERENCE,
    }

    def load(self, architecture: Architecture) -> Load:
        load = super().load(architecture)
        return replace(load, objective="dpo", rows=2 * load.rows, has_reference=True)


class Grpo(OnPolicyStage):
    settings: GrpoSettings
    settings_model: ClassVar[type[GrpoSettings]] = GrpoSettings
    section = "grpo"
    arguments_class = "GRPOConfig"
    program = (*commands.workload("rlhf"), section)
    strategies = ("ddp", "fsdp", "zero1", "zero2")
    owned_arguments: ClassVar[Mapping[str, str]] = {
        "beta": "Use grpo.kl_coef",
        "num_generations": "Use grpo.num_generations",
        "chat_template_kwargs": "Use model.data.chat_template_kwargs",
        "max_completion_length": "Use grpo.max_new_tokens",
        "sync_ref_model": _FIXED_REFERENCE,
        **dict.fromkeys(
            ("generation_batch_size", "steps_per_generation", "num_iterations"),
            "Use model.global_batch_size and grpo.updates_per_rollout",
        ),
        **dict.fromkeys(
            ("use_vllm", "use_transformers_continuous_batching", "use_transformers_paged"), "Use grpo.engine"
        ),
        "use_adaptive_entropy": "Remove it: checkpoints do not cover it",
    }

    @property
    def uses_reward_model(self) -> bool:
        return "model" in self.settings.grpo.rewards

    def load(self, architecture: Architecture) -> Load:
        load = super().load(architecture)
        sampler = self._sampler(architecture, self.global_batch // load.ranks)
        return replace(load, objective="grpo", has_reference=self.sampling.kl_coef > 0, sampler=sampler)

    def _packages(self) -> Iterable[str]:
        reads_numbers = "number" in self.settings.grpo.rewards
        return (*super()._packages(), *(("math-verify",) if reads_numbers else ()))

    @property
    def _function_file(self) -> Path | None:
        function = self.settings.grpo.function
        return Path(function.rpartition(":")[0]) if function else None

    def check(self) -> Iterable[Fault]:
        yield from super().check()
        grpo, batch = self.settings.grpo, self.global_batch
        if batch % grpo.num_generations:
            working = nearest(grpo.num_generations, divisors(batch)[1:])
            cure = (f"Use {working}, or change" if working else "Raise") + " model.global_batch_size"
            problem = f"does not divide the global batch of {batch} completions"
            yield self.fault("grpo.num_generations", problem, cure, grpo.num_generations)
        for name, value in self.settings.trainer.args.items():
            if name.startswith("vllm_"):
                cure = f"Use {self.context.key}.grpo.{'importance_cap' if 'importance' in name else 'vllm.*'}"
                yield self.fault(f"trainer.args.{name}", "the launcher runs vLLM itself", cure, value)
        if len(set(grpo.rewards)) < len(grpo.rewards):
            yield self.fault("grpo.rewards", "names one twice", "Use reward_weights", list(grpo.rewards))
        if len(grpo.reward_weights) not in (0, len(grpo.rewards)):
            cure = f"Give one for each of {', '.join(grpo.rewards)}"
            yield self.fault("grpo.reward_weights", "does not match rewards", cure, list(grpo.reward_weights))
        for name, value in (("pattern", grpo.pattern), ("function", grpo.function)):
            if name in grpo.rewards and not value:
                yield self.fault(f"grpo.{name}", f"the reward {name} needs one", "Set it", value)
        given = {
            "function": ("function", grpo.function),
            "model": ("reward_model.hf_model_name_or_path", grpo.reward_model.hf_model_name_or_path),
        }
        for name, (key, value) in given.items():
            if value and name not in grpo.rewards:
                yield self.fault(f"grpo.{key}", "would be ignored", f"Add {name} to grpo.rewards", value)
        if (file := self._function_file) and not os.path.isfile(file):
            yield self.fault("grpo.function", f"there is no file {file}", "Check the path", grpo.function)
        names, name = names_in(file) if file else None, str(grpo.function).rpartition(":")[2]
        if names is not None and name not in names:
            cure = suggest(name, names) or "Define it there"
            yield self.fault("grpo.function", f"the file defines no {name}", cure, grpo.function)

    def job(self, base: Job) -> Job:
        file = self._function_file
        return replace(super().job(base), code=LocalCode(file.parent, file) if file else None)
