"""Judges an input that is neither on this machine nor on anything mounted, so that only the image can have it."""

from launcher.clusters.image import for_device
from launcher.plan import Job


def may_be_in_the_image(job: Job, path: str, default_image: str) -> bool:
    """Returns False for a default image, which holds no data, and for a path that was typed as one of this machine."""
    return job.container != for_device(default_image, job.device) and path not in job.relative_reads


def absence_warning(job: Job, key: str, path: str) -> str:
    return f"{key}: {path} is neither on this machine nor under a mount, so {job.container} must have it."
