"""Keeps what files and earlier runs have said, so that the points of a sweep read them once."""

from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING

from launcher.planning.forecasting.history import History

if TYPE_CHECKING:
    from launcher.planning.data.epochs import Epoch


class Effort(Enum):
    """Says how much may be spent on the data."""

    GLANCE = "read a little, and guess the tokens"
    LAUNCH = "read more, and load the tokenizer"
    FIT = "also train a tokenizer, if the job would"

    @property
    def room(self) -> int:
        """Returns how many characters to read."""
        return 1 << 17 if self is Effort.GLANCE else 1 << 21


@dataclass
class Findings:
    epochs: dict[tuple[str, Effort], "Epoch | str"] = field(default_factory=dict)
    """Holds each epoch by the digest of its data, or why it is unknown."""
    _histories: dict[str, History] = field(default_factory=dict)

    def history_in(self, results_dir: str) -> History:
        if results_dir not in self._histories:
            self._histories[results_dir] = History(results_dir)
        return self._histories[results_dir]
