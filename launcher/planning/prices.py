"""Finds what an hour of one of a job's nodes costs."""

from launcher.hardware.catalogue import list_prices
from launcher.plan import Job
from launcher.planning.schema import Config


def dollars_per_hour(job: Job, config: Config) -> float | None:
    return config.launch.prices.get(job.instance.name, list_prices().get(job.instance.name))
