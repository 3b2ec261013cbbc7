"""Rewards that a rule can give, and the user's own function."""

import importlib.util
import re
import sys
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any

from launcher.workloads.stage_run import WorkloadError
from validations.errors import suggest

# A minus counts only where it cannot be a subtraction or a range.
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")


def exact_match(completion: str, answer: str) -> float:
    """Only white space at either end is forgiven."""
    return float(completion.strip() == answer.strip())


def has_pattern(completion: str, pattern: str) -> float:
    return float(re.search(pattern, completion) is not None)


def last_number(text: str) -> Decimal | None:
    found = _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-"))
    return Decimal(found[-1].replace(",", "")) if found else None


def same_number(completion: str, answer: str) -> float:
    number = last_number(completion)
    return float(number is not None and number == last_number(answer))


def users_function(spec: str, code_dir: Path) -> Callable[..., Any]:
    """`spec` is `<file>:<name>` as it was at launch. The file's copy in `code_dir` is what runs."""
    file, _, name = spec.rpartition(":")
    # Under its own name, a file such as `math.py` would replace a module.
    found = importlib.util.spec_from_file_location("users_reward", code_dir / Path(file).name)
    assert found and found.loader
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    functions: dict[str, Callable[..., Any]] = {k: v for k, v in vars(module).items() if callable(v)}
    if name not in functions:
        raise WorkloadError(f"grpo.function: {file} has no function {name}. {suggest(name, functions)}")
    return functions[name]
