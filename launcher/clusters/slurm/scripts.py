"""Renders job.sbatch and submit.sh."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from launcher.agent.contract import RUNTIME_FILE
from launcher.clusters.base import awaited_jobs
from launcher.clusters.slurm.containers import container_commands
from launcher.clusters.slurm.settings import SlurmSettings
from launcher.plan import Job, Plan, Variable, Word
from launcher.rendering import render_template
from launcher.settings.kinds import Device

Options = dict[str, str | int | bool]

_VARIABLE_NAMES = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE", "mail-type": None, "mail-user": None}
_NO_VARIABLE = {"nodes", "ntasks-per-node", "cpus-per-task", "nodelist", "exclude", "chdir"}
_ON_THE_CHOSEN_NODES = (
    Variable("NNODES", prefix="--nodes="),
    Variable("NNODES", prefix="--ntasks="),
    Variable("CHOSEN_NODES", prefix="--nodelist="),
)


def job_name(settings: SlurmSettings, run_id: str, stage: str) -> str:
    return f"{settings.job_name_prefix or ''}{run_id}-{stage}"


def render_scripts(settings: SlurmSettings, plan: Plan) -> Mapping[str, str]:
    options = {job.name: sbatch_options(settings, plan, job) for job in plan.to_run}
    files = {
        f"{job.name}/job.sbatch": _job_script(settings, plan, job, options[job.name]) for job in plan.to_run
    }
    files["submit.sh"] = render_template(
        "slurm/submit.sh.j2",
        plan.templates_dir,
        plan=plan,
        secrets=plan.secrets,
        job_names=[options[job.name]["job-name"] for job in plan.to_run],
        after=dependency_ids(plan),
        overruled=overruled_variables(options.values()),
        namesakes=f"{settings.job_name_prefix or ''}{plan.run_id.rpartition('-')[0]}-"
        if settings.singleton
        else "",
    )
    return files


def dependency_ids(plan: Plan) -> str:
    """Returns the jobs that the run waits for, as they follow `afterany` in sbatch's --dependency."""
    return "".join(f":{job_id}" for job_id in awaited_jobs(plan, "slurm"))


def overruled_variables(all_options: Iterable[Options]) -> list[str]:
    """Returns the SBATCH_* variables that would beat these options."""
    names = {name for options in all_options for name in options} - _NO_VARIABLE
    variables = (_VARIABLE_NAMES.get(name, name.upper().replace("-", "_")) for name in names)
    return sorted(f"SBATCH_{name}" for name in variables if name)


def slurm_time(seconds: int) -> str:
    hours, minutes = divmod(math.ceil(seconds / 60), 60)
    days, hours = divmod(hours, 24)
    return f"{f'{days}-' if days else ''}{hours:02}:{minutes:02}:00"


def unsized(job: Job) -> Job:
    """Returns the job without the CPUs and memory that follow from its model."""
    return replace(job, resources=replace(job.resources, cpus=0, memory_gib=0))


def fallback_flags(settings: SlurmSettings, plan: Plan, job: Job) -> str:
    """Returns the flags that submit.sh tries if the site refuses the CPUs or memory that follow from the model."""
    if not (job.resources.cpus or job.resources.memory_gib):
        return ""
    own, plain = (sbatch_options(settings, plan, one) for one in (job, unsized(job)))
    derived = (name for name in ("cpus-per-task", "mem") if own.get(name) != plain.get(name))
    return " ".join(f"--{name}={plain.get(name, 0)}" for name in derived)


