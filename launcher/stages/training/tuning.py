"""Defines the stages that tune a trained model. They differ only in the methods that they take."""

from collections.abc import Iterable
from dataclasses import replace
from typing import ClassVar, Self

from launcher.settings.base import with_values
from launcher.settings.training import LOW_RANK_METHODS, PROMPT_METHODS, Method
from launcher.stages.training.stage import Training
from validations.errors import Fault


class Tuning(Training):
    methods: ClassVar[tuple[Method | None, ...]]
    """The first method is the default."""

    def settled(self) -> Self:
        if self.settings.model.peft.peft_type or not self.methods[0]:
            return super().settled()
        settings = with_values(self.settings, {"model.peft.peft_type": self.methods[0]})
        return replace(self, settings=settings).settled()

    def check(self) -> Iterable[Fault]:
        yield from super().check()
        model = self.settings.model
        if model.peft.peft_type not in self.methods:
            choices = ", ".join(method or "null" for method in self.methods)
            problem = f"is not a method of the stage {self.context.name}"
            yield self.fault("model.peft.peft_type", problem, f"Use {choices}", model.peft.peft_type)
        if model.is_new:
            cure = "Set it to true, or use the stage training"
            yield self.fault("model.do_finetune", "this stage tunes a trained model", cure, model.do_finetune)


class FineTuning(Tuning):
    methods = (None,)


class AdapterTuning(Tuning):
    @property
    def alternatives(self) -> tuple[str, ...]:
        own = (stage for stage in self.context.earlier if not stage.context.is_outside)
        return tuple(stage.context.name for stage in own if isinstance(stage, AdapterTuning))


class Peft(AdapterTuning):
    methods = LOW_RANK_METHODS


class PromptLearning(AdapterTuning):
    methods = PROMPT_METHODS


class AdapterLearning(AdapterTuning):
    methods = ("bottleneck",)


class IA3Learning(AdapterTuning):
    methods = ("ia3",)
