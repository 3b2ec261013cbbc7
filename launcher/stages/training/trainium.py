"""Defines the stage `training` on Trainium, through optimum-neuron, and lists that stage's class for each device."""

from collections.abc import Iterable
from dataclasses import replace

from launcher.plan import Job
from launcher.settings.base import with_values
from launcher.settings.kinds import Device
from launcher.settings.training import TrainingData
from launcher.settings.training_rules import check_training
from launcher.stages import commands
from launcher.stages.base import ByDevice
from launcher.stages.training.stage import CpuTraining, GpuTraining, Training
from validations.errors import Fault
from validations.memory.architecture import Architecture
from validations.memory.host import HostNeed, stop_seconds
from validations.memory.load import Load
from validations.memory.verdict import Fit
from validations.parallelism import Layout

REQUIREMENT = "optimum-neuron[training]==0.4.5"

_MODEL_TYPES = ("granite", "llama", "qwen3")
_USUAL_VAL_SHARE = TrainingData.model_fields["val_share"].default
_FLASH_TILE = 2048
_UNPAIRED_CORES = 8


class TrainiumTraining(Training):
    """Runs a process for each logical Neuron core. Layers are split between cores, the optimiser between copies."""

    program = commands.workload("neuron")
    has_speedups = False

    @property
    def layout(self) -> Layout:
        trainer, degree = self.settings.trainer, self.settings.model.tensor_model_parallel_degree
        processes = trainer.devices or self.context.instance.processes
        return Layout(trainer.num_nodes, processes, "Neuron core", degree)

    @property
    def obstacle_to_rows(self) -> str:
        return "optimum-neuron's trainer takes one example a row"

    @property
    def obstacle_to_range(self) -> str:
        return "a checkpoint on Trainium resumes only on as many cores"

    def load(self, architecture: Architecture) -> Load:
        return replace(super().load(architecture), strategy="zero1", precision=2, on_gpu=True)

    def caveat(self, load: Load) -> str:
        return "the Neuron compiler decides what is kept"

    def fit_of(self, architecture: Architecture) -> Fit:
        fit = super().fit_of(architecture)
        assert fit.estimate is not None
        # Besides its share of the optimiser, each copy of the model saves its bf16 weights.
        saved = fit.estimate.trained_parameters * (12 + 2 * self.layout.data_parallel)
        return replace(fit, estimate=replace(fit.estimate, checkpoint_bytes=saved))

    def host_need(self) -> HostNeed | None:
        """Knows only the time for a checkpoint, since the Neuron compiler's memory cannot be foreseen."""
        if (step := self.fit.estimate) is None:
            return None
        return HostNeed(
            step.parameters, {}, stop_seconds=stop_seconds(step.checkpoint_bytes, self.layout.nodes)
        )

    def _check_workload(self) -> Iterable[Fault]:
        trainer, model = self.settings.trainer, self.settings.model
        kind = (self.model_config.fields or {}).get("model_type")
        if model.is_new or kind not in (None, *_MODEL_TYPES):
            types = " or ".join(_MODEL_TYPES)
            problem = f"on Trainium, only a trained model of the type {types} can be tuned"
            cure = "Use a recipe such as llama3/8b_lora_trn1, another instance, or training_cfg.entry_script"
            yield Fault("instance_type", problem, cure, self.context.instance.name)
            return
        yield from self.check_processes("trainer.devices", trainer.devices)
        unsupported = {
            "launcher": self.settings.launcher != "torchrun" and self.settings.launcher,
            "trainer.accelerator": trainer.accelerator,
            "trainer.precision": trainer.precision != "bf16" and trainer.precision,
            "trainer.deterministic": trainer.deterministic,
            "trainer.profile": trainer.profile,
            "trainer.val_check_interval": trainer.val_check_interval,
            "model.strategy": model.strategy != "ddp" and model.strategy,
            "model.shard_degree": model.shard_degree != 1 and model.shard_degree,
            "model.expert_model_parallel_degree": model.expert_model_parallel_degree > 1
            and model.expert_model_parallel_degree,
            "model.config_overrides": model.config_overrides,
            "model.trust_remote_code": model.trust_remote_code,
            "model.optim.name": model.optim.name != "adamw" and model.optim.name,
            "model.peft.peft_type": model.peft.peft_type != "lora" and model.peft.peft_type,
            "model.data.val_dir": model.data.val_dir,
            "model.data.val_share": model.data.val_share != _USUAL_VAL_SHARE and model.data.val_share,
        }
        for key, value in unsupported.items():
            if value:
                yield self.fault(key, "optimum-neuron's trainer cannot use it", "Remove it", value)
        if selection_key := self.settings.exp_manager.selection_key:
            yield Fault(
                f"{self.context.key}.{selection_key}", "there is no validation on Trainium", "Remove it"
            )
        width = model.max_context_width
        if model.attn_implementation == "flash_attention_2" and width and width % _FLASH_TILE:
            problem = f"Neuron's flash attention needs a multiple of {_FLASH_TILE}"
            cure = "Use one, or attn_implementation=eager"
            yield self.fault("model.max_context_width", problem, cure, width)
        yield from self._check_shared_rules()

    def _check_shared_rules(self) -> Iterable[Fault]:
        """Applies the usual rules, except that here LoRA can be split and key-value heads can be repeated."""
        model = self.settings.model
        config, degree = dict(model.architecture), model.tensor_model_parallel_degree
        if type(groups := config.get("num_key_value_heads")) is int and groups > 0 and degree % groups == 0:
            del config["num_key_value_heads"]
        settings = with_values(
            self.settings, {"model.architecture": config, "model.peft": type(model.peft)()}
        )
        for fault in (*check_training(settings, self.layout, on_gpu=True), *self.speedups.faults()):
            yield replace(fault, key=f"{self.context.key}.{fault.key}")

    def job(self, base: Job) -> Job:
        job = super().job(base)
        flags = "--model-type=transformer --retry_failed_compilation"
        if job.instance.cores_per_device == _UNPAIRED_CORES:
            flags += " --logical-nc-config=1"
        note = f"No Trainium has run this recipe yet. It needs {REQUIREMENT} on Python 3.11: see docs/trainium.md."
        return replace(
            job,
            command=commands.python((*commands.workload("neuron.start"), *job.command[1:])),
            default_env={"MALLOC_ARENA_MAX": "64", "NEURON_CC_FLAGS": flags, **commands.NEURON_CACHE},
            notes=(*job.notes, note, "Its trainer does not heal itself."),
        )

    def _packages(self) -> Iterable[str]:
        yield from (REQUIREMENT, "pyarrow", *self.settings.model.data.packages())
        yield from self.settings.exp_manager.loggers


TRAINING = ByDevice({Device.GPU: GpuTraining, Device.TRAINIUM: TrainiumTraining, Device.CPU: CpuTraining})
