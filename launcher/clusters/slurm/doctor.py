"""Checks from the login node what a launch on Slurm will need."""

from collections.abc import Iterator

from launcher.clusters.base import Finding
from launcher.clusters.machine import Machine
from launcher.clusters.slurm import queue
from launcher.clusters.slurm.containers import container_commands
from launcher.clusters.slurm.scripts import sbatch_options, unsized
from launcher.clusters.slurm.settings import SlurmSettings
from launcher.plan import Job, Plan
from validations.errors import ClusterError


def diagnose(machine: Machine, settings: SlurmSettings, plan: Plan) -> Iterator[Finding]:
    missing = [
        tool for tool in ("sbatch", "srun", "squeue", "scancel", "scontrol", "sinfo") if not machine.has(tool)
    ]
    cure = "Launch from a login node or with cluster.ssh, and load the Slurm module there"
    yield Finding(
        "Slurm's commands", not missing, f"{', '.join(missing)} not on the PATH" if missing else "", cure
    )
    if missing:
        return
    try:
        partitions = "; ".join(
            queue.slurm(machine, "sinfo", "--noheader", "--format=%P: %D nodes, GRES %G, %l").splitlines()
        )
    except ClusterError as error:
        yield Finding("the Slurm controller", False, str(error), "Ask the cluster's administrators")
        return
    yield Finding("the Slurm controller", True, partitions)
    for job in plan.jobs:
        yield _could_start(machine, settings, plan, job)
    yield from _container(machine, settings, plan)


def _could_start(machine: Machine, settings: SlurmSettings, plan: Plan, job: Job) -> Finding:
    """Slurm itself judges the partition, account, limits and hardware."""
    options = sbatch_options(settings, plan, unsized(job))
    # submit.sh brings the time limit, and what follows from the model, within what the partition allows.
    left_out = ("chdir", "output", "time")
    flags = [f"--{k}" if v is True else f"--{k}={v}" for k, v in options.items() if k not in left_out]
    subject = f"{job.nodes} x {job.instance.name} for {job.name}"
    try:
        queue.slurm(machine, "sbatch", "--test-only", *flags, "--wrap=true")
    except ClusterError as error:
        cure = "Change cluster.partition, cluster.account, instance_type or the nodes to fit the site"
        return Finding(subject, False, str(error), cure)
    return Finding(subject, True)


def _container(machine: Machine, settings: SlurmSettings, plan: Plan) -> Iterator[Finding]:
    job = plan.jobs[0]
    runtime = container_commands(settings, plan, job).runtime
    cure = (
        "Set cluster.container_runtime to what the site has (pyxis, apptainer, docker), or drop `container`"
    )
    if runtime == "pyxis":
        usage = machine.run(["srun", "--help"]).output
        yield Finding("Pyxis", "--container-image" in usage, "srun's option --container-image", cure)
    elif runtime:
        yield Finding(runtime, machine.has(runtime), f"on the PATH {machine.where}", cure)
    for mount in job.mounts:
        yield Finding(f"the mount {mount.source}", machine.exists(mount.source), "", "Mend container_mounts")
