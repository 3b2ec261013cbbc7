"""Finds what a classifier predicts from the labels in its data, and turns each label into a target."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from launcher.settings.example_data import LabelFormat, LabelType
from launcher.workloads import models
from launcher.workloads.data.records import Record
from launcher.workloads.stage_run import WorkloadError
from validations.errors import abbreviate
from validations.types import spell

_PROBLEM_TYPES: dict[LabelType, str] = {
    "single": "single_label_classification",
    "multiple": "multi_label_classification",
    "number": "regression",
}
_MOST_LABELS = 10_000
_SEPARATORS = ",;|"
_FLAGS = {"0": False, "1": True, "false": False, "true": True}


class UnknownLabelError(Exception):
    """The message is the reason in the stage's account."""


@dataclass(frozen=True)
class Labels:
    type: LabelType
    names: tuple[str, ...]
    separator: str | None = None
    takes_ids: bool = False
    """A whole number that is no label's name counts as a label's id."""
    is_multi_hot: bool = False
    """A list has a 0 or a 1 for each label."""

    @classmethod
    def find(cls, values: Iterable[object], settings: LabelFormat, known: "Labels | None" = None) -> "Labels":
        """Reads all of the data's labels. `known` are those of the starting model, which stay if they suffice."""
        found, lengths, counts = dict[str, None](), set[int](), Counter[str]()
        for value in (value for value in values if value is not None):
            names = _names(value, settings.label_separator)
            if isinstance(value, list):
                lengths.add(len(value))
            for name in names:
                number = _number(name)
                counts["words" if number is None else "whole" if number.is_integer() else "fractions"] += 1
                if len(found) <= _MOST_LABELS:
                    found[name] = None
        # A column of numbers may say `N/A` here and there.
        usual: LabelType = "number" if counts["fractions"] > counts["words"] else "single"
        kind = settings.label_type or ("multiple" if lengths or settings.label_separator else usual)
        if kind == "number":
            return cls(kind, tuple(settings.label_names[:1]) or ("value",))
        if len(lengths) == 1 and (length := max(lengths)) > 1 and found.keys() <= _FLAGS.keys():
            given = settings.label_names or (known.names if known and len(known.names) == length else ())
            if given and len(given) != length:
                raise WorkloadError(
                    f"each list has {length} flags, but data.label_names has {len(given)} names."
                )
            return cls("multiple", given or tuple(map(str, range(length))), is_multi_hot=True)
        if settings.label_names:
            return cls(kind, settings.label_names, settings.label_separator, takes_ids=True)
        if known and known.type == kind and found.keys() <= set(known.names):
            return replace(known, separator=settings.label_separator)
        _require_unambiguous(list(found), may_be_joined=kind == "single" and not settings.label_type)
        names = sorted(found) if counts["words"] else sorted(found, key=float)
        return cls(kind, tuple(names), settings.label_separator)

    @classmethod
    def of_any(cls, values: Iterable[object], settings: LabelFormat) -> "Labels":
        """Takes a part of the labels as they come, for when only the texts' tokens matter."""
        names = {name for value in values for name in _names(value, settings.label_separator)}
        return cls("multiple", tuple(names), settings.label_separator)

    @classmethod
    def of_model(cls, config: Any, separator: str | None = None) -> "Labels":
        usual: LabelType = "number" if config.num_labels == 1 else "single"
        kind = next((own for own, theirs in _PROBLEM_TYPES.items() if theirs == config.problem_type), usual)
        return cls(
            kind, tuple(name for _, name in sorted(config.id2label.items())), separator, takes_ids=True
        )

    def for_data(self, values: Iterable[object]) -> "Labels":
        """Returns a model's labels as this data writes them: as flags if all of its lists are such."""
        lists = (_names(value, None) for value in values if value is not None)
        are_flags = all(len(one) == len(self.names) and set(one) <= _FLAGS.keys() for one in lists)
        return replace(self, is_multi_hot=self.type == "multiple" and are_flags)

    def __str__(self) -> str:
        if self.type == "number":
            return "a number"
        return f"{'one' if self.type == 'single' else 'any'} of {len(self.names)} labels ({abbreviate(self.names)})"

    def describe(self, config: Any, tokenizer: Any) -> None:
        """Makes the config a classifier's. A causal one reads its result at the last token that is no pad token."""
        config.id2label = dict(enumerate(self.names))
        config.label2id = dict(self._ids)
        config.problem_type = _PROBLEM_TYPES[self.type]
        config.pad_token_id = config.get_text_config().pad_token_id = tokenizer.pad_token_id

    def target(self, value: object) -> list[float]:
        """Returns the number, or the ids of the labels."""
        names = _names(value, self.separator)
        if self.is_multi_hot and isinstance(value, list):
            return [float(number) for number, name in enumerate(names) if _FLAGS[name]]
        if len(names) != 1 and self.type != "multiple":
            raise UnknownLabelError("not exactly one label; set data.label_type=multiple")
        if self.type != "number":
            return sorted({float(self._id(name)) for name in names})
        if (number := _number(names[0])) is None:
            raise UnknownLabelError("a label that is no number")
        return [number]

    def shown(self, target: list[float]) -> str:
        if self.type == "number":
            return f"{target[0]:g}"
        return ", ".join(self.names[int(number)] for number in target)

    def _id(self, name: str) -> int:
        if name in self._ids:
            return self._ids[name]
        if self.takes_ids and name.isdecimal() and int(name) < len(self.names):
            return int(name)
        raise UnknownLabelError(f"the unknown label {name[:30]!r}")

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.names)}


