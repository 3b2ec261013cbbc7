"""Defines the settings of a recipe, which the tuning stages share."""

import math
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, PlainSerializer, WrapValidator

from launcher.settings.base import StageSettings
from launcher.settings.data_source import Fallback
from launcher.settings.example_data import ExampleSource, LabelFormat, PromptFormat
from launcher.settings.experiment import ExperimentSettings
from launcher.settings.launchers import LauncherSettings
from validations.model_config import with_overrides
from validations.secrets import HubToken
from validations.types import (
    Duration,
    Items,
    Line,
    Location,
    Passthrough,
    ReadPath,
    Settings,
    Text,
    TokenCount,
    spell,
)

_MOST_IN_A_RANGE = 4096
_PRECISIONS = {"32": "fp32", "32-true": "fp32", "16": "fp16", "16-mixed": "fp16", "bf16-mixed": "bf16"}


def _precision(value: object) -> object:
    return _PRECISIONS.get(spell(value), value)


class AutoNodes(int):
    """Stands for `auto`, which counts as one node until the stage has chosen a number."""


class NodeRange(int):
    """Stands for a range such as `2-4`, which counts as its most nodes."""

    fewest: int

    @property
    def text(self) -> str:
        return f"{self.fewest}-{int(self)}"


def _read_nodes(value: object, as_number: Callable[[object], int]) -> int:
    if isinstance(value, str) and (match := re.fullmatch(r"(\d+)\s*[-:]\s*(\d+)", value)):
        nodes = NodeRange(match[2])
        nodes.fewest = int(match[1])
        if not 1 <= nodes.fewest <= nodes <= _MOST_IN_A_RANGE:
            raise ValueError(
                f"must go from the fewest nodes to the most, within 1-{_MOST_IN_A_RANGE}, as 2-4 does"
            )
        return nodes if nodes.fewest < nodes else int(nodes)
    return AutoNodes(1) if value == "auto" else as_number(value)


def _write_nodes(nodes: int) -> int | str:
    if isinstance(nodes, NodeRange):
        return nodes.text
    return "auto" if isinstance(nodes, AutoNodes) else nodes


Nodes = Annotated[int, Field(ge=1), WrapValidator(_read_nodes), PlainSerializer(_write_nodes)]
Precision = Literal["bf16", "fp16", "fp32"]
Strategy = Literal["ddp", "fsdp", "zero1", "zero2", "zero3"]
LowRankMethod = Literal["lora", "dora", "qlora_4bit", "qlora_8bit"]
PromptMethod = Literal["prompt_tuning", "p_tuning", "prefix_tuning"]
Method = Literal[LowRankMethod, PromptMethod, "bottleneck", "ia3"]
Fraction = Annotated[float, Field(ge=0, lt=1)]

ALL_LINEAR = "all-linear"
LOW_RANK_METHODS: tuple[Method, ...] = get_args(LowRankMethod)
PROMPT_METHODS: tuple[Method, ...] = get_args(PromptMethod)


class TrainerSettings(Settings):
    num_nodes: Nodes = 1
    """The number of nodes. `auto` picks the fewest that fit, with sharding, micro-batch and accumulation.
    On Slurm, a range such as `2-4` runs on what is free, always with the global batch of the most nodes."""
    nominal_nodes: int = Field(1, ge=1)
    """`auto` keeps the global batch of this many nodes. An override to `auto` puts the recipe's number here."""
    devices: int | None = Field(None, ge=1)
    """Processes on each node. By default one for each GPU, or one on a CPU."""
    accelerator: Literal["gpu", "cpu"] | None = None
    """What to train on; by default the instance's device. A job that is to use GPUs and finds none fails."""
    max_steps: int | None = Field(None, ge=1)
    """Optimiser steps, in place of `max_epochs`."""
    max_epochs: float = Field(1, gt=0)
    """Passes over the data, if there is no `max_steps`."""
    precision: Annotated[Literal[Precision, "fp8"] | None, BeforeValidator(_precision)] = None
    """Of the arithmetic; trained weights stay fp32. By default bf16 on a GPU that has it, fp32 on a CPU.
    `fp8` is bf16 with the blocks' matrix products in FP8."""
    compile: bool | None = None
    """Compile each block, in pre-training and supervised tuning. By default on a GPU."""
    chunked_loss: bool | None = None
    """Hold the logits of only a few targets at a time, when training a causal model. By default on a GPU."""
    tf32: bool = True
    """Let GPUs that have TF32 use it for fp32 matrix products."""
    accumulate_grad_batches: int | None = Field(None, ge=1)
    """Batches in one step. By default 1, or what `model.global_batch_size` needs."""
    gradient_clip_val: float = Field(1.0, ge=0)
    """The largest gradient norm; 0 clips nothing."""
    log_every_n_steps: int = Field(10, ge=1)
    """Steps between lines of metrics.jsonl."""
    val_check_interval: int | None = Field(None, ge=1)
    """Steps between validations. There is always one before the first step and one after the last."""
    limit_val_batches: int | None = Field(None, ge=0)
    """The most batches of one validation on each rank; 0 turns validation off."""
    on_out_of_memory: Literal["shrink", "fail"] = "shrink"
    """`shrink` starts again from the checkpoint with a smaller micro-batch and the same global batch, and then
    with recomputation."""
    on_divergence: Literal["rollback", "fail"] = "rollback"
    """If the loss is not finite, or leaps and stays up, `rollback` goes back to the last good checkpoint and
    skips the batches that led there."""
    leap_threshold: float | None = Field(3.0, ge=1)
    """A leap is a rise of this many times the loss's usual noise. With null, the loss need only be finite."""
    deterministic: bool = False
    """Use only deterministic kernels, so that a repeated or resumed run gives the same bits."""
    process_group_timeout: Duration = Field("30m", validate_default=True)
    """How long a rank waits for the others in one collective call."""
    profile: bool = False
    """Write a trace of rank 0's third to fifth step to `logs/trace.json.gz`, for Perfetto."""
    precompile: bool = True
    """On Trainium: compile all graphs in parallel before training, into the cache."""
    args: Passthrough = Field(default_factory=dict)
    """Any further field of transformers' `TrainingArguments`, such as `neftune_noise_alpha`."""


