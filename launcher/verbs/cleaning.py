"""The verb `clean`: works out what finished runs can do without, and deletes it."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from launcher.agent.files import read_json
from launcher.agent.records import State
from launcher.clusters.registry import cluster_of
from launcher.runs import locks, sweep
from launcher.runs.disk_use import original_of
from launcher.runs.outcomes import cleaned_of
from launcher.runs.run import Run
from launcher.runs.status import RunStatus
from launcher.runs.sweep import Sweep
from launcher.settings.dotted import get
from launcher.verbs import cleaning_parts, control
from launcher.verbs.best_point import final_ranking, why_best
from launcher.verbs.cleaning_needs import Needs, Use
from launcher.verbs.cleaning_parts import Kind, Part, Wanted
from validations.errors import UsageError

_MOST_NAMES = 3


@dataclass(frozen=True)
class Kept:
    """Says what is left alone of a run or a sweep, and why."""

    folder: Path
    why: str
    is_refusal: bool = False
    """The user asked for this very run, and cannot have it cleaned, or not all of it."""


@dataclass
class Cleaning:
    """Lists what `clean` deletes and what it keeps."""

    parts: list[Part] = field(default_factory=list)
    objects: list[tuple[Run, Sequence[str]]] = field(default_factory=list)
    """These are the names of each run's objects in its cluster."""
    kept: list[Kept] = field(default_factory=list)

    def sizes(self) -> list[tuple[int, int]]:
        """Returns, for each part, the bytes that it frees and those that stay since they have other hard links."""
        links = Counter((facts.st_dev, facts.st_ino) for part in self.parts for facts in part.files.values())
        sizes = []
        for part in self.parts:
            freed, shared = sum(part.stored.values()), 0
            for facts in part.files.values():
                # A file counts at its first link alone.
                if count := links.pop((facts.st_dev, facts.st_ino), 0):
                    freed += facts.st_size if count >= facts.st_nlink else 0
                    shared += facts.st_size if count < facts.st_nlink else 0
            sizes.append((freed, shared))
        return sizes

    @property
    def freed_bytes(self) -> int:
        return sum(freed for freed, _ in self.sizes())

    def within(self, agreed: "Cleaning") -> "Cleaning":
        """Leaves out what was not part of an earlier survey."""
        parts, folders = {p.identity for p in agreed.parts}, {run.folder for run, _ in agreed.objects}
        objects = [(run, names) for run, names in self.objects if run.folder in folders]
        return Cleaning([part for part in self.parts if part.identity in parts], objects, self.kept)


def survey(targets: Sequence[Run | Sweep], checkpoints: bool, results_dirs: Iterable[Path] = ()) -> Cleaning:
    """Changes nothing. Runs that depend on the targets are looked for beside them, and in `results_dirs`."""
    surveyor = _Surveyor(checkpoints, Needs([run for t in targets for run in t.runs], results_dirs))
    # Sweeps go first, since only as part of its sweep does a point lose its weights.
    for target in sorted(targets, key=lambda target: isinstance(target, Run)):
        if isinstance(target, Sweep):
            surveyor.add_sweep(target)
        else:
            surveyor.add_run(Run.open(target.folder), control.status(target))
    return surveyor.found


def carry_out(cleaning: Cleaning) -> None:
    """Deletes what a survey has found. All of it is of stages that have succeeded, which no `resume` reopens."""
    try:
        for part in cleaning.parts:
            cleaning_parts.remove(part)
        for run, _ in cleaning.objects:
            cluster_of(run).remove_leftovers(run)
    except OSError as error:
        raise UsageError(
            f"cannot clean {error.filename}: {error.strerror}. Mend that, then clean again."
        ) from error


