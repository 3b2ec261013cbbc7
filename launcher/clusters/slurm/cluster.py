"""The Slurm back end. Submitting is running `submit.sh`, so there is one way in, with or without the launcher."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterable, Mapping

from launcher.clusters.base import Cluster, Finding
from launcher.clusters.slurm import queue
from launcher.clusters.slurm.containers import mounts_of
from launcher.clusters.slurm.doctor import examine
from launcher.clusters.slurm.nodes import every_node
from launcher.clusters.slurm.scripts import job_name, render_scripts
from launcher.clusters.slurm.settings import SlurmSettings
from launcher.hardware.instance import Device
from launcher.plan import Plan
from launcher.runs.run import Run
from launcher.runs.status import Observation
from validations.errors import ClusterError, Fault, UsageError


class SlurmCluster(Cluster[SlurmSettings]):
    name = "slurm"
    settings_model = SlurmSettings

    def check(self, plan: Plan) -> Iterable[Fault]:
        settings = self.settings
        if "\\" in str(plan.run_dir):
            problem = "Slurm cannot write logs to a path with a backslash"
            yield Fault("base_results_dir", problem, "Choose another folder", str(plan.run_dir.parent))
        if plan.after and not plan.after.run_dir and not re.fullmatch(r"\d+(_\d+)?", plan.after.job_ids[0]):
            yield Fault(
                "after", "is neither a run nor a Slurm job id", "`runs` lists the runs", plan.after.job_ids[0]
            )
        export = settings.sbatch_options.get("export", "ALL")
        if plan.secrets and not str(export).startswith("ALL"):
            problem = f"would keep the secrets {', '.join(plan.secrets)} from the job"
            yield Fault("cluster.sbatch_options.export", problem, "Remove it", export)
        for job in plan.jobs:
            gpus, present = settings.gpus_per_node, job.instance.device_count
            if gpus and job.device is Device.GPU and not job.devices_per_node <= gpus <= present:
                problem = f"{job.name} uses {job.devices_per_node} of the {present} GPUs of a node"
                yield Fault("cluster.gpus_per_node", problem, "Give a number in that range, or none", gpus)
            if job.mounts and not job.container:
                yield Fault(
                    "container_mounts", "there is no container to mount into", "Set container, or remove them"
                )
            for mount in mounts_of(plan, job) if job.container else ():
                if re.search("[,:]", mount.source):
                    problem = f"{mount.source} must be mounted, but its path has a comma or colon"
                    yield Fault("container", problem, "Rename it, or mount a folder above it", job.container)

    def doctor(self, plan: Plan) -> Iterable[Finding]:
        return examine(self.settings, plan)

    def follows_itself(self) -> bool:
        return True

    def every_node(self, gpus_only: bool) -> tuple[int, Mapping[str, object]]:
        return every_node(self.settings, gpus_only)

    def render(self, plan: Plan) -> Mapping[str, str]:
        return render_scripts(self.settings, plan)

    def submit(self, run: Run, secrets: Mapping[str, str]) -> None:
        script = str(run.folder / "submit.sh")
        if not shutil.which("sbatch"):
            raise ClusterError(
                f"sbatch is not on the PATH, so nothing was submitted. The run is written in {run.folder}. "
                f"On a login node that sees this folder, submit it with:\n  bash {shlex.quote(script)}"
            )
        environment = {**os.environ, **secrets}
        done = subprocess.run(["bash", script], env=environment, capture_output=True, text=True, check=False)
        message = done.stderr.strip().removeprefix("error: ")
        if done.returncode == 2:
            raise UsageError(message)
        if done.returncode:
            raise ClusterError(
                f"{message}\nCheck the cluster.* keys, instance_type and the nodes against `sinfo`."
            )

    def _queued(self, run: Run) -> Mapping[str, queue.QueuedJob]:
        """By stage. A job whose id a broken submission never noted counts too, while it waits."""
        stages = {job_name(self.settings, run.record.run_id, stage): stage for stage in run.stage_names}
        if (
            not any((run.folder / stage / "job_id").exists() for stage in run.stage_names)
            and not run.job_ids()
        ):
            return {}
        ids = run.job_ids().values()
        jobs = queue.jobs_named(stages)
        return {
            stages[job.name]: job for job in jobs if job.job_id in ids or not job.observation.state.is_over
        }

    def observe(self, run: Run) -> Mapping[str, Observation]:
        observed = {stage: job.observation for stage, job in self._queued(run).items()}
        forgotten = {job_id: stage for stage, job_id in run.job_ids().items() if stage not in observed}
        endings = queue.accounted(forgotten)
        return observed | {stage: endings[job_id] for job_id, stage in forgotten.items() if job_id in endings}

    def cancel(self, run: Run) -> None:
        queued = self._queued(run)
        # Last first: cancelling a job releases the ones behind it.
        jobs = [queued[stage] for stage in reversed(run.stage_names) if stage in queued]
        if alive := [job.job_id for job in jobs if not job.observation.state.is_over]:
            queue.slurm("scancel", *alive)
