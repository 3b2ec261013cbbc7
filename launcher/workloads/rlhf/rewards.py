"""Defines the rule-based rewards, and loads the user's own function."""

import importlib.util
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from launcher.workloads.data.chats import Message
from launcher.workloads.data.shapes import Dialogue
from launcher.workloads.rlhf.verl_layout import from_verl
from launcher.workloads.stage_run import WorkloadError
from validations.errors import suggest


class _Character(str):
    """Acts as the first or last character of a chat's completion, and also as its message."""

    message: Message

    def __getitem__(self, key: Any) -> Any:
        return self.message[key] if isinstance(key, str) else super().__getitem__(key)

    def get(self, key: str, default: object = None) -> Any:
        return self.message.get(key, default)


class ChatCompletion(str):
    """Acts as the text of a chat's completion, so that one reward function serves chats and plain prompts.

    Functions written for TRL's list of messages work too: `completion[0]["content"]`, `prompt + completion`.
    """

    messages: list[Message]

    def __getitem__(self, key: Any) -> Any:
        if key not in (0, -1):
            return super().__getitem__(key)
        character = _Character(super().__getitem__(key) if self else "")
        character.message = self.messages[key]
        return character

    def __radd__(self, prompt: Any) -> Any:
        return prompt + self.messages if isinstance(prompt, list) else prompt + str(self)


def as_text(completion: Dialogue) -> str:
    if isinstance(completion, str):
        return completion
    text = ChatCompletion(completion[-1].get("content") or "")
    text.messages = completion
    return text


def exact_match(completion: str, answer: str) -> float:
    """Returns 1 if the texts are equal but for white space at either end."""
    return float(completion.strip() == answer.strip())


def has_pattern(completion: str, pattern: str) -> float:
    return float(re.search(pattern, completion) is not None)


def users_function(spec: str, code_dir: Path) -> Callable[..., Any]:
    """Imports the function `<file>:<name>` from the copy of the file that the launch put in `code_dir`."""
    file, _, name = spec.rpartition(":")
    # Under its own name, a file such as `math.py` would replace a module.
    found = importlib.util.spec_from_file_location("users_reward", code_dir / Path(file).name)
    assert found and found.loader
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    functions: dict[str, Callable[..., Any]] = {k: v for k, v in vars(module).items() if callable(v)}
    if name not in functions:
        raise WorkloadError(f"grpo.function: {file} has no function {name}. {suggest(name, functions)}")
    return from_verl(functions[name])
