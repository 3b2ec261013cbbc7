"""Finds `fit`'s suggestions for a training stage that has run out of memory with nothing left to shrink."""

from dataclasses import replace

from launcher.agent.healing import NOTHING_LEFT
from launcher.config.catalogue import model_named
from launcher.config.compose import Collection
from launcher.config.validate import Draft
from launcher.planning.planner import Planner
from launcher.runs.run import Run
from launcher.runs.status import StageStatus
from launcher.settings.base import with_values
from launcher.stages.training.memory import search_for
from launcher.stages.training.stage import Training
from validations.errors import LauncherError
from validations.memory.verdict import Fit

_MOST_ELSEWHERE = 2


def more_room(run: Run, status: StageStatus) -> list[str]:
    """Returns lines for `status`, or none if the stage has ended otherwise or its model's size is unknown."""
    if status.gave_up != NOTHING_LEFT:
        return []
    try:
        composed = replace(Collection(run.folder).compose(()), resumes=True)
        stages = Planner(Draft(composed, []).validate().config, model_named).stages()
    except LauncherError:
        return []
    stage = next((s for s in stages if s.context.name == status.name and isinstance(s, Training)), None)
    if not (lines := suggestions(stage) if stage else []):
        return []
    return ["By `fit`'s estimate, each of these lines has more room:", *(f"  {line}" for line in lines)]


def suggestions(stage: Training) -> list[str]:
    """Searches as `fit` does, but trusts only what leaves a device emptier than the layout that has failed."""
    search, instance = search_for(stage), stage.context.instance
    if search is None or not stage.on_gpu or not instance.device_memory_mib:
        return []
    least = {"model.train_batch_size": 1, "model.tokens_per_pass": 1, "model.activation_checkpointing": True}
    if not stage.rows:
        least["model.global_batch_size"] = stage.global_batch
    failed = min(1.0, _fullness(replace(stage, settings=with_values(stage.settings, least)).fit))
    smaller = replace(instance, device_memory_mib=int(failed * instance.device_memory_mib))
    cramped = replace(search, stage=replace(stage, context=replace(stage.context, instance=smaller)))
    elsewhere = [proposal for proposal in search.elsewhere() if _fullness(proposal.fit) < 0.9 * failed]
    found = filter(None, [cramped.here(), *elsewhere[:_MOST_ELSEWHERE], cramped.lighter()])
    return [" ".join(proposal.overrides) for proposal in found]


def _fullness(fit: Fit) -> float:
    return fit.estimate.total / fit.capacity if fit.estimate and fit.capacity else 1.0
