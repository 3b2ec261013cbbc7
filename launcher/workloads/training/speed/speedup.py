"""Defines what a speed-up is: a change to the built model that can be undone."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, ClassVar


class Unsuitable(Exception):
    """Says why a speed-up cannot serve this model."""


class Speedup(ABC):
    name: ClassVar[str]
    needs_whole_batch: ClassVar[bool] = False
    """Most are tried on one short row, since a whole batch may not fit in memory without them."""
    micro_batches: ClassVar[int] = 1
    """The trial accumulates the gradients of this many."""
    precision: ClassVar[str | None] = None
    """Names the coarser arithmetic that it brings, if any."""
    failure: Exception | None = None
    """Holds an error that it has worked around, so that the other ranks are not left waiting in a collective."""

    @abstractmethod
    def turn_on(self, undo: ExitStack) -> None:
        """Changes the model, and puts on `undo` what changes it back. All ranks call it together."""

    def keep(self) -> None:  # noqa: B027
        """Is called once it has passed its trial."""


def replace_forward(module: Any, forward: Callable[..., Any], undo: ExitStack) -> None:
    """Gives one module another forward pass. Its hooks, such as FSDP's, and its parameters' names stay."""
    if "forward" in vars(module):
        undo.callback(setattr, module, "forward", module.forward)
    else:
        undo.callback(delattr, module, "forward")
    module.forward = forward


def summary(error: BaseException) -> str:
    """Returns an error as one line for the log."""
    lines = " ".join(" ".join(str(error).strip().splitlines()[:2]).split())[:300]
    return lines if isinstance(error, Unsuitable) else f"{type(error).__name__}: {lines}"
