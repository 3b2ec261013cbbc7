"""The stage `checksums`: lists the digest of each file of a model."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from typing import Literal

from launcher.agent import contract
from launcher.plan import Artifact, Job, Variable
from launcher.stages.base import Need, Stage, StageSettings
from validations.types import ReadPath


class ChecksumSettings(StageSettings):
    model: ReadPath | None = None
    """A model's folder. By default the model of the nearest earlier stage."""
    algorithm: Literal["sha256", "sha512"] = "sha256"
    """The digest."""


class Checksums(Stage[ChecksumSettings]):
    settings_model = ChecksumSettings
    cpu_only = True

    def takes(self) -> Sequence[Need]:
        return [] if self.settings.model else [Need("model", (Artifact.MODEL,), key="model")]

    def job(self, base: Job) -> Job:
        model = self.settings.model or Variable(base.inputs[0].variable)
        return replace(
            base,
            # The program travels in the stage's folder, so no node needs this package.
            files={"digests.py": files("launcher_example").joinpath("digests.py").read_text()},
            command=("python", Variable(contract.STAGE_DIR, "/digests.py"), self.settings.algorithm, model),
        )
