"""Describes a check that is made before a submission, and its failure."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Check:
    kind: str
    key: str
    subject: str
    """This is the path, the interpreter, or the model's name."""
    doubt: str = ""
    """Says why the job may find things otherwise. If it is set, a failure is only a warning."""
    details: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Failure:
    problem: str
    cure: str
    """The words on how to skip the check are appended to this."""
    is_certain: bool = True