def sbatch_options(settings: SlurmSettings, plan: Plan, job: Job) -> Options:
    on_cpus = job.device is Device.CPU
    # Slurm does not schedule Neuron devices, so only whole nodes keep two jobs apart.
    fills_node = job.device is Device.TRAINIUM or (
        not on_cpus and job.devices_per_node == job.instance.device_count
    )
    exclusive = fills_node if settings.exclusive is None else settings.exclusive
    wanted, grace = job.resources, settings.grace(job.resources.grace)
    usual_cpus = 2 * job.processes_per_node if on_cpus else 4 * job.devices_per_node
    cpus = None if exclusive else max(usual_cpus, wanted.cpus)
    memory = "0" if exclusive else wanted.memory_gib and f"{wanted.memory_gib}G"
    own_memory = any(name.startswith("mem-per-") for name in settings.sbatch_options)
    folder = plan.run_dir / job.name
    options = {
        "job-name": job_name(settings, plan.run_id, job.name),
        "nodes": f"{min(job.fewer_nodes)}-{job.nodes}" if job.fewer_nodes else job.nodes,
        # With this, Slurm would give a range only its fewest nodes.
        "ntasks-per-node": 0 if job.fewer_nodes else 1,
        "cpus-per-task": settings.cpus_per_task
        or (None if "cpus-per-gpu" in settings.sbatch_options else cpus),
        **_gpu_options(settings, job),
        "exclusive": exclusive,
        "mem": (on_cpus and settings.cpu_mem) or settings.mem or (None if own_memory else memory),
        "time": job.time_limit and slurm_time(job.time_limit),
        "signal": f"B:USR1@{min(grace, math.ceil((job.time_limit or 10**6) / 60) * 15)}",
        "requeue": not settings.sbatch_options.get("no-requeue"),
        "partition": (on_cpus and settings.cpu_partition) or settings.partition,
        "account": settings.account,
        "qos": settings.qos,
        "reservation": settings.reservation,
        "constraint": settings.constraint,
        "nodelist": ",".join(settings.nodelist),
        "exclude": ",".join(settings.exclude),
        "mail-user": ",".join(dict.fromkeys(filter(None, (settings.mail_user, *plan.mail)))),
        "mail-type": ",".join(settings.mail_type) or _mail_type(settings, plan, job),
        "chdir": str(folder),
        # The batch script runs on the first node, so what Slurm itself says joins that node's log.
        "output": str(folder / "logs" / "node-0.log").replace("%", "%%"),
        "open-mode": "append",
        "export": "ALL",
        **settings.sbatch_options,
    }
    return {name: value for name, value in options.items() if value}


def _mail_type(settings: SlurmSettings, plan: Plan, job: Job) -> str:
    """`notify` tells of the run's end, so a stage that others follow sends mail only if it fails."""
    is_followed = any(job.name in earlier for earlier in plan.edges.values())
    if settings.mail_user or (plan.mail and not is_followed):
        return "END,FAIL"
    return "FAIL" if plan.mail else ""


def _gpu_options(settings: SlurmSettings, job: Job) -> Options:
    if job.device is not Device.GPU or settings.gpu_request == "none" or "gres" in settings.sbatch_options:
        return {}
    gpus = ":".join(filter(None, [settings.gpu_type, str(settings.gpus_per_node or job.devices_per_node)]))
    return {"gres": f"gpu:{gpus}"} if settings.gpu_request == "gres" else {"gpus-per-node": gpus}


def _job_script(settings: SlurmSettings, plan: Plan, job: Job, options: Options) -> str:
    container = container_commands(settings, plan, job)
    # srun does not inherit --cpus-per-task.
    cpus: list[Word] = [f"--cpus-per-task={options['cpus-per-task']}"] if "cpus-per-task" in options else []
    if "cpus-per-task" in (fallback := fallback_flags(settings, plan, job)):
        cpus = [Variable("SLURM_CPUS_PER_TASK", prefix="--cpus-per-task=")]
    agent = (plan.python, str(plan.run_dir / RUNTIME_FILE), str(plan.run_dir / job.name))
    return render_template(
        "slurm/job.sbatch.j2",
        plan.templates_dir,
        plan=plan,
        job=job,
        options=options,
        fallback=fallback,
        grace=settings.grace(job.resources.grace),
        runtime=container.runtime,
        exclusive="exclusive" in options,
        pyxis_mounts=container.pyxis_mounts,
        docker_gpus=container.runtime == "docker" and job.device is Device.GPU,
        storage=[other.storage for other in plan.jobs if other.storage],
        node_command=(*container.prefix, *agent),
        srun=(
            "srun",
            "--kill-on-bad-exit=1",
            "--export=ALL",
            *cpus,
            *(_ON_THE_CHOSEN_NODES if job.fewer_nodes else ()),
            *container.srun_args,
            *settings.srun_args,
        ),
    )
