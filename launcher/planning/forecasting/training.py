"""Forecasts the steps and the hours of a stage that trains with our own workloads."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from launcher.plan import Job
from launcher.planning.forecasting import timing
from launcher.planning.forecasting.findings import Effort, Findings
from launcher.planning.forecasting.history import History
from launcher.planning.forecasting.steps import Batch, whole_steps
from launcher.planning.forecasting.training_data import epoch_for
from launcher.runs.stamps import digest
from launcher.settings.kinds import Device
from launcher.stages.training.stage import Training
from validations import speed
from validations.forecast import Forecast, Range, Work

_SELECTING_VALIDATIONS = 20
"""A stage that follows its validation loss has this many, unless it sets their interval."""


@dataclass
class TrainingForecast:
    stage: Training
    job: Job
    inputs: Mapping[str, str | None]
    """Maps each input to the `output` of the stage that makes it."""
    data_stamps: Sequence[str | None]
    hardware: object
    history: History
    findings: Findings

    def __post_init__(self) -> None:
        self._model = self.stage.model_config.read_if_known()
        model = self.stage.settings.model
        self._origin = [model.hf_model_name_or_path, model.tokenizer, model.is_new, self.inputs.get("model")]

    @cached_property
    def _data(self) -> str:
        stage, job = self.stage, self.job
        return digest(
            [job.config["model"]["data"], self.data_stamps, self.inputs.get("data"), job.mounts],
            [*self._origin, self._model and self._model.vocabulary, stage.width, bool(stage.rows)],
            [getattr(stage, "section", ""), job.device is Device.TRAINIUM],
            job.config.get("grpo", {}).get("num_generations"),
        )

    @property
    def output(self) -> str:
        size = self._model and (self._model.model_type, self._model.parameters)
        return digest(self._data, size, self.stage.settings.model.peft.peft_type)

    @property
    def _like(self) -> str:
        stage, model = self.stage, self.stage.settings.model
        return digest(
            [speed.VERSION, self.hardware, stage.on_gpu, self.job.stage_class, self.job.config.get("mode")],
            [self._model.model_type if self._model else self._origin, model.peft.peft_type],
            [stage.settings.trainer.precision, model.uses_deepspeed, model.tensor_model_parallel_degree],
        )

    def made(self, effort: Effort) -> tuple[Forecast, Range | None]:
        """Returns the forecast without its dollars, and the seconds that each further start adds."""
        # A step's work always comes from a glance, so that runs that are compared have made the same errors.
        batch, _ = self._batch(Effort.GLANCE)
        steps, of_steps = self._steps(batch, effort)
        step = self._model and batch.step(self._model)
        assumed = step and timing.from_arithmetic(self.job, batch, step)
        ranks = self.stage.layout.processes
        work = Work(
            self._like,
            self._data,
            parameters=self._model.parameters if self._model else 1,
            ranks=ranks,
            cost=assumed.step.middle if assumed else step.cost_on_cpus() if step else batch.tokens / ranks,
            batch=batch.size,
            guessed_tokens=None if batch.epoch else batch.tokens,
            validation=batch.validation,
            interval=self._interval(steps),
        )
        forecast = Forecast(round(steps.middle) if steps else None, steps_range=steps, work=work)
        found = timing.from_history(work, self.history.of(self.job.name, work.like), batch) or assumed
        if not found:
            unknown = "Speed: unknown until a like stage has run on this hardware."
            return replace(forecast, basis=(of_steps, unknown)), None
        each = found.step * work.with_validations
        hours = steps and (found.fixed + found.step * (2 * work.validation) + each * steps) * (1 / 3600)
        return replace(
            forecast, hours=hours, seconds_per_step=each, basis=(of_steps, found.basis)
        ), found.fixed

    def _batch(self, effort: Effort) -> tuple[Batch, str]:
        """Also returns why the data cannot be read, if it cannot."""
        known, key = self.findings.epochs, (self._data, effort)
        if key not in known:
            known[key] = epoch_for(self.stage, self.job, effort)
        epoch = known[key]
        return (Batch(self.stage, None), epoch) if isinstance(epoch, str) else (Batch(self.stage, epoch), "")

    def _steps(self, batch: Batch, effort: Effort) -> tuple[Range | None, str]:
        settings = self.stage.settings
        sooner = "; early stopping may end it sooner" if settings.exp_manager.patience else ""
        if fixed := batch.fixed_steps:
            return Range.around(fixed[0]), f"Steps: set by {fixed[1]}{sooner}."
        epochs = settings.trainer.max_epochs
        opening = f"Steps: {epochs:g} epoch{'' if epochs == 1 else 's'}"
        closer, why_unknown = self._batch(effort)
        counted = closer.steps_in_an_epoch
        seen = batch.steps_in_an_epoch_after(self.history.of(self.job.name, self._data))
        if seen and (not counted or seen[0].high / seen[0].low < counted.high / counted.low):
            return whole_steps(epochs, seen[0]), f"{opening}, as long as in {seen[1]}{sooner}."
        if counted and closer.epoch:
            return whole_steps(epochs, counted), f"{opening} of {closer.epoch.basis}{sooner}."
        return (
            None,
            f"Steps: unknown, since {why_unknown}. Set trainer.max_steps, or let a short run count them.",
        )

    def _interval(self, steps: Range | None) -> int | None:
        """Returns the steps between validations, if there are any besides the first and the last."""
        interval = self.stage.settings.trainer.val_check_interval
        if steps and not interval and self.stage.settings.exp_manager.selection_key:
            interval = math.ceil(steps.middle / _SELECTING_VALIDATIONS)
        return interval if interval and not (steps and steps.middle <= interval) else None