def labels_of(records: Iterable[Record], settings: LabelFormat, config: Any) -> Labels | None:
    """Returns the labels if the first record has one, and so the data is a classifier's. It reads them twice."""
    if "label" not in next(iter(records), {}):
        if given := [name for name in LabelFormat.model_fields if getattr(settings, name)]:
            raise WorkloadError(
                f"data.{given[0]} is set, but the records have no `text` and `label`. Name yours in data.columns."
            )
        return None
    if models.Kind.of(config) is models.Kind.SEQ2SEQ:
        raise WorkloadError(
            "a classifier needs an encoder or a causal model. To have this one write the label, set "
            "data.columns to {prompt: text, completion: label}."
        )
    known = Labels.of_model(config) if models.is_classifier(config) else None
    return Labels.find((record.get("label") for record in records), settings, known)


def _names(value: object, separator: str | None) -> list[str]:
    parts = value.split(separator) if isinstance(value, str) and separator else value
    texts = (
        spell(part).strip() for part in (parts if isinstance(parts, list) else [parts]) if part is not None
    )
    # A column with a blank cell comes from pandas as 1.0 and 2.0.
    return [re.sub(r"^(-?\d+)\.0+$", r"\1", text) for text in texts if text]


def _number(text: str) -> float | None:
    with suppress(ValueError):
        return number if math.isfinite(number := float(text)) else None
    return None


def _require_unambiguous(names: list[str], *, may_be_joined: bool) -> None:
    if len(names) > _MOST_LABELS:
        raise WorkloadError(
            f"the data has over {_MOST_LABELS:,} different labels. Check data.columns.label, or set "
            "data.label_type=number."
        )
    if len(names) < 2:
        raise WorkloadError(
            f"the data has only the label {', '.join(map(repr, names)) or 'of a blank cell'}, and a classifier "
            "needs two. To train a language model on the text, set data.ignore_columns=[label,labels]."
        )
    spellings: dict[str, str] = {}
    for name in names:
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            raise WorkloadError(
                f"the labels {other!r} and {name!r} differ only in case. Spell them alike, or list all labels in "
                "data.label_names."
            )
    if may_be_joined and all(re.fullmatch(r"-?\d+(,\d+)?", name) for name in names) and "," in "".join(names):
        raise WorkloadError(
            "labels such as 3,5 may be numbers with a decimal comma, or several labels. Write numbers with a "
            "point, or set data.label_separator=','."
        )
    for name, separator in (
        (name, one) for name in names for one in _SEPARATORS if may_be_joined and one in name
    ):
        if any(spellings.get(part.strip().casefold()) for part in name.split(separator)):
            raise WorkloadError(
                f"the label {name!r} may be several. If so, set data.label_separator='{separator}'; "
                "if it is one, set data.label_type=single."
            )
