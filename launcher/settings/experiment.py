"""Defines a recipe's `exp_manager`: its checkpoints, early stopping and loggers."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from validations.types import AbsolutePath, Duration, Settings

_USUAL_PATIENCE = 3


def _monitored(name: object) -> object:
    """Accepts the name under which the validation loss is logged, beside NeMo's."""
    return "val_loss" if name == "eval_loss" else name


class CheckpointSettings(Settings):
    every_n_train_steps: int = Field(0, ge=0)
    """Steps between checkpoints; 0 leaves it to the clock."""
    train_time_interval: Duration | Literal["auto"] | None = Field("30m", validate_default=True)
    """The longest time without a checkpoint. `auto` follows the cost of one, and the faults so far."""
    save_top_k: int = Field(2, ge=-1)
    """How many of the newest to keep, besides the best. -1 keeps all; 0 takes one only when the job is about
    to be ended."""
    save_last: bool = True
    """Take one after the last step."""
    monitor: Annotated[Literal["step", "val_loss"] | None, BeforeValidator(_monitored)] = None
    """`val_loss` keeps and publishes the step with the lowest validation loss, and `step` publishes the last.
    By default `step`, or `val_loss` with early stopping."""
    mode: Literal["min", "max"] | None = None
    """It follows from `monitor`: `max` for `step`, `min` for `val_loss`. The other is refused."""


class EarlyStoppingSettings(Settings):
    patience: int | None = Field(None, ge=1)
    """Stop after this many validations in a row without improvement. By default 3."""
    min_delta: float | None = Field(None, ge=0, allow_inf_nan=False)
    """The loss must fall by more than this to count as an improvement. By default 0."""
    monitor: Annotated[Literal["val_loss"] | None, BeforeValidator(_monitored)] = None
    """Only `val_loss` can be followed."""
    mode: Literal["min"] | None = None
    """Only `min` suits a loss."""


class ExperimentSettings(Settings):
    exp_dir: AbsolutePath | None = None
    """A folder, on other storage than the run's, below which `output/` and `checkpoints/` go."""
    checkpoint_callback_params: CheckpointSettings = CheckpointSettings()
    """When to take checkpoints, and how many to keep."""
    create_early_stopping_callback: bool | None = None
    """Stop once the validation loss no longer falls. By default, if any `early_stopping_callback_params` is set."""
    early_stopping_callback_params: EarlyStoppingSettings = EarlyStoppingSettings()
    """When to stop early."""
    create_tensorboard_logger: bool = False
    """Write TensorBoard events to the stage's `tensorboard/`."""
    create_mlflow_logger: bool = False
    """Log to MLflow, as `MLFLOW_TRACKING_URI` and `MLFLOW_EXPERIMENT_NAME` in `env_vars` say."""
    create_wandb_logger: bool = False
    """Log to Weights & Biases, as `WANDB_PROJECT` in `env_vars` says. `WANDB_API_KEY` is passed on."""

    @property
    def patience(self) -> int | None:
        """Returns the number of validations without improvement that ends training, or None if none does."""
        stopping, is_on = self.early_stopping_callback_params, self.create_early_stopping_callback
        if is_on is None:
            given = (stopping.patience, stopping.min_delta, stopping.monitor, stopping.mode)
            is_on = any(value is not None for value in given)
        return (stopping.patience or _USUAL_PATIENCE) if is_on else None

    @property
    def keeps_best(self) -> bool:
        monitor = self.checkpoint_callback_params.monitor
        return monitor == "val_loss" if monitor else self.patience is not None

    @property
    def selection_key(self) -> str | None:
        """Returns the key that makes training follow the validation loss, if any does."""
        if self.checkpoint_callback_params.monitor == "val_loss":
            return "exp_manager.checkpoint_callback_params.monitor"
        if self.create_early_stopping_callback:
            return "exp_manager.create_early_stopping_callback"
        return "exp_manager.early_stopping_callback_params" if self.patience else None

    @property
    def loggers(self) -> tuple[str, ...]:
        """Returns the loggers that are on, by the names that transformers and pip both use."""
        switches = {
            "tensorboard": self.create_tensorboard_logger,
            "mlflow": self.create_mlflow_logger,
            "wandb": self.create_wandb_logger,
        }
        return tuple(name for name, is_on in switches.items() if is_on)
