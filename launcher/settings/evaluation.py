"""Defines the settings of the three ways to evaluate a model."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from launcher.settings.base import StageSettings
from launcher.settings.data_source import DataLocation, Reading
from launcher.settings.example_data import ExampleSource, PromptFormat
from launcher.settings.model_source import ModelSource
from launcher.settings.trained_on import TrainedOn
from validations.types import Items, Line, Location, ReadPath, Text

BUILTIN_TEXT = "builtin:python_reference"


class EvaluationSettings(StageSettings):
    model: ModelSource = ModelSource()
    """What to evaluate."""
    compare_with_base: bool | Literal["untrained"] = False
    """Also measure the model that it was trained from, which after pre-training is one with random weights.
    `untrained` asks for that one in any case."""
    batch_size: PositiveInt = 8
    """Examples in one forward pass. The loss takes fewer if they are longer than 1024 tokens."""
    max_context_width: int | None = Field(None, ge=4)
    """Tokens in one example. By default the model's limit; for the loss, training's width, else at most 2048."""
    limit: PositiveInt | None = None
    """Use only this many examples, from the start of the data or of each task."""
    devices: PositiveInt | None = None
    """GPUs to ask for; the default is the node's. The model spreads over them if it is too large for one."""
    trained_on: tuple[TrainedOn, ...] | None = None
    """Data whose trained records are never scored. By default that of the stages which trained the model, where
    it may share records with what is scored. `[]` scores every record."""


class HeldOutData(PromptFormat, ExampleSource):
    apply_chat_template: bool | None = None
    """Whether the plain prompt of a pair becomes a user's turn. By default as the model was trained."""
    label_separator: Line | None = None
    """What stands between several labels in one cell."""
    concatenate: bool = False
    """Join documents into full windows, as pre-training does."""
    loss_on_prompt: bool = False
    """Score prompts and users' turns too."""
    training_width: int | None = Field(None, ge=4)
    """The width that the model was trained at. It is the loss's window unless `max_context_width` is set."""


def _data_or(builtin: str) -> BeforeValidator:
    fallback = {"path": builtin, "max_lost_share": 1}
    return BeforeValidator(lambda data: {"fallback": fallback, **data} if isinstance(data, dict) else data)


class LossSettings(EvaluationSettings):
    data: Annotated[HeldOutData, _data_or(BUILTIN_TEXT)] = Field(default_factory=dict, validate_default=True)
    """All of `val_dir`, or the held-out share of `train_dir`. By default, what the model's training held out."""


class GenerationSettings(LossSettings):
    data: Annotated[HeldOutData, _data_or("builtin:python_reference_completions")] = Field(
        default_factory=dict, validate_default=True
    )
    """Prompts and completions, or chats. By default, what the model's training held out."""
    max_new_tokens: PositiveInt | None = None
    """The longest answer to generate. By default somewhat more than the longest reference."""


class CustomTask(Reading):
    path: DataLocation
    """The task's records: a JSONL file, or any other form that `train_dir` takes."""
    type: Literal["multiple_choice", "generation", "perplexity"]
    """Its columns are `prompt`, `choices` and `answer`; `prompt` and `completion`; or `text`."""
    val_share: float | None = Field(None, gt=0, lt=1)
    """Use only the records that training holds out at this share. By default all are used."""
    skip_broken_lines: bool = False
    """Skip and count the records that cannot be read. Otherwise the first one is an error."""
    max_new_tokens: PositiveInt | None = None
    """For `generation`: the longest answer. By default somewhat more than the longest reference."""
    until: Items[Text] | None = None
    """For `generation`: what ends an answer. By default the shortest run of line ends that no reference has."""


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
    chat_template: Location | None = None
    """With `apply_chat_template`: a Jinja file, or a model whose template to take. By default the model's own."""
    system_prompt: Text | None = None
    """With `apply_chat_template`: the system turn. By default the one that the model was trained with."""
    allow_code_execution: bool = False
    """Let tasks such as humaneval run the code that the model writes."""