class Schedule(Settings):
    name: Line = "cosine"
    """A schedule of transformers: `cosine`, `linear`, `constant_with_warmup`, ..."""
    warmup_steps: float = Field(0.03, ge=0)
    """Steps, or below 1 a share of all steps."""
    min_lr: float = Field(0, ge=0)
    """Where `cosine` ends."""

    def warmup_in(self, total_steps: int) -> int:
        """Returns the steps of warm-up. Its first step has the rate 0, so a share never takes all of a run."""
        if self.warmup_steps >= 1:
            return int(self.warmup_steps)
        return min(math.ceil(self.warmup_steps * total_steps), total_steps - 1)


class Optimizer(Settings):
    name: Line = "adamw"
    """`adamw`, or any optimiser of transformers, such as `adafactor` or `adamw_bnb_8bit`."""
    lr: float = Field(2e-5, gt=0)
    """The peak learning rate."""
    weight_decay: float = Field(0, ge=0)
    """Not applied to biases and norms."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """Adam's two decay rates."""
    sched: Schedule = Schedule()
    """How the learning rate moves."""


class PeftSettings(Settings):
    peft_type: Method | None = None
    """The adapter to train in place of the whole model."""
    rank: int = Field(16, ge=1)
    """Of a LoRA update, or the width of a bottleneck."""
    alpha: float | None = Field(None, gt=0)
    """LoRA's update is scaled by alpha / rank. By default twice the rank."""
    dropout: Fraction = 0
    """Within a LoRA or bottleneck adapter."""
    target_modules: Items[Line] = ()
    """The layers to adapt, such as `q_proj`. By default LoRA takes every linear layer but the head."""
    virtual_tokens: int = Field(16, ge=1)
    """The length of a learned prompt or prefix."""
    init_text: Text | None = None
    """Text that prompt tuning starts from, in place of random words."""
    args: Passthrough = Field(default_factory=dict)
    """Any further field of the method's config class in PEFT, such as `use_rslora`."""


class TrainingData(LabelFormat, PromptFormat, ExampleSource):
    packing: bool = True
    """Pack a batch's examples into rows with little padding. None attends to another."""
    concatenate: bool | None = None
    """Join documents into full sequences, where they see each other. By default only in pre-training."""
    loss_on_prompt: bool = False
    """Learn prompts and users' turns too, not only completions and the assistant's turns."""
    special_tokens: Items[Line] = ()
    """Texts to make single tokens, with embeddings that are trained. A new template's are added without this."""
    source_language: Line | None = None
    """For mBART, NLLB and M2M100: the tokenizer's code for the prompts, such as `en_XX`. By default its saved one."""
    target_language: Line | None = None
    """Its code for the completions, such as `de_DE`."""


