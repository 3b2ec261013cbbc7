"""Works out a training stage's layout of processes, its global batch, and the memory that it needs."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from launcher.plan import Artifact
from launcher.settings.kinds import Device
from launcher.settings.speedups import CHUNKED, SELECTIVE, Choice
from launcher.settings.token_batch import obstacle_to_rows
from launcher.settings.training import PROMPT_METHODS, TrainingSettings
from launcher.settings.training_rules import DEFAULT_WIDTH, strategy_of
from launcher.stages.base import Stage
from launcher.stages.model_configs import ModelConfig
from validations.memory.architecture import Architecture
from validations.memory.estimate import estimate
from validations.memory.load import Adapter, Load
from validations.memory.model_types import UnknownArchitectureError
from validations.memory.verdict import Fit
from validations.parallelism import Layout
from validations.rows import Rows

_WITHOUT_BF16 = ("K80", "T4", "V100")
_WIDENED = ("mxfp4", "fp8")
"""Weights that are stored so, as gpt-oss's and DeepSeek V3's are, become bf16 as they are loaded."""


@dataclass(frozen=True)
class SizedStage(Stage[TrainingSettings]):
    has_speedups: ClassVar[bool] = True
    """Says whether our own trainer of pre-training and supervised tuning runs the stage."""

    @property
    def speedups(self) -> Choice:
        return Choice(self.settings, self.on_gpu, self.has_speedups)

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
            self.settings.model.context_parallel_degree,
        )

    @property
    def obstacle_to_rows(self) -> str:
        """Returns why this stage cannot count its batch in tokens, or nothing if it can."""
        return obstacle_to_rows(self.settings.model, self.model_config.fields or {})

    @property
    def sampling_nodes(self) -> int:
        """Returns how many nodes the job takes beside the trainer's."""
        return 0

    @property
    def obstacle_to_range(self) -> str:
        """Returns why this stage cannot go on with another number of nodes, or nothing if it can."""
        return ""

    @cached_property
    def rows(self) -> Rows | None:
        """Returns a step's rows, if the batch is counted in tokens."""
        model = self.settings.model
        if not model.tokens_per_step or self.obstacle_to_rows:
            return None
        width, ranks = self._width(self.model_config.read_if_known()), self.layout.data_parallel
        rows = Rows.of(model.tokens_per_step, width, ranks, model.tokens_per_pass)
        return replace(rows, count=rows.each_rank * ranks) if model.fit_tokens_per_step else rows

    @property
    def micro_batch(self) -> int:
        """Returns the examples, or the rows, that a device computes at once."""
        return self.rows.each_pass if self.rows else self.settings.model.train_batch_size

    @property
    def global_batch(self) -> int:
        """Returns the examples, or the rows, of a step."""
        if self.rows:
            return self.rows.count
        model, accumulation = self.settings.model, self.settings.trainer.accumulate_grad_batches or 1
        return model.global_batch_size or self.layout.data_parallel * model.train_batch_size * accumulation

    @property
    def batch_in_words(self) -> str:
        return (
            f"{self.rows.tokens:,} tokens a step" if self.rows else f"a global batch of {self.global_batch}"
        )

    @property
    @abstractmethod
    def model_config(self) -> ModelConfig: ...

    def _width(self, architecture: Architecture | None) -> int:
        model = self.settings.model
        maker = None if model.data.locations else self.context.maker_of(Artifact.DATASET)
        prepared = getattr(maker and maker.settings, "sequence_length", None)
        width = model.max_context_width or prepared or DEFAULT_WIDTH
        return min(width, (architecture and architecture.positions) or width)

    def load(self, architecture: Architecture) -> Load:
        """Describes a step as the workload would train this model, on examples of the full width."""
        model, layout, peft = self.settings.model, self.layout, self.settings.model.peft
        strategy, shard_degree = strategy_of(model, layout)
        precision = self.settings.trainer.precision
        is_old = self.on_gpu and any(name in self.context.instance.device_name for name in _WITHOUT_BF16)
        if precision is None and self.on_gpu:
            precision = "fp32" if is_old and (strategy == "fsdp" or layout.tensor_degree > 1) else "bf16"
        prompt = peft.virtual_tokens if peft.peft_type in PROMPT_METHODS else 0
        # The kernel for GPUs is flash attention, which takes 16 bits and came with bf16.
        has_kernel = not (is_old or (self.on_gpu and precision == "fp32") or model.attn_implementation)
        return Load(
            architecture,
            rows=self.micro_batch,
            width=math.ceil((self._width(architecture) + prompt) / layout.context_degree),
            precision=2 if precision in ("bf16", "fp16", "fp8") else 4,
            strategy=strategy,
            ranks=layout.sharding_ranks,
            shard_degree=shard_degree,
            tensor_degree=layout.tensor_degree,
            expert_degree=model.expert_model_parallel_degree,
            context_degree=layout.context_degree,
            accumulates=self.global_batch > layout.data_parallel * self.micro_batch,
            checkpointing=model.activation_checkpointing is True,
            selective=SELECTIVE in self.speedups.names,
            chunked_loss=CHUNKED in self.speedups.names and architecture.is_causal,
            adapter=peft.peft_type
            and Adapter(peft.peft_type, peft.rank, peft.target_modules, peft.dropout > 0, prompt),
            optimizer=model.optim.name,
            attention=model.attn_implementation,
            skips_documents=bool(self.rows and model.data.packing)
            and has_kernel
            and architecture.can_skip_documents,
            on_gpu=self.on_gpu,
        )

    def caveat(self, load: Load) -> str:
        """Returns why the estimate is too rough to refuse a launch on, or nothing if it is not."""
        if load.model.rough:
            return load.model.rough
        if self.settings.model.deepspeed_config:
            return "it does not read deepspeed_config"
        if load.tensor_degree > 1:
            return "it divides the layers evenly by the tensor-parallel degree"
        if load.adapter and not load.adapter.targets and any(block.experts for block in load.model.blocks):
            return "it leaves out any adapters on the experts"
        return ""

    def fit_of(self, architecture: Architecture) -> Fit:
        """Compares the memory that this model would need here with the memory that one process has."""
        load, instance = self.load(architecture), self.context.instance
        if self.on_gpu or instance.device is Device.TRAINIUM:
            mib, sharing = instance.device_memory_mib, instance.cores_per_device
        else:
            mib, sharing = instance.memory_mib, self.layout.processes_per_node
        tokens = self.global_batch * load.rows // self.micro_batch * load.width * load.context_degree
        return Fit(
            estimate(load), mib and mib * 2**20 // sharing, self.layout.unit, tokens, self.caveat(load)
        )

    @cached_property
    def fit(self) -> Fit:
        """Returns the fit of the stage's own model. It has no estimate if the architecture is unknown."""
        try:
            fit = self.fit_of(self.model_config.read())
        except UnknownArchitectureError as why:
            return Fit(None, None, self.layout.unit, self.global_batch * self._width(None), str(why))
        stored = (self.model_config.fields or {}).get("quantization_config")
        if not stored or (isinstance(stored, dict) and stored.get("quant_method") in _WIDENED):
            return fit
        return replace(
            fit, caveat=", and ".join(filter(None, [fit.caveat, "the stored weights are quantised"]))
        )
