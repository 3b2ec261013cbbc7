"""Holds a training stage against the memory of its devices: its load, the plan's lines, and the refusal."""

from collections.abc import Iterator
from dataclasses import replace

from launcher.plan import Artifact
from launcher.settings.kinds import Device
from launcher.settings.training import PROMPT_METHODS, AutoNodes
from launcher.settings.training_rules import DEFAULT_WIDTH, strategy_of
from launcher.stages.model_configs import ModelConfig
from launcher.stages.training.fitting import Search
from launcher.stages.training.sized import SizedStage
from validations.errors import Fault
from validations.memory.architecture import Architecture
from validations.memory.estimate import estimate
from validations.memory.load import Adapter, Load
from validations.memory.model_types import UnknownArchitectureError
from validations.memory.verdict import Fit, in_units

_WITHOUT_BF16 = ("K80", "T4", "V100")
_OTHERS_IN_A_REFUSAL = 2


def width_of(stage: SizedStage, model: Architecture | None) -> int:
    maker = stage.context.maker_of(Artifact.DATASET) if not stage.settings.model.data.train_dir else None
    prepared = getattr(maker and maker.settings, "sequence_length", None)
    width = stage.settings.model.max_context_width or prepared or DEFAULT_WIDTH
    return min(width, (model and model.positions) or width)


def load_of(stage: SizedStage, architecture: Architecture) -> Load:
    """As the workload would train this model, on examples of the full width."""
    model, layout, peft = stage.settings.model, stage.layout, stage.settings.model.peft
    strategy, shard_degree = strategy_of(model, layout)
    precision = stage.settings.trainer.precision
    if precision is None and stage.on_gpu:
        is_old = any(name in stage.context.instance.device_name for name in _WITHOUT_BF16)
        precision = "fp32" if is_old and (strategy == "fsdp" or layout.tensor_degree > 1) else "bf16"
    prompt = peft.virtual_tokens * (peft.peft_type in PROMPT_METHODS)
    return Load(
        architecture,
        rows=model.train_batch_size,
        width=width_of(stage, architecture) + prompt,
        precision=2 if precision in ("bf16", "fp16") else 4,
        strategy=strategy,
        ranks=layout.data_parallel,
        shard_degree=shard_degree,
        tensor_degree=layout.tensor_degree,
        accumulates=stage.global_batch > layout.data_parallel * model.train_batch_size,
        checkpointing=model.activation_checkpointing,
        adapter=peft.peft_type
        and Adapter(peft.peft_type, peft.rank, peft.target_modules, peft.dropout > 0, prompt),
        optimizer=model.optim.name,
        attention=model.attn_implementation,
        on_gpu=stage.on_gpu,
    )


def fit_of(stage: SizedStage, architecture: Architecture) -> Fit:
    load, instance = stage.load(architecture), stage.context.instance
    if stage.on_gpu or instance.device is Device.TRAINIUM:
        mib, sharing = instance.device_memory_mib, instance.cores_per_device
    else:
        mib, sharing = instance.memory_mib, stage.layout.processes_per_node
    tokens = stage.global_batch * load.rows // stage.settings.model.train_batch_size * load.width
    return Fit(estimate(load), mib and mib * 2**20 // sharing, stage.layout.unit, tokens, stage.doubt(load))


def own_fit(stage: SizedStage) -> Fit:
    try:
        fit = fit_of(stage, stage.model_config.read())
    except UnknownArchitectureError as why:
        return Fit(None, None, stage.layout.unit, stage.global_batch * width_of(stage, None), str(why))
    config = stage.model_config.fields or {}
    # The published gpt-oss is widened to bf16 as it is loaded.
    is_quantised = config.get("quantization_config") and config["model_type"] != "gpt_oss"
    return replace(fit, doubt="the stored weights are quantised") if is_quantised else fit


def doubt_about(stage: SizedStage, load: Load) -> str:
    if stage.settings.model.deepspeed_config:
        return "it does not read deepspeed_config"
    if load.tensor_degree > 1:
        return "it divides the layers evenly by the tensor-parallel degree"
    if load.adapter and not load.adapter.targets and any(block.experts for block in load.model.blocks):
        return "it leaves out any adapters on the experts"
    return ""


def search_for(stage: SizedStage) -> Search | None:
    architecture = stage.model_config.read_if_known()
    if architecture is None:
        return None
    trainer = stage.settings.trainer
    is_scaled = isinstance(trainer.num_nodes, AutoNodes) and not stage.settings.model.global_batch_size
    return Search(stage, architecture, stage.global_batch * (trainer.nominal_nodes if is_scaled else 1))


def refusals(stage: SizedStage) -> Iterator[Fault]:
    key, fit = stage.context.key, stage.fit
    if isinstance(stage.settings.trainer.num_nodes, AutoNodes):
        problem = f"needs the model's size, but {fit.doubt}"
        if fit.estimate:
            problem = (
                f"finds no number of {stage.context.instance.name} nodes whose memory suffices for this batch"
            )
        yield stage.fault("trainer.num_nodes", problem, _ways_out(stage) + "Set a number", "auto")
    elif stage.context.checks_memory and fit.verdict == "overflow" and stage.on_gpu and not fit.doubt:
        cure = f"{_ways_out(stage)}The verb `fit` shows more. To launch all the same, add skip_checks=memory"
        yield Fault(key, f"does not fit: {_shortfall(stage, fit)}", cure)


def warnings(stage: SizedStage) -> Iterator[str]:
    fit, recipes = stage.fit, ModelConfig(stage.settings.model.architecture).read_if_known()
    if fit.estimate is None and recipes and (assumed := fit_of(stage, recipes)).verdict == "overflow":
        yield f"{stage.context.name} will not fit if its model is the recipe's size: {_shortfall(stage, assumed)}."
    elif fit.verdict in ("near miss", "overflow"):
        likely = "may" if fit.verdict == "near miss" or fit.doubt else "will probably"
        yield (
            f"{stage.context.name} {likely} run out of memory: {_shortfall(stage, fit)}. "
            "The verb `fit` shows settings with more room."
        )


def _shortfall(stage: SizedStage, fit: Fit) -> str:
    needed, present = in_units(fit.estimate.total if fit.estimate else 0), in_units(fit.capacity or 0)
    hardware = f"{stage.layout.total} of {stage.context.instance.name}"
    return f"on {hardware} it needs about {needed} of memory a {fit.unit}, and each has {present}"


def _ways_out(stage: SizedStage) -> str:
    search = search_for(stage)
    if search is None:
        return ""
    same_method = [*filter(None, [search.here()]), *search.elsewhere()[:_OTHERS_IN_A_REFUSAL]]
    lines = [f"      {proposal}\n" for proposal in filter(None, [*same_method, search.lighter()])]
    return f"Each of these lines fits:\n{''.join(lines)}    " if lines else ""
