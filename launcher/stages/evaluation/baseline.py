"""Works out what an evaluation measures when it stands before the training that it is to be compared with."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from launcher.settings.evaluation import EvaluationSettings
from launcher.settings.example_data import PromptFormat
from launcher.settings.model_source import MODEL_KEY, ModelSource
from launcher.settings.training import ModelSettings, TrainingSettings
from launcher.stages.base import Stage
from launcher.stages.data_flow import taken_by
from launcher.stages.evaluation.trained_data import Trainer, trainers_of
from launcher.stages.registry import STAGES
from validations.errors import Fault

_OF_THE_MODEL = ("hf_model_name_or_path", "revision", "hf_access_token", "trust_remote_code")


@dataclass(frozen=True)
class Baseline:
    """Describes the training that is yet to come."""

    trainers: Sequence[Trainer]
    """These stages will train the model, the latest first."""
    counterpart: Stage[Any] | None
    """This is the evaluation of the trained model."""
    gives_model: bool
    """If true, nothing else gives the evaluation a model, and it takes the one that training starts from."""

    @classmethod
    def of(cls, stage: Stage[Any]) -> "Baseline | None":
        if _is_trained_here(stage):
            return None
        later = stage.context.later()
        gives_model = not (stage.settings.model.hf_model_name_or_path or taken_by(stage, "model"))
        evaluations = [s for s in later if isinstance(s.settings, EvaluationSettings) and _is_trained_here(s)]
        if alike := [s for s in evaluations if type(s) is type(stage)] or evaluations:
            return cls(trainers_of(alike[-1]), alike[-1], gives_model)
        first = [Trainer(s) for s in later if isinstance(s.settings, TrainingSettings)][:1]
        # With no name of its own and nothing to be compared with, it is more likely listed in the wrong place.
        is_meant = stage.context.name not in STAGES.built_in
        return cls(first, None, gives_model) if first and gives_model and is_meant else None

    @property
    def first(self) -> Trainer:
        return self.trainers[-1]

    @property
    def _start(self) -> ModelSettings:
        return self.first.stage.settings.model

    def model(self, own: ModelSource) -> ModelSource:
        """Returns the model that training starts from. What the evaluation's own keys say of it stays."""
        theirs = {name: getattr(self._start, name) for name in _OF_THE_MODEL if not getattr(own, name)}
        return own.model_copy(update=theirs)

    def prompt_format(self) -> dict[str, Any]:
        """Returns the keys that the trained model will have saved, where each stage's go over the earlier ones'."""
        found: dict[str, Any] = {}
        for data in (trainer.stage.settings.model.data for trainer in reversed(self.trainers)):
            arguments = found.get("chat_template_kwargs", {}) | data.chat_template_kwargs
            given = {name: getattr(data, name) for name in PromptFormat.model_fields}
            found |= {name: value for name, value in given.items() if value is not None}
            found["chat_template_kwargs"] = arguments
        return found

    def faults(self, stage: Stage[Any], data_makers: Sequence[str]) -> Iterator[Fault]:
        """Refuses what does not exist yet when `stage` runs. It reads the outputs of `data_makers`."""
        name, key = stage.context.name, f"{stage.context.key}.{MODEL_KEY}"
        if self.gives_model and self._start.is_new:
            problem = f"{self.first.name} starts from random weights, so {name} has no model to evaluate"
            later = self.counterpart.context.key if self.counterpart else "evaluation"
            cure = (
                f"Remove {name} from `stages`: after {self.first.name}, {later}.compare_with_base=true also scores "
                f"the untrained model. Or set {key}"
            )
            yield Fault(key, problem, cure)
            return
        start = taken_by(self.first.stage, "model") if self.gives_model else None
        earlier = {one.context.name for one in stage.context.earlier}
        for maker in dict.fromkeys([*([start.stage] if start else []), *data_makers]):
            if maker not in earlier:
                problem = f"{name} needs the output of {maker}, as the stages that it is compared with do"
                yield Fault("stages", problem, f"Put {maker} before {name}")


def _is_trained_here(stage: Stage[Any]) -> bool:
    """Returns whether this run trains the stage's model. One from `from_run` is a starting model like any other."""
    return any(not trainer.stage.context.is_outside for trainer in trainers_of(stage))
