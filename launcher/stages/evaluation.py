"""The stage `evaluation`. The family in the config choice picks one of three ways to measure a model."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Annotated, ClassVar, Literal, TypeVar

from pydantic import BeforeValidator, Field, PositiveInt

from launcher.hardware.instance import Device
from launcher.plan import Artifact, Job
from launcher.stages import commands
from launcher.stages.base import ByFamily, Need, Stage, StageSettings
from launcher.stages.data_source import DataLocation, DataSource, Reading, is_hub_name
from launcher.stages.model_source import MODEL_PACKAGES, ModelSource, with_hub_token
from validations.errors import Fault
from validations.types import Items, Line, ReadPath, Text


class EvaluationSettings(StageSettings):
    model: ModelSource = ModelSource()
    """What to evaluate."""
    compare_with_base: bool | Literal["untrained"] = False
    """Also measure the model that it was trained from, which after pre-training is one with random weights.
    `untrained` asks for that one in any case."""
    batch_size: PositiveInt = 8
    """Examples in one forward pass."""
    max_context_width: int | None = Field(None, ge=4)
    """Tokens in one example. By default: the prepared length; the model's limit, for loss at most 2048."""
    limit: PositiveInt | None = None
    """Use only this many examples, from the start of the data or of each task."""
    devices: PositiveInt | None = None
    """GPUs to ask for; the default is the node's. The model spreads over them if it is too large for one."""


def _data_or(builtin: str) -> BeforeValidator:
    return BeforeValidator(lambda data: {"fallback": builtin, **data} if isinstance(data, dict) else data)


class LossSettings(EvaluationSettings):
    data: Annotated[DataSource, _data_or("builtin:python_reference")] = Field(
        default_factory=dict, validate_default=True
    )
    """All of `val_dir` is used, or else the held-out share of `train_dir` or of an earlier stage's data."""


class GenerationSettings(LossSettings):
    data: Annotated[DataSource, _data_or("builtin:python_reference_completions")] = Field(
        default_factory=dict, validate_default=True
    )
    """Prompts and completions, or chats. All of `val_dir` is used, or else the held-out share."""
    max_new_tokens: PositiveInt = 64
    """The longest answer to generate."""


class CustomTask(Reading):
    path: DataLocation
    """The task's records: a JSONL file, or any other form that `train_dir` takes."""
    type: Literal["multiple_choice", "generation", "perplexity"]
    """Its columns are `prompt`, `choices` and `answer`; `prompt` and `completion`; or `text`."""
    val_share: float | None = Field(None, gt=0, lt=1)
    """Use only the records that training holds out at this share. By default all are used."""
    skip_broken_lines: bool = False
    """Skip and count the records that cannot be read. Otherwise the first one is an error."""
    max_new_tokens: PositiveInt = 64
    """For `generation`: the longest answer."""
    until: Items[Text] = ("\n",)
    """For `generation`: what ends an answer."""


class HarnessSettings(EvaluationSettings):
    tasks: Items[Line] = ()
    """Tasks, groups or tags of lm-evaluation-harness, or of `include_path`."""
    custom_tasks: dict[Line, CustomTask] = Field(default_factory=dict)
    """Tasks on your own records, by a name of your choice."""
    include_path: ReadPath | None = None
    """A folder of task files in the harness's own YAML format."""
    num_fewshot: int | None = Field(None, ge=0)
    """Solved examples before each question. The default is each task's own."""
    apply_chat_template: bool = False
    """Put the questions in the model's chat format."""
    allow_code_execution: bool = False
    """Let tasks such as humaneval run the code that the model writes."""


E = TypeVar("E", bound=EvaluationSettings)
L = TypeVar("L", bound=LossSettings)


