"""Defines a recipe's `exp_manager`: its checkpoints and loggers."""

from pydantic import Field

from validations.types import AbsolutePath, Duration, Settings


class CheckpointSettings(Settings):
    every_n_train_steps: int = Field(0, ge=0)
    """Steps between checkpoints; 0 leaves it to the clock."""
    train_time_interval: Duration | None = Field("30m", validate_default=True)
    """The longest time without a checkpoint."""
    save_top_k: int = Field(2, ge=-1)
    """How many of the newest to keep. -1 keeps all; 0 takes one only when the job is about to be ended."""
    save_last: bool = True
    """Take one after the last step."""


class ExperimentSettings(Settings):
    exp_dir: AbsolutePath | None = None
    """A folder, on other storage than the run's, below which `output/` and `checkpoints/` go."""
    checkpoint_callback_params: CheckpointSettings = CheckpointSettings()
    """When to take checkpoints, and how many to keep."""
    create_tensorboard_logger: bool = False
    """Write TensorBoard events to the stage's `tensorboard/`."""
    create_mlflow_logger: bool = False
    """Log to MLflow, as `MLFLOW_TRACKING_URI` and `MLFLOW_EXPERIMENT_NAME` in `env_vars` say."""
    create_wandb_logger: bool = False
    """Log to Weights & Biases, as `WANDB_PROJECT` in `env_vars` says. `WANDB_API_KEY` is passed on."""

    @property
    def loggers(self) -> tuple[str, ...]:
        """Returns the loggers that are on, by the names that transformers and pip both use."""
        switches = {
            "tensorboard": self.create_tensorboard_logger,
            "mlflow": self.create_mlflow_logger,
            "wandb": self.create_wandb_logger,
        }
        return tuple(name for name, is_on in switches.items() if is_on)
