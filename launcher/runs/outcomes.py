"""Reads what a stage has to show for its work: its results, and the step that it published."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.agent import records
from launcher.agent.files import read_json
from launcher.runs.headline import BOOKKEEPING

BASE_PREFIX = "base_"
CLEANED_FILE = "cleaned.json"
"""This file in a stage's folder lists, under `removed`, the kinds of files that `clean` has deleted or begun to."""

Figures = Mapping[str, float | None]
"""None stands for a figure that is not finite."""


@dataclass(frozen=True)
class Selection:
    """Says which step a stage published, where the validation loss decided that."""

    published_step: int
    last_step: int
    stopped_early: bool
    summary: str
    figures: Figures
    """These are from the published model's validation."""


def read_selection(stage_dir: Path, record: Mapping[str, Any]) -> Selection | None:
    saved: Any = record.get("selection") or records.remarks(stage_dir).get("selection")
    try:
        steps = int(saved["published_step"]), int(saved["last_step"])
        figures = records.numbers_in(saved["figures"])
        return Selection(*steps, bool(saved["stopped_early"]), str(saved["summary"]), figures)
    except (LookupError, TypeError, ValueError):
        # There is none, or a script has written a file of its own by that name.
        return None


def read_results(
    stage_dir: Path, record: Mapping[str, Any], stage_class: str
) -> tuple[Figures | None, Figures | None]:
    """Returns the model's results and its base's. A remote job's record has them before any file is fetched."""
    here = records.remarks(stage_dir)
    # Kubernetes may have cut the record short, and a file that an earlier attempt wrote may lack the base's.
    found = max(
        record, here, key=lambda each: len(each.get("results", ())) + len(each.get("base_results", ()))
    )
    if "results" in found or not stage_class.endswith("Evaluation"):
        return found.get("results"), found.get("base_results")
    # The record of an earlier release has them only among its metrics.
    logged = {n: v for n, v in records.numbers_in(record.get("metrics")).items() if n not in BOOKKEEPING}
    base = {name: logged[BASE_PREFIX + name] for name in logged if BASE_PREFIX + name in logged}
    own = {name: value for name, value in logged.items() if not is_of_the_base(name, logged)}
    return own or None, base or None


def cleaned_of(stage_dir: Path) -> set[str]:
    """Returns which of `optimizer`, `tokens`, `checkpoints` and `weights` the stage has lost to `clean`."""
    return set(read_json(stage_dir / CLEANED_FILE).get("removed", ()))


def is_of_the_base(name: str, beside: Mapping[str, Any]) -> bool:
    """Returns whether a logged figure is the base model's counterpart of another."""
    return name.startswith(BASE_PREFIX) and name.removeprefix(BASE_PREFIX) in beside
