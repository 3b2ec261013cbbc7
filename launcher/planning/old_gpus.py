"""Refuses a GPU that the job's PyTorch cannot use, where both are known at launch. The job finds out otherwise."""

import sys
from collections.abc import Iterator

from launcher.clusters.image import DEFAULT_IMAGE
from launcher.hardware import cuda
from launcher.plan import Job, Plan
from launcher.settings import dotted
from validations.errors import Fault


def check_gpus(plan: Plan) -> Iterator[Fault]:
    for job in plan.to_run:
        is_on_cpus = dotted.get(job.config, "trainer.accelerator") == "cpu"
        uses_torch = "torch" in job.packages and job.command[0] != "bash" and not is_on_cpus
        if uses_torch and cuda.is_before_turing(job.instance) and (where := _too_new_torch(plan, job)):
            problem = (
                f"the PyTorch of {where} is built for a CUDA that has dropped the {job.instance.device_name}"
            )
            cure = (
                "Choose a newer GPU, or set `container` or `python` to a PyTorch that is built for CUDA 12.6"
            )
            yield Fault("instance_type", problem, cure, job.instance.name)
            return


def _too_new_torch(plan: Plan, job: Job) -> str | None:
    """Returns where the job's PyTorch comes from, if it is sure to be built for too new a CUDA."""
    if plan.pre_script or plan.requirements or "node_setup.json" in job.files or "PYTHONPATH" in job.env:
        return None  # Each of these may bring another.
    if job.container:
        return "the default image" if job.container == DEFAULT_IMAGE else None
    is_too_new = plan.python == sys.executable and (cuda.installed_cuda() or 0) >= cuda.FIRST_WITHOUT_THEM
    return plan.python if is_too_new else None
