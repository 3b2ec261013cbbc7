"""Defines the errors that users see. The command line turns each into a message and an exit status."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Final

from validations.secret_forms import HIDDEN, is_secret_value, redact

_NO_VALUE: Final = object()
_LONGEST_VALUE = 120


class LauncherError(Exception):
    exit_status: ClassVar[int] = 1

    def __str__(self) -> str:
        """Hides any secret in the message, which may quote what was typed or another program's error."""
        return redact(super().__str__())


class UsageError(LauncherError):
    """The config or the call is wrong."""

    exit_status = 2


class ClusterError(LauncherError):
    """The cluster is unreachable, or refused."""

    exit_status = 3


@dataclass(frozen=True)
class Fault:
    """Describes one mistake in a config: where it is, why it is one, and what to do."""

    key: str
    problem: str
    cure: str = ""
    value: object = _NO_VALUE

    def __str__(self) -> str:
        where = self.key
        if self.value is not _NO_VALUE:
            name = self.key.rpartition(".")[2]
            is_secret = isinstance(self.value, str) and is_secret_value(name, self.value)
            shown = HIDDEN if is_secret else redact(repr(self.value))
            where += f" = {shown[:_LONGEST_VALUE]}{'...' if len(shown) > _LONGEST_VALUE else ''}"
        return f"{where}: {_sentence(self.problem)} {_sentence(self.cure)}".rstrip()


class ConfigError(UsageError):
    """Reports all the faults of one config together."""

    def __init__(self, faults: Iterable[Fault]) -> None:
        self.faults = tuple(faults)
        lines = list(dict.fromkeys(map(str, self.faults)))
        heading = "the config has a fault" if len(lines) == 1 else f"the config has {len(lines)} faults"
        super().__init__(heading + ":" + "".join(f"\n  - {line}" for line in lines))


def refuse(faults: Iterable[Fault]) -> None:
    """Raises the faults together, if there are any."""
    if found := list(faults):
        raise ConfigError(found)


def suggest(name: str, known: Iterable[str], *, most: int = 20) -> str:
    """Returns the advice for a wrong name: the nearest known one, and all choices if they are few."""
    choices = sorted(known)
    near = difflib.get_close_matches(name, choices, n=1, cutoff=0.6)
    parts = [f"Did you mean {near[0]}?"] if near else []
    if choices and len(choices) <= most:
        parts.append(f"Known: {', '.join(choices)}.")
    return " ".join(parts)


def abbreviate(names: Sequence[object], most: int = 6) -> str:
    """Joins the first few names, and counts the rest."""
    return ", ".join(map(str, names[:most])) + (
        f" and {len(names) - most:,} more" if len(names) > most else ""
    )


def _sentence(text: str) -> str:
    return text if not text or text[-1] in ".?" else text + "."
