"""Implements `cluster=slurm`. Submitting is running `submit.sh`, so there is one way in, with or without us."""

import re
import shlex
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from launcher.agent import cancellation, records
from launcher.clusters.base import Cluster, Finding, check_after, wait_for_last_checkpoints
from launcher.clusters.machine import Machine
from launcher.clusters.slurm import prefetching, queue
from launcher.clusters.slurm.arrays import render_arrays
from launcher.clusters.slurm.containers import mounts_of
from launcher.clusters.slurm.doctor import diagnose
from launcher.clusters.slurm.queue import every_node
from launcher.clusters.slurm.scripts import job_name, render_scripts
from launcher.clusters.slurm.settings import SlurmSettings
from launcher.plan import Plan, SweepPlan
from launcher.runs.run import Run
from launcher.runs.status import Observation
from launcher.runs.sweep import Sweep
from launcher.settings.kinds import Device
from validations.errors import ClusterError, Fault, UsageError

_LONGEST_ENDING_SECONDS = 40
"""Slurm kills what is left of a cancelled job after KillWait, which is 30 seconds by default."""


class SlurmCluster(Cluster[SlurmSettings]):
    name = "slurm"
    settings_model = SlurmSettings
    starts_on_fewer_nodes = True
    sends_mail = True
    fixed_keys = ("ssh", "results_dir")

    @property
    def machine(self) -> Machine:
        return Machine()

    def check(self, plan: Plan) -> Iterable[Fault]:
        settings = self.settings
        if settings.ssh and not self.login_host:
            yield Fault("cluster.ssh", f"is for cluster=slurm, and {self.name} cannot use it", "Remove it")
        for key in ("results_dir", "send_inputs") if not settings.ssh else ():
            if (value := getattr(settings, key)) is not None:
                cure = "Set cluster.ssh, or remove it. On a login node, run folders go to base_results_dir"
                yield Fault(f"cluster.{key}", "has no effect without cluster.ssh", cure, value)
        if "\\" in str(plan.run_dir):
            problem = "Slurm cannot write logs to a path with a backslash"
            yield Fault("base_results_dir", problem, "Choose another folder", str(plan.run_dir.parent))
        yield from check_after(plan, re.compile(r"\d+(_\d+)?").fullmatch, "a Slurm job id")
        export = settings.sbatch_options.get("export", "ALL")
        if plan.secrets and not str(export).startswith("ALL"):
            problem = f"would keep the secrets {', '.join(plan.secrets)} from the job"
            yield Fault("cluster.sbatch_options.export", problem, "Remove it", export)
        for job in plan.to_run:
            gpus, present = settings.gpus_per_node, job.instance.device_count
            if gpus and job.device is Device.GPU and not job.devices_per_node <= gpus <= present:
                problem = f"{job.name} uses {job.devices_per_node} of the {present} GPUs of a node"
                yield Fault("cluster.gpus_per_node", problem, "Give a number in that range, or none", gpus)
            if job.mounts and not job.container:
                yield Fault(
                    "container_mounts", "there is no container to mount into", "Set container, or remove them"
                )
            for mount in mounts_of(settings, plan, job) if job.container else ():
                if re.search("[,:]", mount.source):
                    problem = f"{mount.source} must be mounted, but its path has a comma or colon"
                    yield Fault("container", problem, "Rename it, or mount a folder above it", job.container)

    def doctor(self, plan: Plan) -> Iterable[Finding]:
        return diagnose(self.machine, self.settings, plan)

    def follows_itself(self) -> bool:
        return True

    def every_node(self, gpus_only: bool) -> tuple[int, Mapping[str, object]]:
        return every_node(self.machine, self.settings, gpus_only)

    def render(self, plan: Plan) -> Mapping[str, str]:
        return {**render_scripts(self.settings, plan), **prefetching.rendered(self.settings, plan)}

    def submit(self, run: Run, secrets: Mapping[str, str]) -> None:
        if not all(stage.reused_from for stage in run.record.stages):
            self._submit(run.folder, [run], secrets)

    def render_sweep(self, sweep: SweepPlan) -> Mapping[str, str]:
        return render_arrays([self.settings] * len(sweep.points), sweep)

    def render_mixed_sweep(self, sweep: SweepPlan, clusters: Sequence[Cluster[Any]]) -> Mapping[str, str]:
        if any(type(cluster) is not type(self) for cluster in clusters):
            return {}
        if len({(cluster.settings.ssh, cluster.settings.results_dir) for cluster in clusters}) > 1:
            return {}
        return render_arrays([cluster.settings for cluster in clusters], sweep)

    def submit_sweep(self, folder: Path, secrets: Mapping[str, str]) -> None:
        self._submit(folder, Sweep.open(folder).runs, secrets)

    def _submit(self, folder: Path, runs: Sequence[Run], secrets: Mapping[str, str]) -> None:
        """Submits the sweep or the run in this folder."""
        if not self.machine.has("sbatch"):
            raise ClusterError(
                f"sbatch is not on the PATH, so nothing was submitted. The run is written in {folder}. "
                f"On a login node that sees this folder, submit it with:\n  bash {shlex.quote(f'{folder}/submit.sh')}\n"
                "To launch from this machine, set cluster.ssh."
            )
        self._run_script(str(folder), runs, secrets)

    def _folder_there(self, run: Run) -> str:
        """Returns the run's folder as the jobs see it."""
        return str(run.folder)

    def _run_script(self, folder: str, runs: Sequence[Run], secrets: Mapping[str, str]) -> None:
        waiting = (run for run in runs if not (run.folder / "submitted").exists())
        try:
            prefetching.fetch_ahead(
                self.machine, {run.folder: self._folder_there(run) for run in waiting}, secrets
            )
        except UsageError as refusal:
            name = Path(folder).name
            raise UsageError(
                f"{refusal} {name} stays as a dry run would: `submit` it later, or remove it."
            ) from None
        done = self.machine.run(["bash", f"{folder}/submit.sh"], secrets)
        notes = re.findall(r"^note: .*\n", done.errors, re.MULTILINE)
        message = re.sub(r"(?m)^note: .*\n", "", done.errors).strip().removeprefix("error: ")
        if done.status == 2:
            raise UsageError(message)
        if done.status:
            if "refused" in message:
                message += "\nCheck the cluster.* keys, instance_type and the nodes against `sinfo`."
            raise ClusterError(message)
        sys.stderr.writelines(notes)

    def _refresh(self, runs: Sequence[Run]) -> None:
        """Brings the records in these runs' folders up to date, if the jobs write theirs elsewhere."""

    def _job_name(self, run: Run, stage: str) -> str:
        in_array = run.record.sweep and "_" in (run.job_id(stage) or "")
        return job_name(self.settings, str(run.record.sweep) if in_array else run.record.run_id, stage)

    def _queued(self, runs: Sequence[Run]) -> list[dict[str, queue.QueuedJob]]:
        """Returns each run's jobs by stage. That Slurm does not list a job is not yet taken for its end."""
        self._refresh([run for run in runs if not (run.folder / "submitted").exists()])
        names = [{stage: self._job_name(run, stage) for stage in _begun(run)} for run in runs]
        found = _listed(self.machine, runs, names)
        self._refresh(runs)

        def unlisted() -> list[tuple[Run, str, dict[str, queue.QueuedJob]]]:
            return [
                (run, stage, jobs)
                for run, jobs in zip(runs, found, strict=True)
                for stage in run.job_ids()
                if stage not in jobs and not records.is_final(records.read_record(run.folder / stage))
            ]

        if unlisted():
            found = [
                first | second
                for first, second in zip(found, _listed(self.machine, runs, names), strict=True)
            ]
        for run, stage, jobs in unlisted():
            if queue.gives_signs_of_life(run.folder / stage):
                jobs[stage] = queue.QueuedJob(str(run.job_id(stage)), "", queue.UNLISTED)
        return found

    def observe(self, run: Run) -> Mapping[str, Observation]:
        return self.observe_many([run])[0]

    def observe_many(self, runs: Sequence[Run]) -> Sequence[Mapping[str, Observation]]:
        queued = self._queued(runs)
        forgotten = [
            {stage: job_id for stage, job_id in run.job_ids().items() if stage not in jobs}
            for run, jobs in zip(runs, queued, strict=True)
        ]
        endings = queue.accounted(
            self.machine, [job_id for stages in forgotten for job_id in stages.values()]
        )
        return [
            {stage: job.observation for stage, job in jobs.items()}
            | {
                stage: ending
                for stage, job_id in stages.items()
                if (ending := endings.get(job_id) or queue.noticed(run.folder / stage))
            }
            for run, jobs, stages in zip(runs, queued, forgotten, strict=True)
        ]

    def grace_period(self) -> int:
        return self.settings.grace()

    def cancel(self, run: Run) -> None:
        self.cancel_many([run])

    def cancel_many(self, runs: Sequence[Run]) -> None:
        # Last first: cancelling a job releases the ones behind it.
        alive = [
            (run, stage, job.job_id)
            for run, stages in zip(runs, self._queued(runs), strict=True)
            for stage, job in reversed(stages.items())
            if not job.observation.state.is_over
        ]
        working = {
            job_id: (run, stage)
            for run, stage, job_id in alive
            if cancellation.is_at_work(records.read_record(run.folder / stage))
        }
        if idle := [job_id for _, _, job_id in alive if job_id not in working]:
            queue.slurm(self.machine, "scancel", *idle)
        if working:
            # scancel would leave them only the site's KillWait, which is 30 seconds by default.
            wait_for_last_checkpoints(working.values(), lambda: self._refresh(runs))
            queue.slurm(self.machine, "scancel", *working)
        deadline = time.monotonic() + _LONGEST_ENDING_SECONDS
        while alive and time.monotonic() < deadline and self._any_running(runs):
            time.sleep(0.5)

    def _any_running(self, runs: Sequence[Run]) -> bool:
        return any(
            job.observation.state is records.State.RUNNING
            for jobs in self._queued(runs)
            for job in jobs.values()
        )


def _listed(
    machine: Machine, runs: Sequence[Run], names: Sequence[Mapping[str, str]]
) -> list[dict[str, queue.QueuedJob]]:
    """Asks for the jobs of these names. One whose id a broken submission never noted counts too, while it waits."""
    wanted = {name for stages in names for name in stages.values()}
    jobs = queue.jobs_named(machine, wanted) if wanted else []
    noted = {(job.name, job.job_id): job for job in jobs}
    alive = {job.name: job for job in jobs if not job.observation.state.is_over and "_" not in job.job_id}
    return [
        {
            stage: job
            for stage, name in stages.items()
            if (job := alive.get(name) or noted.get((name, run.job_id(stage) or "")))
        }
        for run, stages in zip(runs, names, strict=True)
    ]


def _begun(run: Run) -> list[str]:
    """Returns the stages for which a submission has at least been tried."""
    return [
        stage for stage in run.stage_names if (run.folder / stage / "job_id").exists() or run.job_id(stage)
    ]
