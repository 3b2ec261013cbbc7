"""Defines the stage `rlhf_ppo`, which runs under a process launcher, or detached on Ray actors."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, ClassVar

from launcher.plan import Job
from launcher.settings.rlhf import DetachedOptions, PpoSettings
from launcher.stages import commands
from launcher.stages.ray import on_ray
from launcher.stages.rlhf.stages import OnPolicyStage
from validations.errors import Fault
from validations.memory.architecture import Architecture
from validations.memory.load import Load
from validations.parallelism import Layout, nearest_multiples


class Ppo(OnPolicyStage):
    settings: PpoSettings
    settings_model: ClassVar[type[PpoSettings]] = PpoSettings
    section = "ppo"
    arguments_class = None
    program = (*commands.workload("rlhf"), section)
    strategies = ("ddp", "fsdp")
    libraries = ()

    @property
    def is_detached(self) -> bool:
        return self.settings.mode == "detached"

    @property
    def layout(self) -> Layout:
        """Returns the layout of the processes that learn."""
        return Layout(1, self.settings.ppo.num_trainers, "trainer") if self.is_detached else super().layout

    @property
    def obstacle_to_range(self) -> str:
        return "detached PPO has a fixed number of actors" if self.is_detached else super().obstacle_to_range

    @property
    def _actors(self) -> int:
        return self.settings.ppo.num_makers + self.settings.ppo.num_trainers

    @property
    def _actors_per_node(self) -> int:
        return math.ceil(self._actors / self.settings.trainer.num_nodes)

    @property
    def _processes_per_node(self) -> int:
        return self._actors_per_node if self.is_detached else super()._processes_per_node

    @property
    def _generation_batch(self) -> int:
        ppo, learners = self.settings.ppo, self.layout.processes
        # With more makers than trainers, each trainer's share is split, so that none of them is idle.
        pieces = learners * math.ceil(ppo.num_makers / learners)
        return ppo.generation_batch_size or math.ceil((ppo.rollout_size or self.global_batch) / pieces)

    def load(self, architecture: Architecture) -> Load:
        sampler = replace(
            self._sampler(architecture, self._generation_batch),
            is_detached=self.is_detached,
            offloads=self.settings.ppo.maker_strategy == "offload",
        )
        return replace(super().load(architecture), objective="ppo", has_reference=True, sampler=sampler)

    def check(self) -> Iterable[Fault]:
        yield from super().check()
        if self.settings.ppo.critic_from != "reward_model":
            yield from self._check_scoring_head(
                "The critic needs one. Use the stage grpo, which has no critic"
            )
        yield from self._check_unread()
        yield from self._check_detached() if self.is_detached else self._check_colocated()
        size, batch = self.settings.ppo.rollout_size, self.global_batch
        if size and batch and size % batch:
            problem = f"is not a multiple of the global batch of one update, {batch}"
            yield self.fault("ppo.rollout_size", problem, f"Use {nearest_multiples(size, batch)}", size)

    def _check_unread(self) -> Iterable[Fault]:
        """Refuses the keys that PPO would ignore, since it has its own loop without transformers' Trainer."""
        trainer, model = self.settings.trainer, self.settings.model
        if trainer.precision == "fp16":
            yield self.fault("trainer.precision", "PPO has no loss scaling", "Use bf16 or fp32", "fp16")
        if model.optim.name != "adamw":
            yield self.fault("model.optim.name", "PPO cannot use it", "Use adamw", model.optim.name)
        no_validation = "PPO has no validation: each rollout is scored before it is learned from"
        unread = [
            ("trainer.args", trainer.args, "PPO does not run on transformers' Trainer"),
            ("trainer.val_check_interval", trainer.val_check_interval, no_validation),
            ("model.data.val_dir", model.data.val_dir, no_validation),
            ("model.peft.dropout", model.peft.dropout, "dropout would falsify PPO's probability ratios"),
            *(
                (f"exp_manager.create_{name}_logger", True, "PPO logs only to metrics.jsonl")
                for name in self.settings.exp_manager.loggers
            ),
        ]
        yield from (self.fault(key, problem, "Remove it", value) for key, value, problem in unread if value)

    def _check_colocated(self) -> Iterable[Fault]:
        for name, field in DetachedOptions.model_fields.items():
            if (value := getattr(self.settings.ppo, name)) != field.default:
                cure = f"Set {self.context.key}.mode=detached"
                yield self.fault(f"ppo.{name}", "colocated PPO would ignore it", cure, value)

    def _check_detached(self) -> Iterable[Fault]:
        trainer, ppo, each = self.settings.trainer, self.settings.ppo, self._actors_per_node
        if self.settings.launcher != "torchrun":
            yield self.fault("launcher", "Ray starts detached PPO", "Remove it", self.settings.launcher)
        if trainer.devices:
            cure = "Remove it, and set ppo.num_makers and ppo.num_trainers"
            yield self.fault("trainer.devices", "follows from the number of actors", cure, trainer.devices)
        if ppo.vllm.nodes:
            yield self.fault(
                "ppo.vllm.nodes", "each maker runs its own vLLM", "Use ppo.num_makers", ppo.vllm.nodes
            )
        if (degree := ppo.vllm.tensor_parallel_degree or 1) > 1:
            yield self.fault("ppo.vllm.tensor_parallel_degree", "a maker has one GPU", "Remove it", degree)
        if ppo.maker_precision == "fp16" and not self.on_gpu:
            yield self.fault("ppo.maker_precision", "needs a GPU", "Use bf16 or fp32", "fp16")
        actors = f"{ppo.num_makers} makers + {ppo.num_trainers} trainers"
        gpus, needed = self.context.instance.processes, math.ceil(self._actors / each)
        if self.on_gpu and each > gpus:
            problem = f"{actors} need {self._actors} GPUs, but a {self.context.instance.name} has {gpus}"
            cure = f"Use {math.ceil(self._actors / gpus)} nodes, or fewer actors"
            yield self.fault("trainer.num_nodes", problem, cure, trainer.num_nodes)
        elif needed < trainer.num_nodes:
            problem = f"{actors}, {each} on a node, would leave a node idle"
            yield self.fault("trainer.num_nodes", problem, f"Use {needed}", trainer.num_nodes)
        elif ppo.num_trainers > each and ppo.num_trainers % each:
            problem = f"with {each} actors on a node, the nodes would hold unequal numbers of trainers"
            cure = "Change the numbers so that the trainers fit on one node, or fill whole nodes"
            yield self.fault("ppo.num_trainers", problem, cure, ppo.num_trainers)

    def job(self, base: Job) -> Job:
        job = super().job(base)
        if not self.is_detached:
            return job
        job = replace(job, nodes=self.settings.trainer.num_nodes, processes_per_node=self._actors_per_node)
        return on_ray(job, commands.workload("rlhf.ppo.detached"))

    def _resolved(self, base: Job) -> dict[str, Any]:
        config, rollout = super()._resolved(base), self.settings.ppo.rollout_size or self.global_batch
        sizes = {"rollout_size": rollout, "generation_batch_size": self._generation_batch}
        if self.is_detached:
            config["trainer"]["devices"] = self._actors_per_node
        return {**config, "ppo": {**config["ppo"], **sizes}}
