"""Implements `cluster=local`: `submit.sh` runs the stages as processes of this machine."""

import os
import shutil
import signal
import subprocess
import time
from collections.abc import Iterable, Mapping

from launcher.agent import contract, process_tree, records
from launcher.agent.attempt import end_survivors
from launcher.agent.records import State
from launcher.clusters.base import Cluster, Finding, awaited_jobs, check_after, wait_for_last_checkpoints
from launcher.hardware.detection import detect_instance
from launcher.hardware.instance import Instance
from launcher.plan import Job, Plan, Resources
from launcher.rendering import render_template
from launcher.runs.run import Run
from launcher.runs.status import Observation, is_settled
from launcher.settings.kinds import Device
from validations.errors import ClusterError, Fault, UsageError
from validations.types import Duration, Settings

_MOST_PRETENDED_NODES = 16
_OTHER_HARDWARE = "Leave instance_type out, or choose another cluster"


class LocalSettings(Settings):
    grace_period: Duration | None = None
    """How long `cancel` waits for a last checkpoint. By default 5 minutes, or what a large one needs."""

    def grace(self, needed: int = 0) -> int:
        """Returns the seconds that a stage gets whose last checkpoint takes `needed`."""
        return self.grace_period or max(300, needed)


class LocalCluster(Cluster[LocalSettings]):
    name = "local"
    settings_model = LocalSettings
    single_machine = True
    poll_seconds = 0.25

    def detect_instance(self) -> Instance:
        return detect_instance()

    def check(self, plan: Plan) -> Iterable[Fault]:
        if container := plan.jobs[0].container:
            cure = "Remove it, start the launcher inside that container, or choose another cluster"
            yield Fault("container", "cluster=local runs no containers", cure, container)
        yield from check_after(plan, str.isdigit, "a process id")
        for job in plan.to_run:
            # On CPUs, several nodes are several agents, which is a way to try a multi-node job.
            if job.nodes > (_MOST_PRETENDED_NODES if job.device is Device.CPU else 1):
                problem = f"{job.name} asks for {job.nodes} nodes, and this machine is one"
                yield Fault(
                    "cluster", problem, "Ask for one node, or choose cluster=slurm, k8s or sm_jobs", "local"
                )

    def doctor(self, plan: Plan) -> Iterable[Finding]:
        yield Finding("bash", bool(shutil.which("bash")), "", "Install bash")
        for job in plan.to_run:
            lack = _lack(job.device, job.processes_per_node) or _lack_of_memory(job.resources)
            yield Finding(f"{job.instance.name} for {job.name}", not lack, lack, _OTHER_HARDWARE)

    def every_node(self, gpus_only: bool) -> tuple[int, Mapping[str, object]]:
        return int(not gpus_only or detect_instance().device is Device.GPU), {}

    def render(self, plan: Plan) -> Mapping[str, str]:
        script = render_template(
            "local/submit.sh.j2",
            plan.templates_dir,
            plan=plan,
            secrets=plan.secrets,
            after_pids=sorted(set(awaited_jobs(plan, self.name))),
            devices={job.name: _devices_for(plan, job) for job in plan.to_run},
        )
        return {"submit.sh": script}

    def submit(self, run: Run, secrets: Mapping[str, str]) -> None:
        if all(stage.reused_from for stage in run.record.stages):
            return
        waiting = [
            stage
            for stage in run.stage_names
            if not run.job_id(stage) and not records.is_final(records.read_record(run.folder / stage))
        ]
        if (run.folder / "host").exists() or not waiting:
            raise UsageError(f"{run.folder.name} has been started already.")
        for stage in map(run.stage, waiting):
            if lack := _lack(Device(stage.device), stage.processes_per_node):
                raise ClusterError(f"{stage.name} {lack}. {_OTHER_HARDWARE}.")
            if lack := _lack_of_memory(stage.resources):
                raise ClusterError(
                    f"{stage.name} {lack}. The verb `fit` shows what takes it. Choose another cluster, "
                    "or launch with skip_checks=memory."
                )
        # What goes wrong before an agent has opened its own log lands in the first stage's.
        log_file = records.log_file(run.folder / waiting[0], 0)
        log_file.parent.mkdir(exist_ok=True)
        with log_file.open("ab") as log:
            process = subprocess.Popen(
                ["bash", str(run.folder / "submit.sh")],
                env={**os.environ, **secrets, "LAUNCHER_ECHO_LOG": "0"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        while not run.job_id(waiting[-1]) and process.poll() is None:
            time.sleep(0.005)
        if not run.job_id(waiting[0]):
            raise ClusterError(f"submit.sh ended with status {process.returncode}; see {log.name}.")

    def observe(self, run: Run) -> Mapping[str, Observation]:
        from launcher.bootstrap.local import turns

        if not run.job_ids() or (self._is_here(run) and not self._pids(run)):
            return {}
        noted, observed = turns.read(run.folder), {}
        for stage in (name for name in run.stage_names if name not in noted.over):
            if (records.read_record(run.folder / stage) or {}).get("state") not in (None, State.PENDING):
                observed[stage] = Observation(State.RUNNING)
            elif stage in noted.short_of_devices:
                observed[stage] = Observation(State.PENDING, "waits for devices that another stage holds")
            else:
                observed[stage] = Observation(State.PENDING)
        return observed

    def grace_period(self) -> int:
        return self.settings.grace()

    def cancel(self, run: Run) -> None:
        if run.job_ids() and not self._is_here(run):
            raise ClusterError(f"{run.folder.name} runs on {self._host(run)}. Cancel it there.")
        if self._pids(run):
            wait_for_last_checkpoints((run, stage) for stage in run.stage_names)
        process_tree.send(self._pids(run), signal.SIGTERM)
        while self._pids(run):
            time.sleep(0.05)
        for stage in run.stage_names:
            if not records.is_final(record := records.read_record(run.folder / stage)) and record:
                end_survivors(run.folder / stage, len(record["attempts"]))

    def _host(self, run: Run) -> str:
        file = run.folder / "host"
        return file.read_text().strip() if file.exists() else os.uname().nodename

    def _is_here(self, run: Run) -> bool:
        return self._host(run) == os.uname().nodename

    def _pids(self, run: Run) -> list[int]:
        """Returns the pid of `submit.sh`, or the agents' if it was killed. Ids are reused, so commands are checked."""
        noted = {int(job_id) for job_id in run.job_ids().values()}
        if pids := list(filter(_is_submit_script, noted)):
            return pids
        if is_settled(run) or not noted:
            return []
        return [
            pid
            for pid, file in process_tree.with_variable(contract.GO_ON_FILE).items()
            if file.startswith(f"{run.folder}/")
            and f"runtime.zip {run.folder}/" in process_tree.command_line(pid)
        ]


def _is_submit_script(pid: int) -> bool:
    line = process_tree.command_line(pid)
    # For a moment, while the script hands its process over to Python, there is a program but no command line.
    return "submit.sh" in line or (not line and os.path.exists(f"/proc/{pid}/exe"))


def _devices_for(plan: Plan, job: Job) -> str:
    """Returns how many GPUs the stage is given, or `ALL` if it must not or need not share the machine's."""
    if job.device is Device.CPU:
        return "0"
    from launcher.agent import graph
    from launcher.bootstrap.local import devices

    beside = graph.beside(plan.edges, job.name)
    has_rival = any(other.name in beside and other.device is not Device.CPU for other in plan.to_run)
    chooses_its_own = devices.VISIBLE in job.env or any(devices.VISIBLE in line for line in plan.pre_script)
    shares = job.device is Device.GPU and has_rival and not chooses_its_own
    return str(job.devices_per_node) if shares else devices.ALL


def _lack_of_memory(resources: Resources) -> str:
    if not resources.refuses_less or not resources.exceeds(gib := (detect_instance().memory_mib or 0) / 1024):
        return ""
    return f"needs at least {resources.least_memory_gib} GiB of memory, and this machine has {gib:.1f} GiB"


def _lack(device: Device, processes: int) -> str:
    """Returns what this machine lacks for a stage, if anything."""
    if device is Device.CPU:
        return ""
    here = detect_instance()
    present = here.processes if here.device is device else 0
    return (
        f"needs {processes} {device} devices, and this machine has {present}" if present < processes else ""
    )
