"""Lists the keys that are read only under another key's value, and refuses one that is set to no effect."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from launcher.config.keys import defaults_of, types_at
from launcher.config.layers import Layers, Source
from launcher.hardware.catalogue import device_of_family
from launcher.planning.schema import LaunchSettings
from launcher.settings.data_source import Reading, is_hub_name
from launcher.settings.dotted import Tree, get
from launcher.settings.kinds import Device
from launcher.settings.training_rules import lacks_validation_data
from launcher.stages.base import Stage
from launcher.stages.data_flow import data_maker, data_of
from validations.errors import Fault
from validations.types import Settings, unspell

_LOW_RANK = ("lora", "dora", "qlora_4bit", "qlora_8bit")
_PROMPTS = ("prompt_tuning", "p_tuning", "prefix_tuning")
_CHECKPOINTS = "exp_manager.checkpoint_callback_params"
_EARLY_STOPPING = "exp_manager.early_stopping_callback_params"
_FILTERS = ("gopher_repetition", "gopher_quality", "c4_quality", "fineweb_quality")


@dataclass(frozen=True)
class Scope:
    """Holds one validated section of the config, with the run's settings and the stage that it belongs to."""

    key: str
    settings: Settings
    launch: LaunchSettings
    stage: Stage[Any] | None = None

    def at(self, key: str) -> Any:
        value: Any = self.settings
        for name in key.split("."):
            value = getattr(value, name, None)
        return value

    @property
    def method(self) -> str | None:
        """Returns the kind of adapter that is trained. A tuning stage's first method is its default."""
        return self.at("model.peft.peft_type") or getattr(self.stage, "methods", (None,))[0]

    @property
    def model_name(self) -> str:
        return self.at("model.hf_model_name_or_path") or self.at("model.fallback") or ""


@dataclass(frozen=True)
class Condition:
    keys: tuple[str, ...]
    """A key that names a section stands for every key that is set within it."""
    holds: Callable[[Scope], object]
    problem: str
    cure: str = "Remove it"
    """`{}` stands for the section's key."""
    switch: str | None = None
    """This key decides whether it holds. If there is one, files are checked too, unless a later layer set it."""


def _for_methods(name: str, *methods: str) -> Condition:
    cure = f"Remove it, or set {{}}.model.peft.peft_type to {' or '.join(methods)}"
    problem, switch = "this method of tuning does not read it", "model.peft.peft_type"
    return Condition((f"model.peft.{name}",), lambda scope: scope.method in methods, problem, cure, switch)


def _on_the_hub(key: str, name: Callable[[Scope], str | None]) -> Condition:
    return Condition(
        (key,), lambda scope: is_hub_name(name(scope) or ""), "applies only to a name on the hub"
    )


def _from_the_hub(data: str) -> Condition:
    def holds(scope: Scope) -> bool:
        places = list(filter(None, (scope.at(f"{data}.train_dir"), scope.at(f"{data}.val_dir"))))
        return not places or any(map(is_hub_name, places))

    return Condition((f"{data}.revision",), holds, "applies only to a data set on the hub")


def _of_filter(name: str) -> Condition:
    switch = f"filters.{name}.enabled"
    cure = f"Remove it, or set {{}}.{switch}=true"
    return Condition((f"filters.{name}",), lambda scope: scope.at(switch), "that filter is off", cure, switch)


def _is_for_trainium(scope: Scope) -> bool:
    named = (
        scope.at("run.instance_type") or scope.launch.instance_type or scope.at("run.default_instance_type")
    )
    return device_of_family(str(named).strip().lower().removeprefix("ml.")) is Device.TRAINIUM


def _sampler_gives_probabilities(scope: Scope) -> bool:
    grpo, args = scope.at("grpo"), scope.at("trainer.args")
    is_narrowed = grpo.top_k or grpo.top_p < 1 or args.get("min_p")
    lacks = args.get("repetition_penalty", 1) != 1 or (
        grpo.needs_vllm and grpo.temperature != 1 and is_narrowed
    )
    return grpo.importance_cap is None or not lacks


def _fallback_can_validate(scope: Scope) -> bool:
    """The stage's own rules cover other data. They cannot tell whether an earlier stage replaces the fallback."""
    data = scope.at("model.data")
    if (
        not scope.at("exp_manager.selection_key")
        or data.train_dir
        or (scope.stage and data_maker(scope.stage))
    ):
        return True
    return not lacks_validation_data(data, reads_fallback=True)


