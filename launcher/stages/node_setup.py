"""Defines the steps of `node_setup`, which run once on each node before a stage."""

import json
import os
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from launcher.agent.node_setup import STEPS_FILE
from launcher.plan import Job
from launcher.settings.base import StageSettings
from launcher.settings.data_preparation import TokenizerSettings
from launcher.settings.data_source import DataSource
from launcher.settings.download import DownloadSettings, Files
from launcher.stages.base import Stage
from launcher.stages.data.download import Download
from validations.errors import Fault, suggest
from validations.types import InputPath, Items, Line, Settings, Text


def _on_the_node(path: str) -> str:
    if not path.startswith("/") or not os.path.normpath(path).strip("/"):
        raise ValueError("must be an absolute path on the node, such as /scratch/model")
    return os.path.normpath(path)


NodePath = Annotated[Line, AfterValidator(_on_the_node)]


class Step(Settings):
    step: str
    stages: Items[Line] = ()
    """The stages that it runs before. By default all."""

    @abstractmethod
    def arguments(self) -> dict[str, Any]:
        """Returns the arguments for the step's function in the agent."""

    def packages(self) -> Sequence[str]:
        return ()


class Nvme(Step):
    step: Literal["nvme"]
    """Format a local scratch disk, and mount it."""
    device: NodePath
    """Such as `/dev/nvme1n1`. One that is in use, or has a partition or a signature, is never formatted."""
    path: NodePath
    """Where to mount it."""
    sudo: bool = False
    """Run the commands through sudo, for a job that is not root."""
    erase: bool = False
    """Format it even if it is neither a cloud's instance store nor provably blank, so that raw data on it is lost."""

    def arguments(self) -> dict[str, Any]:
        return self.model_dump(include={"device", "path", "sudo", "erase"})


class FetchModel(Step, Files):
    step: Literal["fetch_model"]
    """Download a model to the node."""
    path: NodePath
    """The folder to fill. Give it to a stage as its model."""

    def arguments(self) -> dict[str, Any]:
        files = self.model_dump(mode="json", include=set(Files.model_fields), exclude_defaults=True)
        return {"path": self.path, "workload": "download", "config": {"model": files}}

    def packages(self) -> Sequence[str]:
        return ("huggingface_hub",) if self.hub_name else ()


class FetchDataset(Step):
    step: Literal["fetch_dataset"]
    """Fetch text, and tokenize it on the node."""
    path: NodePath
    """The folder to fill. Give it to a stage as its `train_dir`."""
    data: DataSource = DataSource()
    tokenizer: TokenizerSettings = TokenizerSettings()
    sequence_length: int = Field(2048, ge=2)
    """Tokens in a packed sequence."""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if not self.data.train_dir or not self.tokenizer.name_or_path:
            raise ValueError(
                "needs data.train_dir and tokenizer.name_or_path, so that all nodes make the same"
            )
        return self

    def arguments(self) -> dict[str, Any]:
        config = self.model_dump(mode="json", exclude={"step", "stages", "path"}, exclude_defaults=True)
        return {"path": self.path, "workload": "data_preparation", "config": config}

    def packages(self) -> Sequence[str]:
        return ("tokenizers", "transformers", "sentencepiece", "protobuf", *self.data.packages())


class ClearExtensionCache(Step):
    step: Literal["clear_extension_cache"]
    """Remove the C++ and CUDA extensions that torch has built, and their stale locks."""

    def arguments(self) -> dict[str, Any]:
        return {}


class Command(Step):
    step: Literal["command"]
    """Run shell lines."""
    run: Text
    """For bash. They run again on a requeued job, so make them safe to repeat."""

    def arguments(self) -> dict[str, Any]:
        return {"run": self.run}


STEPS: dict[str, type[Step]] = {
    "nvme": Nvme,
    "fetch_model": FetchModel,
    "fetch_dataset": FetchDataset,
    "clear_extension_cache": ClearExtensionCache,
    "command": Command,
}


def _named(value: object) -> object:
    """Reads a bare name as a step with no keys, and refuses an unknown step."""
    step = {"step": value} if isinstance(value, str) else value
    if isinstance(step, dict) and (name := str(step.get("step", ""))) not in STEPS:
        problem = f"there is no step {name}" if name else "needs the key `step`"
        raise ValueError(f"{problem}. {suggest(name, STEPS)}")
    return step


AnyStep = Annotated[
    Nvme | FetchModel | FetchDataset | ClearExtensionCache | Command,
    Field(discriminator="step"),
    BeforeValidator(_named),
]


def check_steps(steps: Sequence[Step], stages: Sequence[Stage[Any]]) -> Iterable[Fault]:
    names = [stage.context.name for stage in stages]
    for index, step in enumerate(steps):
        key = f"node_setup.{index}"
        for name in set(step.stages) - set(names):
            yield Fault(f"{key}.stages", "this run has no such stage", suggest(name, names), name)
        if isinstance(step, FetchModel):
            settings = DownloadSettings.model_validate(step.arguments()["config"])
            for fault in Download(settings, replace(stages[0].context, key=key)).check():
                cure = fault.cure if step.source else "Set it to a hub name or to URLs"
                yield replace(fault, key=fault.key.replace(".model.", "."), cure=cure)


def with_node_setup(job: Job, all_steps: Sequence[Step]) -> Job:
    steps = {index: step for index, step in enumerate(all_steps) if job.name in (step.stages or [job.name])}
    if not steps:
        return job
    listed = [
        {"name": f"node_setup.{index} ({step.step})", "step": step.step, "arguments": step.arguments()}
        for index, step in steps.items()
    ]
    reads = dict(job.reads)
    for index, step in steps.items():
        reads |= {k: (str(v),) for k, v in step.leaves(f"node_setup.{index}") if isinstance(v, InputPath)}
    # What a step makes is only on the nodes, so no back end may look for it here, or ship it.
    made = [step.path for step in steps.values() if isinstance(step, Nvme | FetchModel | FetchDataset)]
    for key, paths in reads.items():
        reads[key] = tuple(path for path in paths if not any(map(PurePosixPath(path).is_relative_to, made)))
    fetches = any(isinstance(step, FetchModel | FetchDataset) for step in steps.values())
    packages = (name for step in steps.values() for name in step.packages())
    return replace(
        job,
        files={**job.files, STEPS_FILE: json.dumps({"format": 1, "steps": listed}, indent=2) + "\n"},
        reads={key: paths for key, paths in reads.items() if paths},
        packages=(*job.packages, *packages),
        optional_secrets=(*job.optional_secrets, "HF_TOKEN") if fetches else job.optional_secrets,
    )


class OnNodesSettings(StageSettings):
    nodes: int = Field(1, ge=1)
    """How many nodes to set up."""


class OnNodes(Stage[OnNodesSettings]):
    """Serves the verb `on-nodes`. It runs nothing but the set-up before it."""

    settings_model = OnNodesSettings

    def job(self, base: Job) -> Job:
        processes = base.instance.processes
        return replace(base, command=("true",), nodes=self.settings.nodes, processes_per_node=processes)
