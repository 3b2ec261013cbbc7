"""Defines the stage `training` for a recipe written for another trainer, which gets it whole and resolved."""

import math
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from launcher.agent import contract
from launcher.plan import Job, Variable, Word
from launcher.settings.base import EXTERNAL_KEY
from launcher.settings.external import ExternalSettings
from launcher.settings.kinds import Device
from launcher.stages import commands
from launcher.stages.base import Stage
from launcher.stages.external.post_training import POST_TRAINERS, PostTraining
from launcher.stages.model_configs import ModelConfig
from launcher.stages.ray import on_ray
from validations.errors import Fault
from validations.memory.verdict import format_bytes
from validations.parallelism import Layout, divisors, nearest, nearest_multiples

_LEAST_BYTES_A_PARAMETER = 8  # weights, gradients and two moments, all in bf16
_COPY_NAME = "launcher_config"
_GPU_ENV = {
    "CUDA_DEVICE_MAX_CONNECTIONS": "1",
    "NCCL_IGNORE_DISABLED_P2P": "1",
    "TORCH_DIST_INIT_BARRIER": "1",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
}


@dataclass(frozen=True)
class Trainer:
    title: str
    device: Device
    repository: str | None = None
    """A trainer that has none comes with its image."""
    degrees: tuple[str, ...] = ()
    """The product of these keys' values must divide the number of processes."""
    batches: str | None = None
    """Names the section with `global_batch_size` and `micro_batch_size`."""
    branch: str | None = None
    env: Mapping[str, Word] = field(default_factory=dict)
    image_folder: str | None = None
    """AWS's image has the trainer's code there."""


def _sizes(section: str) -> tuple[str, ...]:
    return tuple(f"{section}.{kind}_parallel_size" for kind in ("tensor_model", "pipeline_model", "context"))


TRAINERS = {
    "hyperpod_adapter": Trainer(
        "the HyperPod adapter for NeMo",
        Device.GPU,
        "https://github.com/aws/sagemaker-hyperpod-training-adapter-for-nemo.git",
        ("model.shard_degree", "model.tensor_model_parallel_degree", "model.expert_model_parallel_degree"),
    ),
    "nemo": Trainer(
        "NeMo", Device.GPU, "https://github.com/NVIDIA/NeMo.git", _sizes("model"), "model", "v2.0.0rc0"
    ),
    "neuronx_distributed": Trainer(
        "neuronx-distributed-training",
        Device.TRAINIUM,
        "https://github.com/aws-neuron/neuronx-distributed-training.git",
        _sizes("distributed_strategy"),
        "data",
        env={
            "CHECKPOINT_CALLBACK": "True",
            "CREATE_TB_LOGGER": "True",
            "MALLOC_ARENA_MAX": "128",
            **commands.NEURON_CACHE,
            "XLA_DISABLE_FUNCTIONALIZATION": "0",
        },
    ),
    "llmft": Trainer("LLMFT", Device.GPU, image_folder="/app/src"),
    "verl": Trainer("verl", Device.GPU, image_folder="/opt/ml/code"),
}


