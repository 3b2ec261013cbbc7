"""Defines how records become a model's examples. Training and evaluation share these settings."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from launcher.settings.data_source import DataLocation, DataSource, Reading
from validations.types import Items, Line, Location, Passthrough, Settings, Text

NO_TEMPLATE = "none"
OWN_SYSTEM_TURNS = (
    "data.system_prompt is not used: each record has its own system turn. If the column `system` means "
    "something else, set data.ignore_columns=[system]."
)

LabelType = Literal["single", "multiple", "number"]


class MixturePart(Reading):
    path: DataLocation
    """The data set, in any form that `train_dir` takes, but not tokenized."""
    weight: float | None = Field(None, gt=0, allow_inf_nan=False)
    """Its share of the examples, relative to the other weights. With no weights, each set counts by its size."""


def _by_name(parts: object) -> object:
    """Names the parts of a list after their files."""
    if not isinstance(parts, list | tuple):
        return parts
    named: dict[str, object] = {}
    for number, part in enumerate(parts, 1):
        path = str(part.get("path", "") if isinstance(part, dict) else part).partition("?")[0]
        name = PurePosixPath(path).name.partition(".")[0]
        named[name if name and name not in named else f"{name}{number}"] = part
    return named


def _bare_path(value: object) -> object:
    return {"path": value} if isinstance(value, str) else value


class ExampleSource(DataSource):
    mixture: Annotated[
        dict[Line, Annotated[MixturePart, BeforeValidator(_bare_path)]], BeforeValidator(_by_name)
    ] = Field(default_factory=dict)
    """Several data sets in place of `train_dir`, by names of your choice, each with its own reading keys."""

    @model_validator(mode="after")
    def _check_mixture(self) -> Self:
        if self.mixture and self.train_dir:
            raise ValueError(
                "has both train_dir and mixture. Make that data a part of the mixture, or remove one"
            )
        if dotted := [name for name in self.mixture if "." in name]:
            raise ValueError(f"the name {dotted[0]!r} in mixture has a dot, which keys cannot. Rename it")
        if len({part.weight is None for part in self.mixture.values()}) > 1:
            bare = next(name for name, part in self.mixture.items() if part.weight is None)
            raise ValueError(
                f"mixture.{bare} has no weight, but others have. Give every data set one, or none"
            )
        return self

    def training_places(self) -> Iterator[tuple[str, str, Reading]]:
        yield from super().training_places()
        yield from ((f"mixture.{name}.path", part.path, part) for name, part in self.mixture.items())

    def without_training_data(self) -> "ExampleSource":
        return self.model_copy(update={"train_dir": None, "fallback": None, "mixture": {}})

    def source_fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ExampleSource.model_fields}

    def to_check(self, key: str, shape: str) -> dict[str, dict[str, Any]]:
        found = super().to_check(key, shape)
        if found and self.mixture:
            found[key]["source"] |= self.model_dump(mode="json", include={"mixture"})
        return found


class PromptFormat(Settings):
    chat_template: Location | None = None
    """A Jinja file, or a model whose template to take. `none` joins prompts and completions as they stand.
    By default the model's own."""
    system_prompt: Text | None = None
    """The system turn of every record that has none. It is saved with the model, and is the next stage's default."""
    chat_template_kwargs: Passthrough = Field(default_factory=dict)
    """Variables of the template, such as `enable_thinking`. They are saved with the model too."""

    @field_validator("system_prompt")
    @classmethod
    def _is_no_file(cls, text: str | None) -> str | None:
        if text and re.fullmatch(r"\S+\.(txt|md)", text):
            raise ValueError("takes the text itself, not a file. A long one goes best into a recipe's YAML")
        return text

    def without_prompts(self) -> str | None:
        """Returns the error for data that is all plain text, if a key here would then have no effect."""
        given = [name for name in ("system_prompt", "chat_template_kwargs") if getattr(self, name)]
        return (
            f"data.{given[0]} has no effect: the records are texts, not prompts or chats. Remove it."
            if given
            else None
        )


class LabelFormat(Settings):
    label_type: LabelType | None = None
    """One label a text, several, or a number to predict. By default lists mean several, and fractions a number."""
    label_separator: Line | None = None
    """What stands between several labels in one cell, such as `;`."""
    label_names: Items[Line] = ()
    """The labels in the order of their ids; a label that is a whole number then counts as an id."""