@dataclass
class _Surveyor:
    checkpoints: bool
    needs: Needs
    found: Cleaning = field(default_factory=Cleaning)
    seen: set[str] = field(default_factory=set)

    def _keep(self, target: Run | Sweep, why: str, is_refusal: bool = False) -> None:
        self.found.kept.append(Kept(target.folder, why, is_refusal))

    def _is_new(self, target: Run | Sweep) -> bool:
        count = len(self.seen)
        self.seen.add(os.path.realpath(target.folder))
        return len(self.seen) > count

    def add_sweep(self, target: Sweep) -> None:
        if not self._is_new(target):
            return
        statuses = control.statuses([point.run for point in target.points], in_full=True)
        losers = self._losers(target, statuses)
        for index, (point, status) in enumerate(zip(target.points, statuses, strict=True)):
            self.add_run(point.run, status, is_named=False, has_lost=index in losers)
        if (shared := target.shared) and self._is_new(shared):
            self._keep(shared, "all its files, since the points share them")
            if all(s.state is State.SUCCEEDED for s in statuses) and not self.needs.unfinished[shared.folder]:
                self._add_objects(shared)

    def _losers(self, target: Sweep, statuses: Sequence[RunStatus]) -> set[int]:
        try:
            ranking = final_ranking(target, statuses)
        except UsageError as error:
            self._keep(target, f"the weights of all points, since {str(error).rpartition('. ')[0]}")
            return set()
        best = ranking.order[0]
        winner = target.points[best].run
        losers = {index for index in ranking.order if ranking.key(index) > ranking.key(best)}
        if sum(ranking.succeeded) > 1 and not ranking.measures[0].is_held_out:
            self._keep(target, "the weights of all points, since none has a held-out figure to rank them by")
            return set()
        if any(Kind.WEIGHTS in cleaned_of(winner.folder / stage) for stage in winner.stage_names):
            self._keep(target, "the weights that are left, since the best point has lost its own")
            return set()
        self._keep(winner, f"its weights, as {why_best(ranking)}")
        return losers

    def add_run(self, run: Run, status: RunStatus, is_named: bool = True, has_lost: bool = False) -> None:
        if not self._is_new(run):
            return
        if why := self._why_untouchable(run, status):
            self._keep(run, f"everything, since {why}", is_refusal=True)
            return
        wanted = self._wanted(run, status, is_named, has_lost)
        for stage, kinds in wanted.items():
            self.found.parts += filter(None, (self._part_here(run, stage, kind, kinds) for kind in kinds))
        if not cluster_of(run).shares_files and wanted:
            self._add_stored(run, wanted)
        if status.state is State.SUCCEEDED:
            self._add_objects(run)

    def _why_untouchable(self, run: Run, status: RunStatus) -> str | None:
        if not status.submitted:
            return "it has not been submitted"
        if not status.state.is_over:
            return f"it is {status.state}. Use `wait` or `cancel` first"
        if _is_being_resumed(run):
            return "it is being resumed"
        if _is_shared(run):
            return f"the points of {run.record.sweep} share it. Clean that sweep"
        if others := self.needs.unfinished[run.folder]:
            return f"{_some(others)} it and may still run. Let that succeed, or remove it if it was a dry run"
        return None

    def _wanted(self, run: Run, status: RunStatus, is_named: bool, has_lost: bool) -> Wanted:
        done = [stage.name for stage in status.stages if stage.state is State.SUCCEEDED]
        if left := [name for name in run.stage_names if name not in done]:
            why = f"what `resume` needs to go on with {', '.join(left)}. If you will not resume it, remove its folder"
            elsewhere = (
                ""
                if cluster_of(run).shares_files
                else f" here, and its files on {run.record.cluster}. {_where(run)}"
            )
            self._keep(run, why + elsewhere, is_refusal=is_named)
            return dict.fromkeys(done, (Kind.OPTIMIZER, Kind.TOKENS))
        takes_models = self.checkpoints or has_lost
        if takes_models and (need := self._why_models_stay(run, has_lost)):
            self._keep(run, f"its weights and checkpoints, since {need}", is_refusal=is_named)
            takes_models = has_lost = False
        first = Kind.CHECKPOINTS if takes_models else Kind.OPTIMIZER
        # What the run took `from_run` has folders of its own, with checkpoints.
        inputs = [name for name in run.record.taken if name not in done]
        own = (first, Kind.TOKENS, *([Kind.WEIGHTS] if has_lost else []))
        return {**dict.fromkeys(inputs, (first,)), **dict.fromkeys(done, own)}

    def _why_models_stay(self, run: Run, has_lost: bool) -> str | None:
        if others := self.needs.unseen[run.folder]:
            cure = "Once you have removed that run, clean again"
            return f"{_some(others)} it, and may hold an adapter on it or a link to it in the cluster. {cure}"
        # A losing point's models may rest on each other, so they all stay or all go.
        return next((use.why for use in self._uses_by_others(run)), None) if has_lost else None

    def _uses_by_others(self, run: Run) -> Iterator[Use]:
        return (use for use in self.needs.uses_of(run) if not use.user.samefile(run.folder))

    def _part_here(self, run: Run, stage: str, kind: Kind, kinds: Sequence[Kind]) -> Part | None:
        part = cleaning_parts.part_here(run, stage, kind)
        if not part.folder:
            name = f"{stage}/{cleaning_parts.folder_name(kind)}"
            self._keep(
                run, f"{name}, since it leads out of the run, to {os.path.realpath(run.folder / name)}"
            )
        for use in self._uses_by_others(run) if Kind.WEIGHTS in kinds else self.needs.uses_of(run):
            # A model is loaded without its optimiser, also through a link to its folder.
            is_spared = kind is Kind.OPTIMIZER and (use.is_as_a_model or use.path.is_dir())
            if not is_spared and any(file.is_relative_to(use.path) for file in part.files):
                self._keep(run, f"the {kind} of {stage}, since {use.why}")
                return self._part_here(run, stage, Kind.OPTIMIZER, ()) if kind is Kind.CHECKPOINTS else None
        return part if part.files else None

    def _add_stored(self, run: Run, wanted: Wanted) -> None:
        if original := original_of(run):
            self._keep(run, f"its files on {run.record.cluster}, since it is a copy of {original}")
            return
        if (parts := cleaning_parts.stored_parts(run, wanted)) is None:
            self._keep(run, f"its files on {run.record.cluster}, which `clean` cannot reach. {_where(run)}")
        self.found.parts += parts or ()

    def _add_objects(self, run: Run) -> None:
        if not original_of(run) and (names := cluster_of(run).leftovers(run)):
            self.found.objects.append((run, names))


def _where(run: Run) -> str:
    settings = ((key, get(run.record.cluster_settings, key)) for key in cluster_of(run).fixed_keys)
    places = ", ".join(
        f"cluster.{key}={value}" for key, value in settings if value and isinstance(value, str)
    )
    return f"They lie in the folder {run.record.run_id} there" + (f" ({places})" if places else "")


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return f"{', '.join(names[:_MOST_NAMES])}{more} {'names' if len(names) == 1 else 'name'}"


def _is_being_resumed(run: Run) -> bool:
    try:
        if (file := run.folder / "resume.lock").exists():
            locks.acquire(file, blocking=False).close()
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _is_shared(run: Run) -> bool:
    record = read_json(run.folder.parent / run.record.sweep / sweep.RECORD_FILE) if run.record.sweep else {}
    return os.path.basename(record.get("shared") or "") == run.record.run_id