class ModelSettings(Settings):
    hf_model_name_or_path: Location | None = None
    """A folder or a hub name. Else an earlier stage's model, else `fallback`."""
    fallback: Location | None = None
    """The config's own model, used only if no other is named and no earlier stage makes one."""
    hf_access_token: HubToken = None
    """For a gated or private model or data set. `HF_TOKEN` in the environment serves too."""
    revision: Line | None = None
    """The branch, tag or commit of a hub model."""
    trust_remote_code: bool = False
    """Run the Python code that the model brings with it."""
    gated_models: Items[Line] = ()
    """Hub models whose terms must be accepted first. The plan says so when one of them is used."""
    do_finetune: bool | None = None
    """False starts from random weights, and takes only the config and tokenizer from the named model."""
    architecture: Passthrough = Field(default_factory=dict)
    """Fields of the model's Hugging Face config, with `model_type`. They define a new model; for a
    named one they serve the checks at launch, as long as `name_or_path` here is that model."""
    config_overrides: Passthrough = Field(default_factory=dict)
    """Fields of the model's config to change, such as `attention_dropout`."""
    tokenizer: Location | None = None
    """A folder or hub name. By default the model's; a new model takes the prepared data's, or trains one."""
    seed: int = Field(42, ge=0, lt=2**32)
    """Decides new weights and the order of the data, and with the rank and step, dropout."""
    train_batch_size: int = Field(8, ge=1)
    """Examples in one batch on one device."""
    global_batch_size: int | None = Field(None, ge=1)
    """Examples in one step over all devices. Gradients are accumulated to reach it."""
    tokens_per_step: TokenCount | None = Field(None, ge=1)
    """Tokens in one step over all devices, in full rows of `max_context_width`, in place of a count of examples."""
    tokens_per_pass: TokenCount = Field(4096, ge=1)
    """With `tokens_per_step`: the most that a device computes at once, and at least a row. It decides the memory."""
    fit_tokens_per_step: bool = False
    """Adapt `tokens_per_step` to more devices, small data or a model that needs examples. Our recipes' own is."""
    val_batch_size: int | None = Field(None, ge=1)
    """Examples in one batch of validation. By default a batch is as in training."""
    max_context_width: TokenCount | None = Field(None, ge=4)
    """The most tokens in an example. By default the prepared length or 2048, within the model's limit."""
    fit_context_width: bool = False
    """Lower `max_context_width` to the model's limit, and do not refuse it. Our configs do so for a model of yours."""
    strategy: Strategy | None = None
    """`zero1` to `zero3` are DeepSpeed's. By default `fsdp` if there is a `shard_degree`, else `ddp`."""
    shard_degree: int | None = Field(None, ge=1)
    """The ranks that share one copy of the model under FSDP; by default all. 1 is DDP."""
    tensor_model_parallel_degree: int = Field(1, ge=1)
    """The ranks that split each layer between them, and see the same batch."""
    context_parallel_degree: int = Field(1, ge=1)
    """The ranks that split each row's tokens between them, for long sequences. They share one batch."""
    expert_model_parallel_degree: int = Field(1, ge=1)
    """The ranks that divide a layer's experts between them, and send each other tokens. It implies FSDP."""
    deepspeed_config: ReadPath | None = None
    """A DeepSpeed JSON file of your own. Batch sizes, clipping and precision come from the recipe."""
    activation_checkpointing: bool | Literal["selective", "auto"] | None = None
    """Recompute activations in the backward pass: less memory, more time. `true` recomputes whole blocks, and
    `selective`, the default of pre-training and supervised tuning on a GPU, only their cheap parts.
    `auto` is `selective` where that is sure to fit a GPU, and else `true`."""
    attn_implementation: Line | None = None
    """`sdpa`, `eager`, `flash_attention_2`, ...; by default what transformers picks."""
    optim: Optimizer = Optimizer()
    """The optimiser and its schedule."""
    peft: PeftSettings = PeftSettings()
    """Parameter-efficient tuning."""
    data: TrainingData = TrainingData()
    """Text, prompts and completions, chats, or texts and labels."""

    @property
    def is_new(self) -> bool:
        """Returns whether training starts from random weights."""
        if self.do_finetune is not None:
            return not self.do_finetune
        return not (self.hf_model_name_or_path or self.fallback) and bool(self.architecture)

    @property
    def uses_deepspeed(self) -> bool:
        return self.strategy in ("zero1", "zero2", "zero3")

    @property
    def known_config(self) -> dict[str, Any]:
        """Returns what can be known of the model's config without opening it."""
        named = self.hf_model_name_or_path
        applies = self.is_new if named is None else self.architecture.get("name_or_path") == named
        return with_overrides(self.architecture if applies else {}, self.config_overrides)


class TrainingSettings(StageSettings, LauncherSettings):
    trainer: TrainerSettings = TrainerSettings()
    """The job's shape and length."""
    model: ModelSettings = ModelSettings()
    """The model, its optimiser and its data."""
    exp_manager: ExperimentSettings = ExperimentSettings()
    """Checkpoints and loggers."""

    fixed_by_checkpoints = (
        *("model.hf_model_name_or_path", "model.revision", "model.do_finetune", "model.architecture"),
        *("model.tokenizer", "model.seed", "model.peft", "model.optim.name", "model.fallback"),
        *(f"model.data.fallback.{key}" for key in Fallback.model_fields if key != "max_lost_share"),
        *(
            f"model.data.{key}"
            for key in TrainingData.model_fields
            if key not in ("max_lost_share", "packing", "fallback", "format")
        ),
    )


PEFT_CONFIGS: dict[Method | None, str] = {
    **dict.fromkeys(LOW_RANK_METHODS, "LoraConfig"),
    "ia3": "IA3Config",
    "prefix_tuning": "PrefixTuningConfig",
    "p_tuning": "PromptEncoderConfig",
    "prompt_tuning": "PromptTuningConfig",
}
