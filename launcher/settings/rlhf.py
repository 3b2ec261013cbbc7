"""Defines the settings of the stages that learn from preferences or rewards: a recipe's, plus one section."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PositiveInt

from launcher.settings.training import TrainingSettings
from validations.types import Items, Line, Location, Passthrough, Settings, Text, absolute_path

Reward = Literal["model", "exact_match", "pattern", "number", "function"]
Share = Annotated[float, Field(ge=0, le=1)]

VLLM_MEMORY_SHARE = 0.9
"""vLLM takes this much of a GPU's free memory."""
VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""vLLM makes room for an adapter of one of these ranks."""
_BEYOND_VLLM = {
    "trainer.args": ("generation_kwargs", "repetition_penalty", "cache_implementation"),
    "model.peft.args": (
        *("use_dora", "bias", "lora_bias", "modules_to_save", "trainable_token_indices", "layer_replication"),
        *("r", "rank_pattern", "alpha_pattern", "init_lora_weights"),
    ),
}


def _regular_expression(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"is not a regular expression: {error}") from None
    return text


def _function(text: str) -> str:
    file, _, name = text.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise ValueError("must be a file and a function in it, such as rewards.py:is_correct")
    return f"{absolute_path(file)}:{name}"


def _program(text: str) -> str:
    """The job runs in another folder. A bare name is looked for on its PATH."""
    return absolute_path(text) if "/" in text else text


class Prompting(Settings):
    apply_chat_template: bool | None = None
    """Whether a plain prompt becomes a user's turn. By default as in supervised training; chats always do."""


class RewardModelOptions(Prompting):
    center_coef: float = Field(0.01, ge=0)
    """Pulls the mean score of a pair towards 0, which a preference alone leaves open."""


class ReferenceOptions(Prompting):
    start_tolerance: float | None = Field(None, gt=0)
    """Nats a token by which the policy may differ from its reference or its sampler before the first update. By
    default, what rounding at the run's precision explains."""


class DpoOptions(ReferenceOptions):
    beta: float = Field(0.1, gt=0)
    """The higher, the closer the model stays to the one that it started from."""
    loss_type: Literal["sigmoid", "sigmoid_norm", "hinge", "ipo", "apo_zero", "apo_down"] = "sigmoid"
    """By TRL's names. `trainer.args` takes any further field of its `DPOConfig`."""
    max_prompt_tokens: PositiveInt | None = None
    """A longer prompt is an error. By default, prompt and answers share `model.max_context_width` freely."""
    max_completion_tokens: PositiveInt | None = None
    """A longer answer is an error."""


class RewardModelSource(Settings):
    hf_model_name_or_path: Location | None = None
    """A model with one output, as a folder or a hub name. Else the nearest earlier `rlhf_rm` stage's."""
    revision: Line | None = None
    """The branch, tag or commit of a hub model."""
    trust_remote_code: bool = False
    """Run the Python code that the reward model brings with it."""


class VllmOptions(Settings):
    python: Annotated[Line, AfterValidator(_program)] | None = None
    """The interpreter that has vLLM, as the job sees it. By default the job's own."""
    nodes: int = Field(0, ge=0)
    """Nodes that only sample, which the job takes on top of `trainer.num_nodes`. With 0, vLLM shares the trainer's."""
    tensor_parallel_degree: PositiveInt | None = None
    """GPUs that hold one copy of the policy. By default the fewest that leave room for a cache."""
    args: Passthrough = Field(default_factory=dict)
    """Any further argument of vLLM's `LLM`, such as `enforce_eager`."""


class Sampling(ReferenceOptions):
    engine: Literal["auto", "vllm", "transformers", "layerwise"] = "auto"
    """What samples. `auto` is vLLM on GPUs if the job has it, else transformers. `layerwise` keeps FSDP's weights
    sharded, which is slow."""
    vllm: VllmOptions = VllmOptions()
    """Setting any of these keys asks for vLLM."""
    max_new_tokens: PositiveInt = 256
    """The longest completion. A prompt may take the rest of `model.max_context_width`."""
    temperature: float = Field(1.0, gt=0)
    """Divides the logits."""
    top_k: int = Field(0, ge=0)
    """Sample among this many of the likeliest tokens; 0 means all."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample among the likeliest tokens that have this probability together."""
    kl_coef: float = Field(0.05, ge=0)
    """The price of a nat of divergence from the model that training started from."""
    clip_range: float = Field(0.2, gt=0, lt=1)
    """How far from 1 the ratio of a token's new and old probability may go and still give a gradient."""
    reward_model: RewardModelSource = RewardModelSource()
    """What scores the completions."""

    @property
    def sets_vllm(self) -> bool:
        return self.vllm != VllmOptions()

    @property
    def needs_vllm(self) -> bool:
        return self.engine == "vllm" or self.sets_vllm


