"""Finds what an hour of one of a job's nodes costs."""

from collections.abc import Iterator
from dataclasses import dataclass

from launcher.hardware.catalogue import LIST_PRICES_ARE, UnknownInstanceError, find_instance, list_prices
from launcher.plan import Job
from launcher.planning.schema import Config, LaunchSettings
from launcher.settings.kinds import Device
from validations.errors import Fault

THIS_MACHINE = "local"


@dataclass(frozen=True)
class Price:
    dollars_per_hour: float | None
    """This is for one node, or for the part of it that the job takes."""
    basis: str


def check_prices(launch: LaunchSettings) -> Iterator[Fault]:
    for name in launch.prices.keys() - {THIS_MACHINE}:
        try:
            find_instance(name, launch.instance)
        except UnknownInstanceError as cure:
            yield Fault(f"prices.{name}", f"names no instance type, nor `cpu` or `{THIS_MACHINE}`", str(cure))


def price_of(job: Job, config: Config, is_here: bool) -> Price:
    """Takes the site's price before EC2's. `is_here` says that the job runs on the launching machine."""
    name, on_sagemaker = job.instance.name, config.cluster.name == "sm_jobs"
    is_here = is_here or (config.cluster.single_machine and name == "cpu")
    if on_sagemaker:
        from launcher.clusters.sagemaker.sizing import instance_type_of

        name = instance_type_of(config.cluster.settings.sm_jobs_config, job).removeprefix("ml.")
    is_ml = on_sagemaker or _typed_type(job, config).strip().lower().startswith("ml.")
    names = [f"ml.{name}", name] if is_ml else [name]
    names = [*([THIS_MACHINE] if is_here else []), *names, job.instance.name]
    if own := next((one for one in names if one in config.launch.prices), None):
        whole, source = config.launch.prices[own], f"from prices.{own}"
    elif name in list_prices():
        whole, source = list_prices()[name], f"for {name}, {LIST_PRICES_ARE}"
        if is_ml:
            source += f". SageMaker charges more, which prices.ml.{name} can say"
    else:
        return Price(None, f"Price: unknown; prices.{names[0]}=DOLLARS gives that of an hour.")
    count = job.instance.device_count
    taken = count if is_here or on_sagemaker else _devices_taken(job, config)
    part = f" The job takes {taken} of {count} devices, and that share of the price." if taken < count else ""
    return Price(
        whole * taken / count if part else whole, f"Price: ${whole:,.2f} a node and hour, {source}.{part}"
    )


def _typed_type(job: Job, config: Config) -> str:
    own = next((stage.settings.run.instance_type for stage in config.stages if stage.name == job.name), None)
    return own or ("" if job.instance.name == "cpu" else config.launch.instance_type) or ""


def _devices_taken(job: Job, config: Config) -> int:
    """Counts those of a node that no other job can use meanwhile."""
    if config.cluster.name != "slurm":
        return job.devices_per_node
    slurm = config.cluster.settings
    is_exclusive = slurm.sbatch_options.get("exclusive", slurm.exclusive)
    if is_exclusive or (is_exclusive is None and job.device is Device.TRAINIUM):
        return job.instance.device_count
    return int(slurm.gpus_per_node or job.devices_per_node)
