"""Implements `cluster=slurm cluster.ssh=HOST`. The run lives there, and its folder here mirrors the records."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.agent import cancellation, records
from launcher.clusters.base import CHUNK_BYTES, Cluster, Finding, LogChunk
from launcher.clusters.slurm import mirror, sending
from launcher.clusters.slurm.cluster import SlurmCluster
from launcher.clusters.slurm.travelling import MANIFEST, Placement, results_dir
from launcher.clusters.ssh.connection import Connection, connection_to
from launcher.clusters.ssh.transfer import Folder
from launcher.plan import Plan, SweepPlan
from launcher.rendering import to_json
from launcher.runs import stamps
from launcher.runs.files import stage_files
from launcher.runs.run import Run
from launcher.runs.status import Observation
from validations.errors import ClusterError, Fault, UsageError


class RemoteSlurmCluster(SlurmCluster):
    shares_files = False

    @property
    def login_host(self) -> str | None:
        return self.settings.ssh

    @property
    def machine(self) -> Connection:
        return connection_to(str(self.settings.ssh))

    @property
    def _results(self) -> Folder:
        return Folder(self.machine, results_dir(self.settings))

    def _there(self, plan: Plan) -> Plan:
        return Placement(self.settings, plan).there

    def shared_place(self, plan: Plan) -> str:
        return f"{self.settings.ssh}:{results_dir(self.settings)}"

    def travelling(self, plan: Plan) -> Iterable[str]:
        return Placement(self.settings, plan).inputs

    def stats_of(self, path: str) -> stamps.Stats:
        return self.machine.stats_of(path)

    def check(self, plan: Plan) -> Iterable[Fault]:
        return super().check(self._there(plan))

    def doctor(self, plan: Plan) -> Iterable[Finding]:
        subject = f"a login on {self.settings.ssh}"
        try:
            folder = self._results.path
            is_writable = self.machine.can_make(folder)
        except (ClusterError, UsageError) as error:
            return [Finding(subject, False, str(error), "Mend cluster.ssh, or your SSH config")]
        there = Finding("a writable results folder there", is_writable, folder, "Set cluster.results_dir")
        return [Finding(subject, True), there, *super().doctor(self._there(plan))]

    def render(self, plan: Plan) -> Mapping[str, str]:
        placement = Placement(self.settings, plan)
        there = placement.there
        files = {**stage_files(replace(there, jobs=there.to_run)), **super().render(there)}
        return files | {MANIFEST: to_json({"format": 1, "files": list(files), "inputs": placement.inputs})}

    def render_sweep(self, sweep: SweepPlan) -> Mapping[str, str]:
        return super().render_sweep(self._sweep_there(sweep))

    def render_mixed_sweep(self, sweep: SweepPlan, clusters: Sequence[Cluster[Any]]) -> Mapping[str, str]:
        return super().render_mixed_sweep(self._sweep_there(sweep), clusters)

    def _sweep_there(self, sweep: SweepPlan) -> SweepPlan:
        return replace(
            sweep,
            folder=Path(results_dir(self.settings), sweep.folder.name),
            shared=sweep.shared and self._there(sweep.shared),
            points=tuple(map(self._there, sweep.points)),
        )

    def _folder_there(self, run: Run) -> str:
        return (self._results / run.record.run_id).path

    def _submit(self, folder: Path, runs: Sequence[Run], secrets: Mapping[str, str]) -> None:
        is_sweep = folder != runs[0].folder
        there = self._results / (folder.name if is_sweep else runs[0].record.run_id)
        if (folder / "submitted").exists():
            raise UsageError(f"this {'sweep' if is_sweep else 'run'} has been submitted already.")
        if not self.machine.has("sbatch"):
            raise ClusterError(
                f"sbatch is not on the PATH of a login shell {self.machine.where}, so nothing was submitted. "
                "Load Slurm's module in the ~/.bash_profile there, then use the verb `submit`."
            )
        sending.send_runs(self._results, runs)
        if is_sweep:
            sending.send_sweep(self._results, folder)
        try:
            self._run_script(there.path, runs, secrets)
        except UsageError:
            # The script went on when the line was cut, and its answer was lost.
            if not there.read(["submitted"]):
                raise
        self._refresh(runs)
        (folder / "submitted").touch()

    def _refresh(self, runs: Sequence[Run]) -> None:
        try:
            mirror.refresh(self._results, runs)
        except OSError as error:
            raise UsageError(f"cannot keep the run's records here: {error}.") from None

    def observe_many(self, runs: Sequence[Run]) -> Sequence[Mapping[str, Observation]]:
        if not any(map(mirror.was_sent, runs)):
            return [{} for _ in runs]
        observed = super().observe_many(runs)
        # Only its log tells of a job that has ended with no record.
        for run, seen in zip(runs, observed, strict=True):
            for stage in run.job_ids():
                is_over = stage not in seen or seen[stage].state is records.State.FAILED
                if is_over and not records.is_final(records.read_record(run.folder / stage)):
                    mirror.bring(self._results, run, stage, ["logs/node-0.log"])
        return observed

    def recover_records(self, run: Run) -> None:
        if run.job_ids() and not sending.ledgers(self._results, [run])[0]:
            raise ClusterError(
                f"{self._folder_there(run)} is gone {self.machine.where}, and with it the run's work. "
                "Restore it, or launch the run anew with --config-path."
            )

    def cancel_many(self, runs: Sequence[Run]) -> None:
        sent = list(filter(mirror.was_sent, runs))
        marks = (run.folder / cancellation.FILE for run in sent)
        self._results.send(
            {f"{r.record.run_id}/{m.name}": m for r, m in zip(sent, marks, strict=True) if m.exists()}
        )
        if sent:
            super().cancel_many(sent)

    def logs(self, run: Run, stage: str, node: int, cursor: Any = None) -> LogChunk:
        name, start = f"logs/node-{node}.log", cursor or 0
        homes = mirror.homes_of(self._results, run, stage) if _has_files_there(run, stage) else []
        try:
            found = next(filter(None, (home.read([name], start, CHUNK_BYTES) for home in homes)), None)
        except ClusterError:
            # A copy that `fetch` has made serves without the cluster.
            is_over = records.is_final(records.read_record(run.folder / stage))
            if not (is_over and (run.folder / stage / name).exists()):
                raise
            found = None
        if not found:
            return super().logs(run, stage, node, cursor)
        data = found[name]
        if len(data) == CHUNK_BYTES:
            data = data[: (data.rfind(b"\n") + 1) or (data.rfind(b"\r") + 1)] or data
        return LogChunk(data.decode(errors="replace"), start + len(data))

    def fetch(self, run: Run, stages: Sequence[str]) -> None:
        self._refresh([run])
        for stage in (stage for stage in stages if _has_files_there(run, stage)):
            mirror.bring(self._results, run, stage, ["output", "logs", "metrics.jsonl", records.SAMPLES_FILE])

    def stored_sizes(self, run: Run, patterns: Sequence[str]) -> dict[str, int]:
        return (self._results / run.record.run_id).sizes(patterns) if mirror.was_sent(run) else {}

    def remove_stored(self, run: Run, paths: Sequence[str]) -> None:
        (self._results / run.record.run_id).remove(paths)


def _has_files_there(run: Run, stage: str) -> bool:
    return mirror.was_sent(run) or bool(run.stage(stage).reused_from)