_STAGE_CONDITIONS = (
    _for_methods("rank", *_LOW_RANK, "bottleneck"),
    _for_methods("alpha", *_LOW_RANK),
    _for_methods("dropout", *_LOW_RANK, "bottleneck"),
    _for_methods("target_modules", *_LOW_RANK, "bottleneck", "ia3"),
    _for_methods("virtual_tokens", *_PROMPTS),
    _on_the_hub("model.revision", lambda scope: scope.model_name),
    _on_the_hub("tokenizer.revision", lambda scope: scope.at("tokenizer.name_or_path")),
    _on_the_hub("grpo.reward_model.revision", lambda s: s.at("grpo.reward_model.hf_model_name_or_path")),
    _on_the_hub("ppo.reward_model.revision", lambda s: s.at("ppo.reward_model.hf_model_name_or_path")),
    *map(_from_the_hub, ("model.data", "data")),
    *(
        Condition(
            tuple(f"{data}.{name}" for name in Reading.model_fields),
            lambda scope, data=data: not scope.at(f"{data}.mixture") or scope.at(f"{data}.val_dir"),  # type: ignore[misc]
            "each data set of a mixture has its own reading keys",
            f"Set it under {{}}.{data}.mixture.<name>",
        )
        for data in ("model.data", "data")
    ),
    Condition(
        ("trainer.nominal_nodes",),
        lambda scope: scope.settings.saved()["trainer"]["num_nodes"] == "auto",
        "applies only to num_nodes=auto",
    ),
    Condition(
        ("model.optim.sched.warmup_steps",),
        lambda scope: scope.at("model.optim.sched.name") != "constant",
        "the schedule constant has no warm-up",
        "Remove it, or set {}.model.optim.sched.name=constant_with_warmup",
    ),
    Condition(
        ("model.optim.betas",),
        lambda scope: not scope.at("model.optim.name").startswith(("adafactor", "adagrad", "rmsprop", "sgd")),
        "this optimiser has none",
    ),
    Condition(
        ("trainer.val_check_interval", "model.val_batch_size"),
        lambda scope: scope.at("trainer.limit_val_batches") != 0,
        "limit_val_batches=0 turns validation off",
    ),
    Condition(
        (f"{_CHECKPOINTS}.every_n_train_steps", f"{_CHECKPOINTS}.train_time_interval"),
        lambda scope: scope.at(f"{_CHECKPOINTS}.save_top_k"),
        "save_top_k=0 takes a checkpoint only when the job is about to be ended",
        f"Remove it, or set {{}}.{_CHECKPOINTS}.save_top_k=1",
    ),
    Condition(
        (f"{_CHECKPOINTS}.monitor", "exp_manager.create_early_stopping_callback", _EARLY_STOPPING),
        _fallback_can_validate,
        "it needs validation data",
        "Set {}.model.data.val_dir, or val_share above 0",
    ),
    Condition(
        (_EARLY_STOPPING,),
        lambda scope: scope.at("exp_manager.patience"),
        "early stopping is off",
        "Remove it, or set {}.exp_manager.create_early_stopping_callback=true",
    ),
    Condition(
        ("model.val_batch_size", "model.data.val_share"),
        lambda scope: not scope.at("ppo"),
        "PPO has no validation",
    ),
    Condition(
        ("model.tokens_per_pass", "model.fit_tokens_per_step"),
        lambda scope: scope.at("model.tokens_per_step"),
        "the batch is counted in examples",
        "Remove it, or set {}.model.tokens_per_step",
    ),
    Condition(
        ("model.data.packing",),
        lambda scope: not any(map(scope.at, ("dpo", "grpo", "ppo", "rm"))),
        "is for supervised training",
    ),
    Condition(
        ("model.peft.dropout",),
        lambda scope: not scope.at("grpo"),
        "GRPO trains without dropout, which would pass for a change of the policy",
    ),
    Condition(
        ("trainer.on_out_of_memory", "trainer.on_divergence", "trainer.leap_threshold"),
        lambda scope: not _is_for_trainium(scope),
        "Trainium's trainer does not heal itself, and fails on a loss that is not finite",
    ),
    Condition(
        ("grpo.importance_cap",),
        _sampler_gives_probabilities,
        "the sampler gives no probabilities under a penalty, nor vLLM with both a temperature and top_k or top_p",
    ),
    Condition(
        ("grpo.pattern",),
        lambda scope: "pattern" in scope.at("grpo.rewards"),
        "no reward reads it",
        "Remove it, or add pattern to {}.grpo.rewards",
        "grpo.rewards",
    ),
    Condition(
        ("tokenizer.sentinels", "tokenizer.sample_characters"),
        lambda scope: getattr(scope.stage, "trains_a_tokenizer", True),
        "applies only to a tokenizer that the stage trains",
        "Remove it, or set {}.tokenizer.vocab_size",
    ),
    Condition(
        ("pile", "mc4"),
        lambda scope: not (scope.at("data.train_dir") or (scope.stage and data_maker(scope.stage))),
        "other data is read in place of that corpus",
    ),
    *map(_of_filter, _FILTERS),
    Condition(
        ("deduplication.n_grams", "deduplication.num_buckets", "deduplication.hashes_per_bucket"),
        lambda scope: scope.at("deduplication.minhash"),
        "only MinHash reads it",
        "Remove it, or set {}.deduplication.minhash=true",
        "deduplication.minhash",
    ),
    Condition(
        ("chat_template", "system_prompt"),
        lambda scope: scope.at("apply_chat_template"),
        "the questions are not put in a chat",
        "Remove it, or set {}.apply_chat_template=true",
    ),
    Condition(
        ("onnx",),
        lambda scope: "onnx" in scope.at("formats"),
        "no ONNX is written",
        "Remove it, or add onnx to {}.formats",
    ),
    Condition(
        ("code_dir",),
        lambda scope: scope.at("entry_script") or scope.at("entry_module"),
        "there is no script to run in it",
        "Set {}.entry_script or entry_module",
    ),
    Condition(
        ("code_dir",), lambda scope: not scope.launch.git.repo_url_or_path, "the code comes from git.*"
    ),
    Condition(
        ("launcher",),
        lambda scope: (
            scope.at("launcher") in ("python", "ray") or not (scope.at("entry_script") or "").endswith(".sh")
        ),
        "a .sh script runs once on each node, under no launcher",
        "Remove it, and call the launcher in the script",
    ),
)

