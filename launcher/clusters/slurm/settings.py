"""Defines the keys of `cluster=slurm`."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, StrictBool

from validations.types import Duration, Items, Line, Settings, Spelled, Text

_OWNED = {
    "nodes": "the stage's number of nodes",
    "ntasks": "the stage's processes a node",
    "ntasks-per-node": "the stage's processes a node",
    "time": "the stage's run.time_limit",
    "dependency": "after",
    "job-name": "cluster.job_name_prefix",
    "output": "base_results_dir",
    "hold": "after",
    "wait": "the verb `wait`",
    "array": "one run for each point",
    "wrap": "training_cfg.entry_script",
}


def _directive(value: str) -> str:
    if "\\" in value:
        raise ValueError(
            "an #SBATCH value can hold any text but a newline, a control character or a backslash"
        )
    return value


def _option_name(name: str) -> str:
    option = name.lstrip("-").replace("_", "-")
    if not re.fullmatch(r"[a-z][a-z0-9-]+", option):
        raise ValueError("is not the long name of an sbatch option, such as gres-flags")
    if option in _OWNED:
        raise ValueError(f"is set by the launcher. Use {_OWNED[option]}")
    return option


def _no_comma(value: str) -> str:
    if "," in value:
        raise ValueError("cannot hold a comma, since squeue could not find the job by name")
    return value


def _switch_or_text(value: object) -> object:
    return value.value if isinstance(value, Spelled) and value.lower() in ("true", "false") else value


Directive = Annotated[Line, AfterValidator(_directive)]
OptionValue = Annotated[StrictBool | Directive | None, BeforeValidator(_switch_or_text)]


def _host(name: str) -> str:
    if not re.fullmatch(r"\w[\w.@%+\[\]:/-]*", name) or re.fullmatch(
        r"[^:]*:[^:]*", name.replace("://", ":::")
    ):
        raise ValueError(
            "is not [user@]host, or a name from your SSH config. A port or other options belong in that config, "
            "and a folder in cluster.results_dir"
        )
    return name


def _on_the_cluster(path: str) -> str:
    if not path.startswith(("/", "~/")) or not path.strip("/"):
        raise ValueError("must be a folder as the cluster sees it, starting with / or ~/")
    return path


class SlurmSettings(Settings):
    ssh: Annotated[Line, AfterValidator(_host)] | None = None
    """The login node, to launch from another machine: `[user@]host`, or a name from your SSH config."""
    results_dir: Annotated[Directive, AfterValidator(_on_the_cluster)] | None = None
    """With `ssh`, where run folders go on the cluster. By default `~/recipe-launcher/results`."""
    send_inputs: bool | None = None
    """With `ssh`, whether data and models on this machine travel with the run. By default those of up to 256 MiB."""
    prefetch: bool = True
    """Fetch hub models, hub data and `requirements` on the login node, before the jobs are queued."""
    partition: Directive | None = None
    """The partition for all stages."""
    cpu_partition: Directive | None = None
    """The partition for stages that use no accelerator, if it differs."""
    account: Directive | None = None
    """The account to charge."""
    qos: Directive | None = None
    """Quality of service."""
    reservation: Directive | None = None
    """A reservation to run in."""
    constraint: Directive | None = None
    """Node features, such as `h100&ib`."""
    exclusive: bool | None = None
    """Whole nodes. By default, for a stage that uses all of a node's accelerators."""
    mem: Directive | None = None
    """Memory a node, such as `200G`. By default all of it on whole nodes, else what a large model needs,
    or the site's default."""
    cpu_mem: Directive | None = None
    """Memory a node for stages that use no accelerator, if it differs."""
    cpus_per_task: PositiveInt | None = None
    """CPUs a node. By default all on whole nodes, else 4 for each accelerator or 2 for each CPU process, and 8 for a
    large model on CPUs."""
    gpu_request: Literal["gpus-per-node", "gres", "none"] = "gpus-per-node"
    """The sbatch option that asks for GPUs. `none` is for sites that do not schedule them."""
    gpus_per_node: PositiveInt | None = None
    """GPUs to ask for, if not as many as the stage uses."""
    gpu_type: Directive | None = None
    """The site's name for the GPU, such as `a100`."""
    grace_period: Annotated[Duration, Field(le=18 * 3600)] | None = None
    """How long before its time limit a job is told to checkpoint; at most a quarter of that limit.
    Also how long `cancel` waits for a last checkpoint. By default 5 minutes, or what a large one needs."""
    nodelist: Items[Directive] = ()
    """Nodes to use."""
    exclude: Items[Directive] = ()
    """Nodes to avoid."""
    mail_user: Directive | None = None
    """Where Slurm sends mail."""
    mail_type: Items[Directive] = ()
    """When it does. `END` and `FAIL` by default, if `mail_user` is set."""
    singleton: bool = False
    """Start only when your earlier jobs of the same run name have ended, as sbatch's `singleton` does."""
    job_name_prefix: Annotated[Directive, AfterValidator(_no_comma)] | None = None
    """Put before each job's name."""
    sbatch_options: dict[Annotated[str, AfterValidator(_option_name)], OptionValue] = Field(
        default_factory=dict
    )
    """Any other sbatch option, by its long name. `true` is a switch; `false` or null removes one of ours."""
    srun_args: Items[Text] = ()
    """Further arguments for srun."""
    container_runtime: Literal["pyxis", "apptainer", "singularity", "docker"] | None = None
    """What runs `container`. By default Apptainer for a `.sif` file, else Pyxis (Enroot)."""
    container_args: Items[Text] = ()
    """Further arguments for `apptainer exec`, for `docker run`, or for srun with Pyxis."""

    def grace(self, needed: int = 0) -> int:
        """Returns the seconds that a stage gets whose last checkpoint takes `needed`."""
        return self.grace_period or max(300, needed)
