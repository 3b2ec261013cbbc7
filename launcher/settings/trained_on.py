"""Names the data that a model was trained on, so that an evaluation can leave it out."""

import os
import re
from pathlib import PurePosixPath
from typing import Literal

from launcher.settings.example_data import ExampleSource
from validations.types import Line


class TrainedOn(ExampleSource):
    """Names data that a model was trained on, apart from what these settings hold out."""

    shape: Literal["example", "text", "pair", "prompt"] = "example"
    """How its records were read: by supervised training, data preparation, DPO, or GRPO and PPO."""
    apply_chat_template: bool = False
    """Whether pairs or prompts were read as chats."""
    stage: Line | None = None
    """The earlier stage whose output the data is, in place of `train_dir`."""


def may_share_records(first: str, second: str) -> bool:
    """Returns whether two locations are the same, or one is a folder or a pattern that may hold the other."""
    if not (first.startswith("/") and second.startswith("/")):
        return bool(first) and first == second
    one, other = (PurePosixPath(os.path.realpath(_before_pattern(path))) for path in (first, second))
    return one.is_relative_to(other) or other.is_relative_to(one)


def _before_pattern(path: str) -> str:
    return re.sub(r"/[^/]*[*?[].*", "", path) or "/"
