"""Gives each job its forecast."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from launcher.plan import Job
from launcher.planning.fingerprints import Stamps
from launcher.planning.forecasting import timing
from launcher.planning.forecasting.history import History
from launcher.planning.forecasting.steps import Batch, whole_steps
from launcher.planning.forecasting.training_data import Effort, epoch_for
from launcher.planning.prices import price_of
from launcher.planning.schema import Config
from launcher.runs.stamps import digest, stamp_of
from launcher.settings.kinds import Device
from launcher.stages.base import Stage
from launcher.stages.training.stage import Training
from validations.forecast import Forecast, Range, Work
from validations.types import format_duration

if TYPE_CHECKING:
    from launcher.planning.data.epochs import Epoch

_NOT_YET = "unknown until a like stage has run on this hardware"
_SELECTING_VALIDATIONS = 20
_SAGEMAKERS_LIMIT = 86400


@dataclass
class Findings:
    """Keeps what files and earlier runs have said, for all points of a sweep."""

    histories: dict[str, History] = field(default_factory=dict)
    epochs: dict[tuple[str, Effort], "Epoch | str"] = field(default_factory=dict)


@dataclass
class Forecaster:
    config: Config
    findings: Findings
    stamps: Stamps
    effort: Effort | None = None
    """By default a dry run glances at the data, and a launch reads more."""
    _outputs: dict[str, str] = field(default_factory=dict)
    """Maps each stage to a digest of what its output means for the time of later ones."""

    def completed(self, jobs: Sequence[Job], stages: Sequence[Stage[Any]]) -> tuple[Job, ...]:
        by_name = {stage.context.name: stage for stage in stages}
        return tuple(replace(job, forecast=self.of(by_name[job.name], job)) for job in jobs)

    def of(self, stage: Stage[Any], job: Job) -> Forecast:
        """Forecasts one stage. The stages that it takes from must have had their turn."""
        found, seconds, fixed = self._training(stage, job) if isinstance(stage, Training) else self._other(job)
        price = price_of(job, self.config, stage.context.single_machine)
        if seconds is None:
            return replace(found, basis=(*found.basis, price.basis))
        allocations, sentences = self._allocations(job, seconds, fixed)
        hours = (seconds + fixed * (allocations - 1) if fixed else seconds) * (1 / 3600)
        return replace(
            found,
            hours=hours,
            dollars=None if price.dollars_per_hour is None else hours * (job.nodes * price.dollars_per_hour),
            allocations=allocations,
            basis=(*found.basis, price.basis, *sentences),
        )

    @property
    def _history(self) -> History:
        folder = self.config.launch.base_results_dir
        if folder not in self.findings.histories:
            self.findings.histories[folder] = History(folder)
        return self.findings.histories[folder]

    def _read_by(self, job: Job, only: str = "") -> list[object]:
        """Returns the stamps of the job's files, of those keys that hold `only`."""
        stamps, paths = self.stamps, [p for key, own in job.reads.items() if only in key for p in own]
        for path in set(map(job.on_host, paths)) - stamps.keys():
            stamps[path] = stamp_of(path)
        return [stamps[job.on_host(path)] for path in paths]

    def _hardware(self, job: Job) -> list[object]:
        """Processes on CPUs share the cores and the memory's bandwidth, so their number is part of the hardware."""
        if job.device is not Device.CPU:
            return [job.instance.device_name]
        settings = self.config.cluster.settings
        where = [getattr(settings, key, None) for key in ("ssh", "partition", "cpu_partition", "cpus_per_task")]
        return [self.config.cluster.name, *where, job.instance.name, job.instance.vcpus, job.processes_per_node]

    def _other(self, job: Job) -> tuple[Forecast, Range | None, None]:
        settings = {name: value for name, value in job.config.items() if name not in ("run", "needs")}
        inputs = [self._outputs.get(taken.stage) for taken in job.inputs]
        self._outputs[job.name] = own = digest(job.stage_class, settings, self._read_by(job), inputs)
        work = Work(digest(own, self._hardware(job), job.nodes, job.processes_per_node))
        found = timing.whole_from_history(self._history.of(job.name, work.like))
        seconds, basis = found or (None, "Time: unknown until it has run with the same settings and hardware.")
        return Forecast(basis=(basis,), work=work), seconds, None

    def _training(self, stage: Training, job: Job) -> tuple[Forecast, Range | None, Range | None]:
        model, architecture = stage.settings.model, stage.model_config.read_if_known()
        inputs = {taken.name: self._outputs.get(taken.stage) for taken in job.inputs}
        origin = [model.hf_model_name_or_path, model.tokenizer, model.is_new, inputs.get("model")]
        data = digest(
            [job.config["model"]["data"], self._read_by(job, ".data."), inputs.get("data"), job.mounts],
            [*origin, architecture and architecture.vocabulary, stage.width, bool(stage.rows)],
            [stage.record_shape, getattr(stage, "section", ""), job.device is Device.TRAINIUM],
            job.config.get("grpo", {}).get("num_generations"),
        )
        size = architecture and (architecture.model_type, architecture.parameters)
        self._outputs[job.name] = digest(data, size, model.peft.peft_type)

        # The work in a step always comes from a glance, so that runs that are compared have made the same errors.
        glanced = self._epoch(stage, job, data, Effort.GLANCE)
        batch = Batch(stage, None if isinstance(glanced, str) else glanced)
        steps, of_steps = self._steps(batch, job, data, glanced)
        step = architecture and batch.step(architecture)
        assumed = step and timing.from_arithmetic(job, batch, step)
        cost = assumed.step.middle if assumed else step.cost_on_cpus() if step else None
        work = Work(
            like=digest(
                self._hardware(job),
                [job.stage_class, stage.on_gpu, getattr(stage.settings, "mode", None)],
                [architecture.model_type if architecture else origin, model.peft.peft_type],
                [stage.settings.trainer.precision, model.uses_deepspeed, model.tensor_model_parallel_degree],
            ),
            data=data,
            parameters=architecture.parameters if architecture else 1,
            ranks=stage.layout.processes,
            cost=cost or batch.tokens / stage.layout.processes,
            batch=batch.size,
            guessed_tokens=batch.tokens if batch.epoch is None else None,
            validation=batch.validation,
            interval=_interval(stage, steps),
        )
        found = timing.from_history(work, self._history.of(job.name, work.like), batch) or assumed
        forecast = Forecast(steps and round(steps.middle), steps_range=steps, work=work)
        if not found:
            return replace(forecast, basis=(of_steps, f"Speed: {_NOT_YET}.")), None, None
        each = found.step * work.with_validations
        forecast = replace(forecast, seconds_per_step=each, basis=(of_steps, found.basis))
        fixed = found.fixed + found.step * (2 * work.validation)
        return forecast, steps and fixed + each * steps, found.fixed

    def _epoch(self, stage: Training, job: Job, data: str, effort: Effort) -> "Epoch | str":
        if (data, effort) not in self.findings.epochs:
            self.findings.epochs[data, effort] = epoch_for(stage, job, effort)
        return self.findings.epochs[data, effort]

    def _steps(self, batch: Batch, job: Job, data: str, glanced: "Epoch | str") -> tuple[Range | None, str]:
        stage, key = batch.stage, batch.stage.context.key
        sooner = "; early stopping may end it sooner" if stage.settings.exp_manager.patience else ""
        if fixed := batch.fixed_steps:
            return Range.around(fixed[0]), f"Steps: set by {fixed[1]}{sooner}."
        epochs = stage.settings.trainer.max_epochs
        start = f"Steps: {epochs:g} epoch{'' if epochs == 1 else 's'}"
        effort = self.effort or (Effort.GLANCE if self.config.launch.dry_run else Effort.LAUNCH)
        epoch = glanced if isinstance(glanced, str) else self._epoch(stage, job, data, effort)
        counted = None if isinstance(epoch, str) else replace(batch, epoch=epoch).steps_in_an_epoch
        seen = batch.steps_in_an_epoch_after(self._history.of(job.name, data))
        if seen and (not counted or seen[0].high / seen[0].low < counted.high / counted.low):
            return whole_steps(epochs, seen[0]), f"{start}, as long as in {seen[1]}{sooner}."
        if isinstance(epoch, str) or not counted:
            return None, f"Steps: unknown, since {epoch}. {key}.trainer.max_steps sets them, and a short run finds them."
        return whole_steps(epochs, counted), f"{start} of {epoch.basis}{sooner}."

    def _allocations(self, job: Job, seconds: Range, fixed: Range | None) -> tuple[int, list[str]]:
        """Returns the jobs that the time limit makes of a stage, and what the plan says of that."""
        cluster = self.config.cluster
        limit = job.time_limit or (_SAGEMAKERS_LIMIT if cluster.name == "sm_jobs" else None)
        if not limit or seconds.high <= limit:
            return 1, []
        start = f"Time limit: {format_duration(limit)}"
        is_slurm = cluster.name == "slurm"
        grace = min(cluster.settings.grace(job.resources.grace), limit / 4) if is_slurm else 0
        if fixed is None or (useful := limit - grace - fixed.middle) <= 0:
            return 1, [f"{start} {'is' if seconds.middle > limit else 'may be'} too short. Raise run.time_limit."]
        low, middle, high = (max(1, math.ceil((one - fixed.middle) / useful)) for one in vars(seconds).values())
        count = f"{middle:,} allocations" if middle > 1 else "1 allocation"
        spread = f" ({low:,} to {high:,})" if low < high else ""
        then = "Each goes on from the last by itself" if is_slurm else "At the limit it fails, and `resume` goes on"
        return middle, [f"{start} means {count}{spread}. {then}."] if high > 1 else []


def _interval(stage: Training, steps: Range | None) -> int | None:
    """Returns the steps between validations, if there are any besides the first and the last."""
    interval = stage.settings.trainer.val_check_interval
    if steps and not interval and stage.settings.exp_manager.selection_key:
        interval = math.ceil(steps.middle / _SELECTING_VALIDATIONS)
    return interval if interval and not (steps and steps.middle <= interval) else None