def obstacle_to_vllm(settings: TrainingSettings) -> str:
    """Returns why vLLM cannot sample as these settings ask, or nothing if it can."""
    peft = settings.model.peft
    if settings.trainer.deterministic:
        return "its draws need not repeat, as trainer.deterministic asks"
    if peft.peft_type and peft.rank > VLLM_RANKS[-1]:
        return f"it takes no adapter of a rank above {VLLM_RANKS[-1]}"
    given = {"trainer.args": settings.trainer.args, "model.peft.args": peft.args}
    beyond = (f"{key}.{name}" for key, names in _BEYOND_VLLM.items() for name in names if name in given[key])
    return next((f"it would not follow {key}" for key in beyond), "")


class GrpoOptions(Sampling):
    num_generations: int = Field(8, ge=2)
    """Completions of one prompt, which are ranked against each other. Batch sizes count completions."""
    updates_per_rollout: PositiveInt = 1
    """Steps whose completions are sampled at once, from the same weights. The later ones are clipped."""
    importance_cap: float | None = Field(2.0, gt=1)
    """A token's loss is weighted by its probability in the trainer over that in the sampler, up to this. `null`
    weights nothing."""
    rewards: Annotated[Items[Reward], Field(min_length=1)] = ("model",)
    """What is summed to the reward. `exact_match` and `number` compare with the column `answer`."""
    reward_weights: Items[float] = ()
    """One for each of `rewards`; by default all are 1."""
    pattern: Annotated[Text, AfterValidator(_regular_expression)] | None = None
    """For the reward `pattern`: a regular expression to find in the completion."""
    function: Annotated[Line, AfterValidator(_function)] | None = None
    """For the reward `function`: `<file>.py:<name>`. The file's folder travels with the run."""


class DetachedOptions(Settings):
    """Only `mode=detached` reads these keys."""

    num_makers: PositiveInt = 1
    """Detached: the actors that sample and score completions, each on its own device."""
    num_trainers: PositiveInt = 1
    """Detached: the actors that learn, each on its own device, by `model.strategy` and `trainer.precision`."""
    maker_strategy: Literal["resident", "offload"] = "resident"
    """Detached: `offload` keeps a maker's reference and reward model in host memory, and fetches each layer."""
    maker_precision: Literal["bf16", "fp16", "fp32"] | None = None
    """Detached: of the makers' weights. By default bf16 on a GPU that has it, else fp32."""
    max_staleness: int = Field(1, ge=0)
    """Detached: how many steps old the weights behind a rollout may be. With 0 the two sides take turns."""
    max_maker_restarts: int = Field(3, ge=0)
    """Detached: how often each maker is replaced within one attempt."""


class PpoOptions(Sampling, DetachedOptions):
    episodes: PositiveInt | None = None
    """Completions to learn from in all. It wins over `trainer.max_steps`, which counts rollouts."""
    rollout_size: PositiveInt | None = None
    """Completions in one step over all devices: a whole number of global batches, by default one."""
    generation_batch_size: PositiveInt | None = None
    """Completions that one device samples at once. By default all of its share."""
    epochs: PositiveInt = 4
    """Passes over each rollout."""
    gamma: Share = 1.0
    """The discount from one token to the next."""
    gae_lambda: Share = 0.95
    """From 0, which trusts the critic, to 1, which trusts only the rewards."""
    value_clip_range: float = Field(0.2, gt=0)
    """How far a value may move within a step and still give a gradient."""
    missing_eos_penalty: float = Field(0, ge=0)
    """Taken from the score of a completion that `max_new_tokens` cut short."""
    critic_lr: float | None = Field(None, gt=0)
    """By default `model.optim.lr`."""
    critic_from: Literal["reward_model", "policy"] | None = None
    """What the critic starts as. By default the reward model, if that reads the policy's tokens."""


class RewardModelSettings(TrainingSettings):
    rm: RewardModelOptions = RewardModelOptions()
    """How pairs are learned."""


class DpoSettings(TrainingSettings):
    dpo: DpoOptions = DpoOptions()
    """How pairs are learned."""


class GrpoSettings(TrainingSettings):
    grpo: GrpoOptions = GrpoOptions()
    """Sampling and rewards."""


class PpoSettings(TrainingSettings):
    mode: Literal["colocated", "detached"] = "colocated"
    """Whether each process both samples and learns, or Ray actors do one of the two each."""
    ppo: PpoOptions = PpoOptions()
    """Sampling, rewards and updates."""
