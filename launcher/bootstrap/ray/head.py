"""Asks Ray's head about other jobs, and hands secrets over through its in-memory store."""

from functools import cache
from typing import Any

from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_get, _internal_kv_put


def take(uri: str) -> bytes:
    """Reads an uploaded package and deletes it, so that it is in the memory of this job's processes alone."""
    content = _internal_kv_get(uri)
    _internal_kv_del(uri)
    return bytes(content or b"")


def leave(uri: str, content: bytes) -> None:
    _internal_kv_put(uri, content)


@cache
def jobs() -> Any:
    from ray.job_submission import JobSubmissionClient

    return JobSubmissionClient()


def status_of(job_id: str) -> str | None:
    """Returns a job's status, such as RUNNING, or None if Ray has no such job."""
    try:
        return str(jobs().get_job_status(job_id).value)
    except RuntimeError as error:
        if "status code 404" not in str(error):
            raise
        return None