class _Evaluation(Stage[E]):
    workload: ClassVar[str]
    packages: ClassVar[tuple[str, ...]] = ()

    def takes(self) -> Sequence[Need]:
        return self.settings.model.needs()

    def check(self) -> Iterable[Fault]:
        return self.check_processes("devices", self.settings.devices)

    @abstractmethod
    def reads_from_hub(self) -> bool:
        """Whether its data may come from there."""

    def job(self, base: Job) -> Job:
        has_gpus = base.device is Device.GPU
        notes = ("Evaluation runs on the node's CPUs.",) if base.device is Device.TRAINIUM else ()
        uses_hub = self.settings.compare_with_base is True or self.reads_from_hub()
        return replace(
            with_hub_token(base, self.settings.model, needed=uses_hub),
            command=commands.python(commands.workload(f"evaluation.{self.workload}")),
            processes_per_node=(self.settings.devices or base.instance.processes) if has_gpus else 1,
            packages=(*MODEL_PACKAGES, *self.packages),
            notes=(*base.notes, *notes),
        )


class _OnHeldOutData(_Evaluation[L]):
    data_kinds: ClassVar[tuple[Artifact, ...]]

    def takes(self) -> Sequence[Need]:
        data = self.settings.data
        need = Need("data", self.data_kinds, "data.val_dir", optional=data.fallback is not None)
        return (*super().takes(), *(() if data.val_dir or data.train_dir else (need,)))

    def reads_from_hub(self) -> bool:
        data = self.settings.data
        return is_hub_name(data.val_dir or data.train_dir or (data.fallback.path if data.fallback else ""))

    def job(self, base: Job) -> Job:
        job, data = super().job(base), self.settings.data
        is_taken = any(taken.name == "data" for taken in job.inputs)
        if data.fallback and not (data.val_dir or data.train_dir or is_taken):
            note = f"Evaluates on {data.fallback.path}. Set {self.context.key}.data.val_dir to use your data."
            job = replace(job, notes=(*job.notes, note))
        packages = (*job.packages, *data.packages(), *(("pyarrow", "zstandard") if is_taken else ()))
        records = data.to_check(f"{self.context.key}.data", "example")
        return replace(job, packages=tuple(dict.fromkeys(packages)), records=records)


class LossEvaluation(_OnHeldOutData[LossSettings]):
    """Held-out loss and perplexity."""

    settings_model = LossSettings
    workload = "loss"
    data_kinds = (Artifact.DATASET, Artifact.CORPUS)


class GenerationEvaluation(_OnHeldOutData[GenerationSettings]):
    """Held-out loss, and exact match and ROUGE of generated answers."""

    settings_model = GenerationSettings
    workload = "generation"
    packages = ("rouge-score",)
    data_kinds = (Artifact.CORPUS,)


class HarnessEvaluation(_Evaluation[HarnessSettings]):
    """Tasks of lm-evaluation-harness."""

    settings_model = HarnessSettings
    workload = "harness"
    packages = ("lm-eval", "datasets", "zstandard")

    def reads_from_hub(self) -> bool:
        own = self.settings.custom_tasks.values()
        return bool(self.settings.tasks) or any(is_hub_name(task.path) for task in own)

    def check(self) -> Iterable[Fault]:
        yield from super().check()
        names = Counter([*self.settings.tasks, *self.settings.custom_tasks])
        if not names:
            cure = "Name a task of the harness, such as hellaswag, or add one under custom_tasks"
            yield self.fault("tasks", "there is no task to run", cure, [])
        for name, count in names.items():
            if count > 1:
                yield self.fault("tasks", "names a task twice", "Give each task a name of its own", name)


_HARNESS_FAMILIES = """
    gpt3 prompt_gpt3 llama prompt_llama llama3
    bloom deepseek falcon gemma gpt2 gpt_oss mistral mixtral opt qwen rwkv smollm2
"""
_GENERATION_FAMILIES = "t5 mt5 prompt_t5 prompt_mt5 adapter_t5 adapter_gpt3 ia3_t5 ia3_gpt3 peft_llama"

EVALUATION = ByFamily(
    {
        "generic": LossEvaluation,
        **dict.fromkeys(_HARNESS_FAMILIES.split(), HarnessEvaluation),
        **dict.fromkeys(_GENERATION_FAMILIES.split(), GenerationEvaluation),
    }
)
