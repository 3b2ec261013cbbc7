"""Keeps the board of a run or sweep in S3, since SageMaker's jobs share no disk."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from launcher.agent.budget import SPEND, Meter
from launcher.bootstrap.sagemaker.aws import AwsError
from launcher.bootstrap.sagemaker.s3 import S3Folder


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except AwsError as error:
        raise OSError(str(error)) from error


class S3Board:
    def __init__(self, folder: S3Folder) -> None:
        self._folder = folder
        self._versions: dict[str, str] = {}

    def claim(self, topic: str, mark: str) -> bool:
        with _as_os_error():
            return (self._folder / topic).create(mark)

    def marks(self, topic: str) -> list[str]:
        with _as_os_error():
            return list((self._folder / topic).listing())

    def exchange_spend(self, meter: Meter) -> None:
        """Sends this job's file, and brings the other jobs' to the folder in which the agent looks for them."""
        remote, own = self._folder / SPEND, meter.file.name
        remote.write(own, meter.file.read_bytes())
        listed = {name: entry for name, entry in remote.listing().items() if name != own}
        remote.download({n: e for n, e in listed.items() if e["ETag"] != self._versions.get(n)}, meter.folder)
        self._versions = {name: entry["ETag"] for name, entry in listed.items()}
