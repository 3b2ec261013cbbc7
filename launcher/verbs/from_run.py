"""Finds the run that `from_run` names, and checks that it has what the new run takes from it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.agent import adoption
from launcher.clusters.registry import cluster_of
from launcher.plan import Outside, Plan
from launcher.planning.edges import awaiting
from launcher.planning.schema import Config
from launcher.verbs.earlier_runs import EarlierRun, EarlierStage, find_run_or_sweep, run_or_best_point
from validations.errors import ConfigError, Fault, UsageError


@dataclass(frozen=True)
class FromRun:
    earlier: EarlierRun
    words: str
    outside: tuple[Outside, ...]

    @classmethod
    def find(cls, reference: str, results_dir: Path) -> "FromRun":
        try:
            run, words = run_or_best_point(find_run_or_sweep(reference, results_dir))
            earlier = EarlierRun(run)
            return cls(earlier, words, earlier.outside())
        except UsageError as error:
            raise ConfigError([Fault("from_run", str(error).rstrip("."), "", reference)]) from None

    def checked(self, config: Config, plan: Plan) -> Plan:
        """Returns the plan with a note of the run, waiting for it if it is still going."""
        if faults := list(self._faults(config, plan)):
            raise ConfigError(faults)
        run, first = self.earlier.run, plan.jobs[0]
        jobs = (replace(first, notes=(*first.notes, f"from_run is {self.words}.")), *plan.jobs[1:])
        going = [stage for stage in self.earlier.status.stages if not stage.state.is_over]
        awaited = awaiting(config, run, filter(None, (stage.job_id for stage in going)))
        return replace(plan, jobs=jobs, after=awaited if going else plan.after)

    def _faults(self, config: Config, plan: Plan) -> Iterator[Fault]:
        earlier, name = self.earlier, self.earlier.run.folder.name
        if not plan.taken:
            cure = "Remove it, or the key that names another model or other data in its place"
            yield Fault("from_run", "has no effect: no stage here takes anything that it makes", cure, name)
        if not earlier.status.submitted:
            yield Fault("from_run", "has not been submitted", "Submit it first", name)
        elif not earlier.status.state.is_over and plan.after and plan.after.run_dir != earlier.run.folder:
            yield Fault(
                "from_run", "is still going, and `after` names something else", "Wait for one of them", name
            )
        elif not (config.cluster.shares_files or earlier.is_on_the_cluster_of(config)):
            cure = "Launch on the same cluster and volume, or copy its output there and name that path"
            yield Fault(
                "from_run", f"has its files where the jobs of {config.cluster_name} do not look", cure, name
            )
        else:
            yield from self._missing_outputs(config, plan)

    def _missing_outputs(self, config: Config, plan: Plan) -> Iterator[Fault]:
        name = self.earlier.run.folder.name
        for stage in (one for one in self.earlier.stages() if adoption.OUTSIDE + one.name in plan.taken):
            if stage.status.state.is_over and not stage.has_succeeded:
                problem = f"its stage {stage.name} is {stage.status.state}"
                yield Fault(
                    "from_run", problem, "Resume it first, or name one of its checkpoints as the model", name
                )
            elif stage.has_lost_its_weights:
                cure = "Name the sweep, for its best point, or `rerun` this point first"
                yield Fault("from_run", f"`clean` has removed the weights of its {stage.name}", cure, name)
            elif config.cluster.shares_files and not _will_be_here(stage):
                cure = "If it ran elsewhere, `fetch` it first; otherwise run it again"
                yield Fault("from_run", f"{stage.folder}/output is empty here", cure, name)


def _will_be_here(stage: EarlierStage) -> bool:
    is_coming = not stage.status.state.is_over and cluster_of(stage.run).shares_files
    return is_coming or any(stage.folder.glob("output/*"))
