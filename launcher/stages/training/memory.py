"""Refuses or warns of a training stage that does not fit its devices, and suggests settings that do."""

from collections.abc import Iterator

from launcher.settings.training import AutoNodes
from launcher.stages.model_configs import ModelConfig
from launcher.stages.training.fitting import Search
from launcher.stages.training.sized import SizedStage
from validations.errors import Fault
from validations.memory.model_types import UnknownArchitectureError
from validations.memory.verdict import Fit, format_bytes

_OTHERS_IN_A_REFUSAL = 2


def search_for(stage: SizedStage) -> Search | None:
    try:
        architecture = stage.model_config.read()
    except UnknownArchitectureError:
        return None
    trainer = stage.settings.trainer
    is_scaled = isinstance(trainer.num_nodes, AutoNodes) and not stage.settings.model.global_batch_size
    if stage.rows:
        # A recipe's rows grow with the ranks, so the search starts from those of a single one.
        return Search(
            stage, architecture, max(1, (stage.settings.model.tokens_per_step or 0) // stage.rows.width)
        )
    return Search(stage, architecture, stage.global_batch * (trainer.nominal_nodes if is_scaled else 1))


def refusals(stage: SizedStage) -> Iterator[Fault]:
    key, fit = stage.context.key, stage.fit
    if isinstance(stage.settings.trainer.num_nodes, AutoNodes):
        problem = f"needs the model's size, but {fit.caveat}"
        if fit.estimate:
            name = stage.context.instance.name
            problem = f"finds no number of {name} nodes whose memory suffices for this batch"
        yield stage.fault("trainer.num_nodes", problem, _suggestions(stage) + "Set a number", "auto")
    elif stage.context.checks_memory and fit.verdict == "overflow" and stage.on_gpu and not fit.caveat:
        cure = (
            f"{_suggestions(stage)}The verb `fit` shows more. To launch all the same, add skip_checks=memory"
        )
        yield Fault(key, f"does not fit: {_shortfall(stage, fit)}", cure)


def warnings(stage: SizedStage) -> Iterator[str]:
    fit, recipes = stage.fit, ModelConfig(stage.settings.model.architecture).read_if_known()
    if fit.estimate is None and recipes and (assumed := stage.fit_of(recipes)).verdict == "overflow":
        yield f"{stage.context.name} will not fit if its model is the recipe's size: {_shortfall(stage, assumed)}."
    elif fit.verdict in ("near miss", "overflow"):
        likely = "may" if fit.verdict == "near miss" or fit.caveat else "will probably"
        rough = f"That is rough: {fit.caveat}. " if fit.caveat else ""
        yield (
            f"{stage.context.name} {likely} run out of memory: {_shortfall(stage, fit)}. {rough}"
            "The verb `fit` shows settings with more room."
        )


def _shortfall(stage: SizedStage, fit: Fit) -> str:
    needed, present = format_bytes(fit.estimate.total if fit.estimate else 0), format_bytes(fit.capacity or 0)
    hardware = f"{stage.layout.total} of {stage.context.instance.name}"
    return f"on {hardware} it needs about {needed} of memory a {fit.unit}, and each has {present}"


def _suggestions(stage: SizedStage) -> str:
    search = search_for(stage)
    if search is None:
        return ""
    same_method = [*filter(None, [search.here()]), *search.elsewhere()[:_OTHERS_IN_A_REFUSAL]]
    lines = [f"      {proposal}\n" for proposal in filter(None, [*same_method, search.lighter()])]
    return f"Each of these lines fits:\n{''.join(lines)}    " if lines else ""