_CLUSTER_CONDITIONS = (
    Condition(
        ("container_runtime", "container_args"),
        lambda scope: scope.launch.container,
        "there is no container",
        "Remove it, or set container",
    ),
    Condition(
        ("gpu_type", "gpus_per_node"),
        lambda scope: scope.at("gpu_request") != "none",
        "gpu_request=none asks Slurm for no GPUs",
    ),
)


def ignored_keys(scope: Scope, tree: Tree, layers: Layers) -> Iterator[Fault]:
    """Yields a fault for each key that has no effect. `tree` is the whole config as given, without defaults."""
    for condition in _STAGE_CONDITIONS if scope.stage else _CLUSTER_CONDITIONS:
        for key in _asked_for(condition, scope, tree, layers):
            if not condition.holds(scope):
                yield Fault(key, f"has no effect: {condition.problem}", condition.cure.format(scope.key))
    if scope.stage:
        yield from _ignored_architecture(scope, layers)
        yield from _ignored_reading_keys(scope.stage, scope, layers)


def _asked_for(condition: Condition, scope: Scope, tree: Tree, layers: Layers) -> Iterator[str]:
    """Yields the condition's keys with which the user asks for something. Turning a thing off does not count."""
    model = type(scope.settings)
    for key in _within(condition.keys, get(tree, scope.key)):
        full = f"{scope.key}.{key}"
        source, value = layers.source(full), unspell(get(tree, full))
        if not value or key == condition.switch or not types_at(model, key.split(".")):
            continue
        if source is Source.TYPED or (
            source is Source.FILE
            and condition.switch
            and layers.rank(full) >= layers.rank(f"{scope.key}.{condition.switch}")
            and value != get(defaults_of(model), key)
        ):
            yield full


def _within(keys: Sequence[str], section: object) -> Iterator[str]:
    for key in keys:
        value = get(section, key)
        yield from (f"{key}.{name}" for name in value) if isinstance(value, dict) else (key,)


def _ignored_architecture(scope: Scope, layers: Layers) -> Iterator[Fault]:
    """Refuses a typed architecture for a named model, unless its `name_or_path` marks it as a description."""
    key = f"{scope.key}.model.architecture"
    is_typed = layers.source(key) is Source.TYPED and layers.source(f"{key}.name_or_path") is not Source.TYPED
    if is_typed and scope.at("model.architecture") and scope.model_name:
        problem = f"has no effect: the job reads the config of {scope.model_name}"
        yield Fault(key, problem, f"Change its fields in {scope.key}.model.config_overrides")


def _ignored_reading_keys(stage: Stage[Any], scope: Scope, layers: Layers) -> Iterator[Fault]:
    """Refuses keys for reading the user's data where the stage reads its fallback, which has its own."""
    data = data_of(stage)
    if not data or not data.fallback or data.locations or data.val_dir or data_maker(stage):
        return
    if scope.at("data") is data and any(map(data_of, stage.context.earlier)):
        return  # an evaluation reads the data of the stage that trained its model
    section = f"{scope.key}.data" if scope.at("data") is data else f"{scope.key}.model.data"
    for name in Reading.model_fields:
        is_typed = layers.source(f"{section}.{name}") is Source.TYPED
        if is_typed and getattr(data, name) != getattr(data.fallback, name):
            problem = f"has no effect: it is for your own data, and the stage reads {data.fallback.path}"
            cure = f"Set {section}.train_dir, or change {section}.fallback.{name}"
            yield Fault(f"{section}.{name}", problem, cure)
