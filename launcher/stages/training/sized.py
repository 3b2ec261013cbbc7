"""What the memory estimate and the search for a layout need to know of a training stage."""

from abc import abstractmethod
from dataclasses import dataclass

from launcher.settings.kinds import Device
from launcher.settings.training import TrainingSettings
from launcher.stages.base import Stage
from launcher.stages.model_configs import ModelConfig
from validations.memory.architecture import Architecture
from validations.memory.load import Load
from validations.memory.verdict import Fit
from validations.parallelism import Layout


@dataclass(frozen=True)
class SizedStage(Stage[TrainingSettings]):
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
        )

    @property
    def global_batch(self) -> int:
        model, accumulation = self.settings.model, self.settings.trainer.accumulate_grad_batches or 1
        return model.global_batch_size or self.layout.data_parallel * model.train_batch_size * accumulation

    @property
    @abstractmethod
    def model_config(self) -> ModelConfig: ...

    @property
    @abstractmethod
    def fit(self) -> Fit: ...

    @abstractmethod
    def load(self, architecture: Architecture) -> Load: ...

    @abstractmethod
    def doubt(self, load: Load) -> str: ...

    @abstractmethod
    def fit_of(self, architecture: Architecture) -> Fit: ...
