"""Puts a Slurm task in its container, with Pyxis, Apptainer or Docker. The variables named here are job.sbatch's."""

import os
import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from launcher.agent import contract
from launcher.clusters.slurm.settings import SlurmSettings
from launcher.plan import GitCode, Job, Mount, Plan, Variable, Word
from launcher.settings.kinds import Device

_FOR_THE_AGENT = (
    *("NNODES", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT", contract.GROUP, contract.ECHO_LOG),
    *(contract.GRACE_SECONDS, contract.NOTICES_FILE, contract.GO_ON_FILE, contract.GROUP_SECRET),
    *(contract.FAULTY_NODE_FILE, contract.HELD_SINCE),
)


@dataclass(frozen=True)
class ContainerCommands:
    runtime: str | None = None
    srun_args: tuple[Word, ...] = ()
    prefix: tuple[Word, ...] = ()
    """These words go before the agent's command, on each node."""
    pyxis_mounts: str = ""


def container_commands(settings: SlurmSettings, plan: Plan, job: Job) -> ContainerCommands:
    image = job.container
    if not image:
        return ContainerCommands()
    runtime = settings.container_runtime or ("apptainer" if image.endswith(".sif") else "pyxis")
    mounts = mounts_of(settings, plan, job)
    if runtime == "pyxis":
        arguments: tuple[Word, ...] = (
            "--container-image",
            _enroot_image(image),
            "--container-mounts",
            Variable("CONTAINER_MOUNTS"),
        )
        # Without a home, caches go into the root, which Enroot makes read-only by default.
        writable = () if "--container-readonly" in settings.container_args else ("--container-writable",)
        flags = (*arguments, "--no-container-mount-home", *writable, *settings.container_args)
        return ContainerCommands(runtime, srun_args=flags, pyxis_mounts=",".join(map(str, mounts)))
    volumes: tuple[Word, ...] = (*map(str, mounts), Variable("HF_MOUNT"))
    if runtime == "docker":
        start = ("docker", "run", *_docker_flags(job), *_each("--volume", volumes))
        return ContainerCommands(runtime, prefix=(*start, *settings.container_args, image))
    gpus = ["--rocm" if job.instance.device_maker == "AMD" else "--nv"] if job.device is Device.GPU else []
    if not re.match(r"[/.]|[\w-]+://", image) and not image.endswith(".sif"):
        image = f"docker://{image}"
    binds = _each("--bind", volumes)
    return ContainerCommands(
        runtime, prefix=(runtime, "exec", *gpus, *binds, *settings.container_args, image)
    )


def _each(flag: str, values: tuple[Word, ...]) -> list[Word]:
    return [word for value in values for word in (flag, value)]


def mounts_of(settings: SlurmSettings, plan: Plan, job: Job) -> list[Mount]:
    """Returns the user's mounts, and at their own paths the run folder and all that the job is known to use."""
    mounts = list(job.mounts)
    written = [str(plan.run_dir.parent), *(other.storage for other in plan.jobs if other.storage)]
    read = [_before_pattern(path) for paths in job.reads.values() for path in paths]
    if isinstance(job.code, GitCode) and job.code.url.startswith("/"):
        read.append(job.code.url)
    for path in (*written, *read):
        covered = any(PurePosixPath(path).is_relative_to(mount.target) for mount in mounts)
        # A path that this machine lacks is taken to be in the image. Behind SSH, all are the cluster's own.
        if not covered and (path in written or settings.ssh or os.path.exists(path)):
            mounts.append(Mount(path, path, read_only=path not in written))
    return mounts


def _before_pattern(path: str) -> str:
    return re.sub(r"/[^/]*[*?\[].*", "", path) or "/"


def _enroot_image(image: str) -> str:
    """Enroot wants `#` between the registry and the repository."""
    return image if "#" in image else re.sub(r"^(?:docker://)?([\w-]+(?:\.[\w-]+)+(?::\d+)?)/", r"\1#", image)


def _docker_flags(job: Job) -> tuple[Word, ...]:
    devices: list[Word] = []
    if job.device is Device.GPU and job.instance.device_maker == "AMD":
        devices += ["--device=/dev/kfd", "--device=/dev/dri"]
    elif job.device is Device.GPU:
        devices += ["--gpus", Variable("DOCKER_GPUS")]
    elif job.device is Device.TRAINIUM:
        devices += [f"--device=/dev/neuron{index}" for index in range(job.instance.device_count)]
    if job.instance.efa_interfaces:
        devices += ["--device=/dev/infiniband"]
    # A name without a value makes Docker copy the variable, so no secret stands in its arguments.
    # USER is there because the container's passwd file lacks this user, and torch asks for a name.
    names = (*_FOR_THE_AGENT, "HF_HOME", "USER", *job.secrets, *job.optional_secrets)
    return (
        *("--rm", "--init", "--network=host", "--ipc=host", "--ulimit=memlock=-1", "--entrypoint="),
        *(
            "--user",
            Variable("DOCKER_USER"),
            "--env=HOME=/tmp",
            *devices,
            *(f"--env={name}" for name in names),
        ),
    )
