"""Finds the stages of a new run that an earlier run has done already, or has checkpoints for."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from launcher.agent import adoption, checkpoints
from launcher.config.changes import changes
from launcher.plan import Job, Plan, Taken
from launcher.planning.continuing import has_grown, schedule_note
from launcher.planning.hub_changes import what_may_have_changed
from launcher.planning.schema import Config
from launcher.rendering import to_json
from launcher.runs.outcomes import cleaned_of
from launcher.runs.run import Run, list_runs
from launcher.verbs.earlier_runs import EarlierRun, EarlierStage
from validations.errors import abbreviate


def with_reuse(config: Config, plan: Plan, previous: EarlierRun | None) -> Plan:
    """Marks what is taken from `previous`, which is being run again, and with `reuse=true` from any other run."""
    own = list(previous.stages()) if previous else []
    others = _finished_elsewhere(plan, Path(config.launch.base_results_dir)) if config.launch.reuse else []
    matching = _Matching(config, own, others, dict(plan.taken))
    jobs = tuple(map(matching.settled, plan.jobs))
    kept = frozenset(name for name, taken in matching.taken.items() if taken.part == adoption.RESULT)
    return replace(plan, jobs=jobs, taken=matching.taken, kept=kept, outcomes=matching.outcomes)


def _finished_elsewhere(plan: Plan, results_dir: Path) -> list[EarlierStage]:
    """Returns the stages of runs that share a fingerprint with the plan; first those of the run that shares most."""
    wanted = {job.fingerprint.value for job in plan.jobs} - {None}

    def shared(run: Run) -> int:
        return sum(stage.fingerprint.value in wanted for stage in run.record.stages)

    runs = sorted(filter(shared, reversed(list_runs(results_dir))), key=shared, reverse=True)
    return [stage for run in runs for stage in EarlierRun(run).stages()]


@dataclass
class _Matching:
    config: Config
    own: Sequence[EarlierStage]
    others: Sequence[EarlierStage]
    taken: dict[str, Taken]
    outcomes: dict[str, dict[str, Any]] = field(default_factory=dict)
    inexact: set[str] = field(default_factory=set)
    doubts: dict[str, str] = field(default_factory=dict)

    def settled(self, job: Job) -> Job:
        """Returns the job with a note of what it takes, or of why it has to run."""
        note = self._reuse(job) or self._continue(job) or self._why_not(job)
        is_exact = job.fingerprint.is_exact and self.inexact.isdisjoint([job.name, *job.fingerprint.makers])
        if not is_exact:
            self.inexact.add(job.name)
        is_reused = job.name in self.outcomes
        return replace(
            job,
            notes=(*filter(None, [note]), *(() if is_reused else job.notes)),
            warnings=() if is_reused else job.warnings,
            fingerprint=replace(job.fingerprint, is_exact=is_exact),
        )

    def _reuse(self, job: Job) -> str | None:
        own, others = (self._alike(job, stages, "value") for stages in (self.own, self.others))
        for stage in (*own, *(stage for stage in others if self._still_holds(job, stage))):
            # A script may have nothing to put into its output.
            is_here = any(stage.folder.glob("output/*")) or (job.code and (stage.folder / "output").is_dir())
            if stage.has_lost_its_weights:
                self.doubts[job.name] = f"`clean` has removed its weights from {stage.run.folder.name}"
            elif stage.has_succeeded and (is_here or not self.config.cluster.shares_files):
                self.taken[job.name] = stage.taken(adoption.RESULT)
                self.outcomes[job.name] = dict(stage.earlier.record_of(stage.name))
                if not stage.run.stage(stage.name).fingerprint.is_exact:
                    self.inexact.add(job.name)
                return f"Reused from {stage.run.folder.name}; it takes no job."
        return None

    def _still_holds(self, job: Job, stage: EarlierStage) -> bool:
        """Says whether another run's stage has what a job would make now."""
        if not (stage.has_succeeded and stage.run.stage(stage.name).fingerprint.is_exact):
            return False
        since = datetime.fromisoformat(stage.run.record.hub_as_of or stage.run.record.created)
        if doubt := what_may_have_changed(job, since):
            self.doubts[job.name] = doubt
        return not doubt

    def _continue(self, job: Job) -> str | None:
        for stage in self._alike(job, self.own, "apart_from_length") if "trainer" in job.config else ():
            step = self._last_checkpoint(stage)
            if step and stage.status.state.is_over and has_grown(stage.settings, job.config, step):
                self.taken[job.name] = stage.taken(adoption.CHECKPOINTS)
                note, is_exact = schedule_note(stage.settings, job.config, step)
                if not (is_exact and stage.run.stage(stage.name).fingerprint.is_exact):
                    self.inexact.add(job.name)
                return f"Goes on from step {step:,} of {stage.run.folder.name}. {note}"
            if not step and stage.has_succeeded and has_grown(stage.settings, job.config, 0):
                self.doubts.setdefault(
                    job.name,
                    f"{stage.run.folder.name} has no checkpoint to go on from, perhaps since `clean`",
                )
        return None

    def _last_checkpoint(self, stage: EarlierStage) -> int | None:
        if self.config.cluster.shares_files:
            whole = filter(checkpoints.can_resume, checkpoints.complete(stage.folder / "checkpoints"))
            return max((checkpoints.step_of(folder) or 0 for folder in whole), default=None)
        if cleaned_of(stage.folder) & {"optimizer", "checkpoints"}:
            return None
        steps = (attempt["checkpoint"] for attempt in stage.status.history)
        return max(filter(None, steps), default=None)

    def _alike(self, job: Job, stages: Iterable[EarlierStage], which: str) -> Iterator[EarlierStage]:
        """Yields the stages with the job's fingerprint that were made from the very files which the job would get."""
        wanted, makers = getattr(job.fingerprint, which), job.fingerprint.makers
        if not wanted or any(
            name not in self.taken or self.taken[name].part == adoption.CHECKPOINTS for name in makers
        ):
            return
        places = (self.taken[found.stage].origin or self.taken[found.stage].place for found in job.inputs)
        origins = {(place.run, place.stage) for place in places}
        for stage in stages:
            can_reach = self.config.cluster.shares_files or stage.earlier.is_on_the_cluster_of(self.config)
            if (
                getattr(stage.run.stage(stage.name).fingerprint, which) == wanted
                and stage.input_origins() == origins
            ):
                if can_reach:
                    yield stage
                else:
                    self.doubts[job.name] = f"the files of {stage.run.folder.name} are on another cluster"

    def _why_not(self, job: Job) -> str | None:
        before = next((stage for stage in self.own if stage.name == job.name), None)
        fingerprint = job.fingerprint
        if why := self.doubts.get(job.name):
            return f"Runs again: {why}."
        if fingerprint.why_none:
            cure = "" if "never reused" in fingerprint.why_none else " See run.reusable."
            return f"Is not reused: {fingerprint.why_none}.{cure}"
        if before is None:
            return None
        then = before.run.stage(before.name).fingerprint
        if not then.value:
            return f"Runs again: {before.run.folder.name} has no fingerprint for it."
        if changed := [
            path for path, stamp in fingerprint.files.items() if then.files.get(path, stamp) != stamp
        ]:
            return f"Runs again: {changed[0]} has changed."
        if renewed := [
            name
            for name in fingerprint.makers
            if name not in self.outcomes and not name.startswith(adoption.OUTSIDE)
        ]:
            return f"Runs again, since {renewed[0]} does."
        if then.value != fingerprint.value:
            keys = [change.key for change in changes(before.settings, json.loads(to_json(job.config)), ())]
            return f"Runs again: its settings or inputs have changed{f' ({abbreviate(keys, 3)})' if keys else ''}."
        return f"Runs again: in {before.run.folder.name} it is {before.status.state}, and has left no output here."
