"""Gives each job its forecast."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

from launcher.plan import Job
from launcher.planning.fingerprints import Stamps
from launcher.planning.forecasting.findings import Effort, Findings
from launcher.planning.forecasting.history import BETWEEN_STARTS, MOST_COMPARED, History, named, spanning
from launcher.planning.prices import price_of
from launcher.planning.schema import Config
from launcher.runs.stamps import digest, stamp_of
from launcher.settings.kinds import Device
from launcher.stages.base import Stage
from validations.forecast import Forecast, Range, Work
from validations.types import format_duration

_SAGEMAKERS_LIMIT = 86400
_CPU_PLACES = ("ssh", "partition", "cpu_partition", "cpus_per_task")
_TOO_SHORT = "too short for any progress to be saved. Raise run.time_limit."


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
        return tuple(self._completed(by_name[job.name], job) for job in jobs)

    def _completed(self, stage: Stage[Any], job: Job) -> Job:
        forecast = self.of(stage, job)
        too_short = (sentence for sentence in forecast.basis if sentence.endswith(_TOO_SHORT))
        return replace(job, forecast=forecast, warnings=(*job.warnings, *too_short))

    def of(self, stage: Stage[Any], job: Job) -> Forecast:
        """Forecasts one stage. The stages that it takes from must have had their turn."""
        found, start = self._of_training(stage, job) if stage.takes_steps else (self._of_other(job), None)
        price = price_of(job, self.config, stage.context.single_machine)
        if found.hours is None:
            return replace(found, basis=(*found.basis, price.basis))
        allocations, sentences = self._allocations(job, found.hours * 3600, start)
        hours = found.hours + start * ((allocations - 1) / 3600) if start else found.hours
        return replace(
            found,
            hours=hours,
            dollars=None if price.dollars_per_hour is None else hours * (job.nodes * price.dollars_per_hour),
            allocations=allocations,
            basis=(*found.basis, price.basis, *sentences),
        )

    @property
    def _history(self) -> History:
        return self.findings.history_in(self.config.launch.base_results_dir)

    def _stamps_of(self, job: Job, only: str = "") -> list[str | None]:
        """Returns the stamps of the job's files, under the keys that hold `only`."""
        paths = [job.on_host(path) for key, own in job.reads.items() if only in key for path in own]
        self.stamps.update({path: stamp_of(path) for path in paths if path not in self.stamps})
        return [self.stamps[path] for path in paths]

    def _hardware(self, job: Job) -> list[object]:
        """CPUs are known only by where they are. Their processes share the cores, so the number counts too."""
        if job.device is not Device.CPU:
            return [job.instance.device_name]
        cluster = self.config.cluster
        where = (getattr(cluster.settings, key, None) for key in _CPU_PLACES)
        return [cluster.name, *where, job.instance.name, job.processes_per_node]

    def _of_other(self, job: Job) -> Forecast:
        settings = {name: value for name, value in job.config.items() if name not in ("run", "needs")}
        inputs = [self._outputs.get(taken.stage) for taken in job.inputs]
        self._outputs[job.name] = own = digest(job.stage_class, settings, self._stamps_of(job), inputs)
        work = Work(digest(own, self._hardware(job), job.nodes, job.processes_per_node))
        if not (earlier := self._history.of(job.name, work.like)[:MOST_COMPARED]):
            return Forecast(basis=("Time: unknown until it has run with the same settings.",), work=work)
        hours = spanning([one.fixed_seconds / 3600 for one in earlier], BETWEEN_STARTS)
        return Forecast(hours=hours, basis=(f"Time: measured in {named(earlier)}.",), work=work)

    def _of_training(self, stage: Stage[Any], job: Job) -> tuple[Forecast, Range | None]:
        # The launch of a script need not wait for these.
        from launcher.planning.forecasting.training import TrainingForecast
        from launcher.stages.training.stage import Training

        training = TrainingForecast(
            cast(Training, stage),
            job,
            {taken.name: self._outputs.get(taken.stage) for taken in job.inputs},
            self._stamps_of(job, ".data."),
            self._hardware(job),
            self._history,
            self.findings,
        )
        self._outputs[job.name] = training.output
        return training.made(self.effort or (Effort.GLANCE if self.config.launch.dry_run else Effort.LAUNCH))

    def _allocations(self, job: Job, seconds: Range, start: Range | None) -> tuple[int, list[str]]:
        """Returns the jobs that the time limit makes of a stage, and what the plan says of that."""
        cluster = self.config.cluster
        limit = job.time_limit or (_SAGEMAKERS_LIMIT if cluster.name == "sm_jobs" else None)
        if not limit or seconds.high <= limit:
            return 1, []
        opening, is_slurm = f"Time limit: {format_duration(limit)}", cluster.name == "slurm"
        grace = min(cluster.settings.grace(job.resources.grace), limit / 4) if is_slurm else 0
        if start is None or (useful := limit - grace - start.middle) <= 0:
            is_so = "is" if seconds.middle > limit else "may be"
            return 1, [f"{opening} {is_so} {_TOO_SHORT}"]
        low, middle, high = (max(1, math.ceil((one - start.middle) / useful)) for one in seconds.figures)
        count = f"{middle:,} allocations" if middle > 1 else "1 allocation"
        spread = f" ({low:,} to {high:,})" if low < high else ""
        then = (
            "Each goes on from the last by itself"
            if is_slurm
            else "At the limit it fails, and `resume` goes on"
        )
        return middle, [f"{opening} means {count}{spread}. {then}."]
