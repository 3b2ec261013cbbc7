"""Works out from the plan what the model of an evaluation was trained on.

A record's content decides whether it is held out, so the same data and settings give the same split in any job.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from launcher.plan import Artifact, Input
from launcher.settings.data_source import DataSource
from launcher.settings.example_data import ExampleSource
from launcher.settings.kinds import Device
from launcher.settings.trained_on import TrainedOn
from launcher.settings.training import TrainingSettings
from launcher.stages.base import Stage
from launcher.stages.data_flow import data_of, taken_by


@dataclass(frozen=True)
class Trainer:
    """Describes the data of a stage that trained the model."""

    stage: Stage[TrainingSettings]

    @property
    def name(self) -> str:
        return self.stage.context.name

    @property
    def data_input(self) -> Input | None:
        return taken_by(self.stage, "data")

    @property
    def shape(self) -> str:
        return str(getattr(self.stage, "record_shape", "example"))

    @property
    def location(self) -> str:
        """Returns where its records come from, in words."""
        return ", ".join(self.locations)

    @property
    def locations(self) -> list[str]:
        return _locations(self.stage.settings.model.data, self.data_input)

    @property
    def apply_chat_template(self) -> bool | None:
        section = getattr(self.stage.settings, str(getattr(self.stage, "section", "")), None)
        return getattr(section, "apply_chat_template", None)

    @property
    def val_share(self) -> float:
        """Returns the share that it holds out. PPO and Trainium do not validate, and so train on every record."""
        if self.stage.context.instance.device is Device.TRAINIUM or hasattr(self.stage.settings, "ppo"):
            return 0.0
        return self.stage.settings.model.data.val_share

    @property
    def is_on_prepared_data(self) -> bool:
        return self.data_input is not None and self.data_input.kind is Artifact.DATASET

    @property
    def holds_out(self) -> bool:
        data = self.stage.settings.model.data
        reading = data if data.locations or self.data_input else data.fallback or data
        has_split = reading.val_split or any(part.val_split for part in data.mixture.values())
        return bool(self.val_share or data.val_dir or has_split or self.is_on_prepared_data)

    def trained_on(self) -> TrainedOn:
        """Describes what it trained on. For prepared data, the stage that prepared it says what was held out."""
        settings, taken = self.stage.settings, self.data_input
        data: DataSource = settings.model.data
        own: dict[str, Any] = {"shape": self.shape, "val_share": self.val_share}
        if taken and self.is_on_prepared_data:
            maker = _named(self.stage, taken.stage)
            data, taken, own = data_of(maker) or DataSource(), taken_by(maker, "corpus"), {"shape": "text"}
        if data.val_dir:
            own |= {"val_dir": None, "val_share": 0.0}
        if data.locations or taken:
            own["fallback"] = None
        return TrainedOn.model_construct(
            **{name: getattr(data, name) for name in ExampleSource.model_fields if hasattr(data, name)} | own,
            apply_chat_template=bool(self.apply_chat_template),
            stage=taken.stage if taken else None,
        )

    def origins(self) -> Iterator[str]:
        """Yields where its records come from, and then where the stages that prepared them took theirs."""
        yield from self.locations
        taken = self.data_input
        while taken:
            maker = _named(self.stage, taken.stage)
            taken = taken_by(maker, "corpus")
            yield from _locations(data_of(maker) or DataSource(), taken)


def trainers_of(stage: Stage[Any]) -> list[Trainer]:
    """Returns the stages of this run that trained the model which `stage` takes, the latest first."""
    trainers = []
    while taken := taken_by(stage, "model"):
        stage = _named(stage, taken.stage)
        if isinstance(stage.settings, TrainingSettings):
            trainers.append(Trainer(stage))
    return trainers


def output_of(stage: str) -> str:
    return f"the output of {stage}"


def _locations(data: DataSource, taken: Input | None) -> list[str]:
    fallback = data.fallback.path if data.fallback else ""
    return data.locations or [output_of(taken.stage) if taken else fallback]


def _named(stage: Stage[Any], name: str) -> Stage[Any]:
    return next(earlier for earlier in stage.context.earlier if earlier.context.name == name)
