"""The stage `training`: a recipe, run by our own workload. The tuning stages build on it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any, ClassVar

from launcher.hardware.instance import Device
from launcher.plan import Artifact, Job, Word
from launcher.stages import commands
from launcher.stages.base import ByDevice, Need, Stage
from launcher.stages.data_source import is_hub_name
from launcher.stages.launchers import check_launcher, with_launcher
from launcher.stages.training_rules import check_training, strategy_of
from launcher.stages.training_settings import TrainingSettings
from validations.errors import Fault
from validations.parallelism import Layout

DERIVED_NAME = "auto"
"""A `run.name` that stands for one made of the model, the data and the main hyperparameters."""


class Training(Stage[TrainingSettings]):
    settings_model: ClassVar[type[TrainingSettings]] = TrainingSettings
    program: ClassVar[tuple[Word, ...]] = commands.workload("training")

    @property
    def on_gpu(self) -> bool:
        chosen = self.settings.trainer.accelerator
        return chosen == "gpu" if chosen else self.context.instance.device is Device.GPU

    @property
    def layout(self) -> Layout:
        trainer = self.settings.trainer
        all_gpus = self.on_gpu and self.settings.launcher != "python"
        return Layout(
            trainer.num_nodes,
            trainer.devices or (self.context.instance.processes if all_gpus else 1),
            "GPU" if self.on_gpu else "process",
            self.settings.model.tensor_model_parallel_degree,
        )

    def takes(self) -> Sequence[Need]:
        model, needs = self.settings.model, []
        if model.hf_model_name_or_path is None and not model.is_new:
            needs.append(Need("model", (Artifact.MODEL,), "model.hf_model_name_or_path"))
        if model.data.train_dir is None:
            kinds = (Artifact.DATASET, Artifact.CORPUS)
            needs.append(
                Need("data", kinds, "model.data.train_dir", optional=model.data.fallback is not None)
            )
        return needs

    def makes(self) -> Sequence[Artifact]:
        return (Artifact.ADAPTER if self.settings.model.peft.peft_type else Artifact.MODEL,)

    def check(self) -> Iterable[Fault]:
        trainer, instance = self.settings.trainer, self.context.instance
        if instance.device is Device.TRAINIUM:
            problem = "this workload trains on GPUs and CPUs, not on Trainium"
            cure = "Choose another instance, or launch a Neuron script with training_cfg.entry_script"
            yield Fault("instance_type", problem, cure, instance.name)
            return
        if self.on_gpu and instance.device is not Device.GPU:
            yield self.fault("trainer.accelerator", f"{instance.name} has no GPU", "Set instance_type", "gpu")
        yield from self.check_processes("trainer.devices", trainer.devices)
        yield from check_launcher(self.settings, self.context.key, trainer.devices)
        for fault in check_training(self.settings, self.layout, self.on_gpu):
            yield replace(fault, key=f"{self.context.key}.{fault.key}")

    def run_name(self) -> str | None:
        if self.settings.run.name != DERIVED_NAME:
            return self.settings.run.name
        model, data = self.settings.model, self.settings.model.data
        source = data.train_dir or (data.fallback.path if data.fallback else "")
        parts = (
            PurePosixPath(model.hf_model_name_or_path or str(model.architecture.get("model_type", ""))).name,
            PurePosixPath(source.rpartition(":")[2]).name.partition(".")[0],
            model.peft.peft_type or ("pretrain" if model.is_new else "finetune"),
            f"lr{model.optim.lr:g}",
            f"bs{self._global_batch}",
            f"seed{model.seed}",
        )
        return "-".join(filter(None, parts))

    def job(self, base: Job) -> Job:
        model, layout, experiment = self.settings.model, self.layout, self.settings.exp_manager
        secrets = ["HF_TOKEN"] * self._uses_hub(base) + ["WANDB_API_KEY"] * experiment.create_wandb_logger
        secrets += ["MLFLOW_TRACKING_TOKEN", "MLFLOW_TRACKING_PASSWORD"] * experiment.create_mlflow_logger
        notes = list(base.notes)
        if (name := model.hf_model_name_or_path) in model.gated_models:
            notes.append(
                f"{name} is gated: accept its terms at https://huggingface.co/{name}, then export HF_TOKEN "
                f"or set {self.context.key}.model.hf_access_token."
            )
        job = replace(
            base,
            nodes=layout.nodes,
            processes_per_node=layout.processes_per_node,
            config=self._resolved(base),
            storage=experiment.exp_dir,
            packages=tuple(dict.fromkeys((*base.packages, *self._packages()))),
            optional_secrets=(
                *base.optional_secrets,
                *(name for name in secrets if name not in base.secrets),
            ),
            notes=tuple(notes),
        )
        return with_launcher(job, self.settings, self.program)

    @property
    def _global_batch(self) -> int:
        model, accumulation = self.settings.model, self.settings.trainer.accumulate_grad_batches or 1
        return model.global_batch_size or self.layout.data_parallel * model.train_batch_size * accumulation

    def _resolved(self, base: Job) -> dict[str, Any]:
        """The settings with every choice of layout made, for the workload to hold itself to."""
        layout, model = self.layout, self.settings.model
        strategy, shard_degree = strategy_of(model, layout)
        trainer = {
            "devices": layout.processes_per_node,
            "accelerator": "gpu" if self.on_gpu else "cpu",
            "accumulate_grad_batches": self._global_batch // (layout.data_parallel * model.train_batch_size),
        }
        chosen = {"strategy": strategy, "shard_degree": shard_degree, "global_batch_size": self._global_batch}
        return {
            **base.config,
            "trainer": {**base.config["trainer"], **trainer},
            "model": {**base.config["model"], **chosen},
        }

    def _uses_hub(self, base: Job) -> bool:
        model, data = self.settings.model, self.settings.model.data
        places = [model.hf_model_name_or_path, model.tokenizer, data.train_dir, data.val_dir]
        if data.fallback and not data.train_dir and not any(found.name == "data" for found in base.inputs):
            places.append(data.fallback.path)
        return any(is_hub_name(place) for place in places if place)

    def _packages(self) -> Iterable[str]:
        model = self.settings.model
        method = model.peft.peft_type or ""
        yield from ("torch", "transformers", "accelerate", "pyarrow", *model.data.packages())
        yield from self.settings.exp_manager.loggers
        if method not in ("", "bottleneck"):
            yield "peft"
        if method.startswith("qlora") or "8bit" in model.optim.name:
            yield "bitsandbytes"
        if model.uses_deepspeed:
            yield "deepspeed"


class GpuTraining(Training):
    """A process for each GPU, over NCCL."""


class CpuTraining(Training):
    """One process a node unless more are asked for, over Gloo."""


class TrainiumTraining(Training):
    """Refused: the workload has no Neuron code."""


TRAINING = ByDevice({Device.GPU: GpuTraining, Device.TRAINIUM: TrainiumTraining, Device.CPU: CpuTraining})