class ExternalTraining(Stage[ExternalSettings]):
    settings_model = ExternalSettings
    writes_anywhere = True

    @property
    def _trainer(self) -> Trainer:
        return TRAINERS[self.settings.external_trainer.name]

    @property
    def _post_training(self) -> PostTraining | None:
        kind = POST_TRAINERS.get(self.settings.external_trainer.name)
        return kind(self.settings, self.context, self.layout) if kind else None

    @property
    def layout(self) -> Layout:
        shape, instance = self.settings.trainer, self.context.instance
        unit = {Device.GPU: "GPU", Device.TRAINIUM: "Neuron core", Device.CPU: "process"}[instance.device]
        return Layout(shape.num_nodes, shape.devices or instance.processes, unit)

    def check(self) -> Iterable[Fault]:
        trainer, instance, git = self._trainer, self.context.instance, self.context.git
        # Only the user knows whether a repository of their own can do without accelerators.
        may_use_cpus = instance.device is Device.CPU and not (git and git.url == trainer.repository)
        if instance.device is not trainer.device and not may_use_cpus:
            kind, example = ("GPUs", "p5.48xlarge")
            if trainer.device is Device.TRAINIUM:
                kind, example = ("Trainium", "trn1.32xlarge")
            problem = f"the recipe is for {trainer.title}, which runs on {kind} ({trainer.device})"
            yield Fault("instance_type", problem, f"Choose one such as {example}", instance.name)
            return
        yield from self.check_processes("trainer.devices", self.settings.trainer.devices)
        yield from self._check_entry()
        yield from self._post_training.check() if self._post_training else self._check_arithmetic()

    def _check_entry(self) -> Iterator[Fault]:
        how, key = self.settings.external_trainer, f"{EXTERNAL_KEY}.entry_script"
        if bool(how.entry_script) == bool(how.entry_module):
            yield self.fault(key, "needs a value, or else entry_module does", "Set one", how.entry_script)
        elif how.entry_script and not self.context.git and not posixpath.isabs(how.entry_script):
            cure = "Set git.repo_url_or_path, or give the script's absolute path in the image"
            yield self.fault(key, "is a path within a repository, but there is none", cure, how.entry_script)
        if how.image_entry_point and not self._post_training:
            yield self.fault(f"{EXTERNAL_KEY}.image_entry_point", "is for LLMFT and verl", "Remove it", True)
        if how.compile_only and self._trainer.device is not Device.TRAINIUM:
            yield self.fault(f"{EXTERNAL_KEY}.compile_only", "is for Trainium", "Remove it", True)

    def _check_arithmetic(self) -> Iterator[Fault]:
        trainer, layout = self._trainer, self.layout
        batch_keys = [
            f"{trainer.batches}.{size}_batch_size" for size in ("global", "micro") if trainer.batches
        ]
        given = {key: self.settings.at(key) for key in (*trainer.degrees, *batch_keys)}
        given = {key: value for key, value in given.items() if value is not None}
        if wrong := [key for key, value in given.items() if type(value) is not int or value < 1]:
            yield from (self.fault(key, "must be a whole number, 1 or more", "", given[key]) for key in wrong)
            return
        degrees = {key: given[key] for key in trainer.degrees if given.get(key, 1) > 1}
        product = math.prod(degrees.values())
        factors = [f"{key.rpartition('.')[2]} {degree}" for key, degree in degrees.items()]
        if layout.processes % product:
            key = max(degrees, key=degrees.__getitem__)
            others = product // degrees[key]
            step = product // math.gcd(product, layout.processes_per_node)
            nodes = nearest(layout.nodes, range(step, layout.nodes + step + 1, step))
            cure = f"Use trainer.num_nodes {nodes}"
            if layout.processes % others == 0:
                cure = f"Use {nearest(degrees[key], divisors(layout.processes // others))}, or u{cure[1:]}"
            problem = f"{' x '.join(factors)} does not divide {layout.total} = {layout.processes}"
            yield self.fault(key, problem, cure, degrees[key])
        elif batch_keys and all(key in given for key in batch_keys):
            whole, micro = (given[key] for key in batch_keys)
            each_pass = layout.processes // product * micro
            if whole % each_pass:
                ranks = " / ".join([layout.total, *factors])
                problem = f"is not a multiple of {ranks} x micro_batch_size {micro} = {each_pass}"
                yield self.fault(batch_keys[0], problem, f"Use {nearest_multiples(whole, each_pass)}", whole)

    def job(self, base: Job) -> Job:
        trainer, layout, git = self._trainer, self.layout, self.context.git
        spans_gpu_nodes = layout.nodes > 1 and base.device is Device.GPU
        logs_to_wandb = self.settings.at("exp_manager.create_wandb_logger")
        job = replace(
            base,
            nodes=layout.nodes,
            processes_per_node=layout.processes_per_node,
            config=self.settings.for_trainer(),
            code=git,
            # The checkout happens inside the container, which must see a local repository.
            reads={"git.repo_url_or_path": (git.url,)} if git and git.url.startswith("/") else {},
            default_env={"HYDRA_FULL_ERROR": "1", **trainer.env, **(_GPU_ENV if spans_gpu_nodes else {})},
            optional_secrets=("HF_TOKEN", "WANDB_API_KEY") if logs_to_wandb else ("HF_TOKEN",),
            packages=("torch", "hydra-core"),
            notes=tuple(self._notes()),
            warnings=tuple(self._warnings()),
            show_log=True,
        )
        if (own := self._post_training) and self.settings.external_trainer.image_entry_point:
            return own.job_for_image(job)
        return self._with_command(own.job(job) if own else job)

    def _with_command(self, job: Job) -> Job:
        how = self.settings.external_trainer
        script = how.entry_script or ""
        folder, name = posixpath.split(script)
        options = [f"--needs={script}"] if script else []
        if how.entry_module and self._trainer.image_folder:
            options += (f"--needs-module={how.entry_module}", f"--image-folder={self._trainer.image_folder}")
        options += (f"--install={requirement}" for requirement in how.install)
        if how.import_checkout:
            options.append("--import-checkout")
        on_trainium = self._trainer.device is Device.TRAINIUM
        if on_trainium and folder:
            options.append(f"--folder={folder}")
            script = name
        own = self._post_training
        config: list[Word] = ["--config-path", Variable(contract.STAGE_DIR)]
        config += own.config_name if own else ["--config-name=config.yaml"]
        program: list[Word] = [posixpath.join(".", script)] if script else ["-m", str(how.entry_module)]
        if script.endswith(".sh") and on_trainium:
            # Such a script starts torchrun itself, and takes the name of a file in the `conf` beside it.
            options.append(f"--config-copy={posixpath.join(folder, 'conf', _COPY_NAME)}.yaml")
            job = replace(job, env={"CONF_FILE": _COPY_NAME, "COMPILE": str(int(how.compile_only))})
            command: tuple[Word, ...] = ("bash", *program)
        elif script.endswith(".sh"):
            command = ("bash", *program, *config)
        elif own and own.uses_ray:
            job = on_ray(job, ("-u", *program, *config))
            command = job.command
        else:
            if how.compile_only:
                options.append("--under=neuron_parallel_compile")
            command = commands.torchrun((*program, *config), job.processes_per_node)
        starter = ("-m", "launcher.agent.start_trainer", *options)
        return replace(job, command=commands.python((*starter, *command)))

    def _warnings(self) -> Iterator[str]:
        """Warns if the weights, gradients and optimiser cannot fit, since no trainer needs less than those."""
        section, instance = self.settings.at("model"), self.context.instance
        fields = {**section, "model_type": "llama"} if isinstance(section, dict) else {}
        model = ModelConfig(fields).read_if_known()
        if model and instance.device_memory_mib and not self.settings.at("model.peft.peft_type"):
            needed = _LEAST_BYTES_A_PARAMETER * model.parameters / self.layout.processes
            if needed > (present := instance.device_memory_mib * 2**20 / instance.cores_per_device):
                yield (
                    f"training will probably run out of memory: weights, gradients and optimiser alone need "
                    f"{format_bytes(needed)} a device on {self.layout.total}, and each has {format_bytes(present)}."
                )

    def _notes(self) -> Iterator[str]:
        trainer, settings = self._trainer, self.settings
        yield f"The recipe goes whole to {trainer.title}, which checks its own keys and keeps its own checkpoints."
        yield "Memory was not checked in full: the estimate follows our own trainer."
        if self.context.instance.device is not trainer.device:
            yield f"{self.context.instance.name} has no accelerator, and {trainer.title} as published needs one."
        if settings.external_trainer.compile_only:
            yield "This run only fills the compile cache."
        checkpoints = str(settings.at("exp_manager.checkpoint_dir"))
        if contract.CHECKPOINT_DIR in checkpoints:
            yield "Checkpoints go to the stage's checkpoints/."
        elif not settings.at("exp_manager.exp_dir") and checkpoints.startswith(("/checkpoints", "None/")):
            yield f"{self.context.key}.exp_manager.exp_dir is empty, so checkpoints would go to {checkpoints}."
