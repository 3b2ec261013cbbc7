"""Picks a handful of a stage's answers for the page, from a training's samples or an evaluation's predictions."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

from launcher.agent.records import SAMPLES_FILE, numbers_in

_OF_A_STEP = 4
_OF_AN_EVALUATION = 5
_MOST_CHARACTERS = 600
_MOST_BYTES = 64 << 20

Line = Mapping[str, Any]


@dataclass(frozen=True)
class Sample:
    prompt: str
    answer: str
    reference: str | None = None
    base_answer: str | None = None
    reward: float | None = None
    is_cut_off: bool = False
    """The limit on new tokens ended the answer, and not the model."""


@dataclass(frozen=True)
class SampleTable:
    title: str
    samples: Sequence[Sample]

    def has(self, column: str) -> bool:
        return any(getattr(sample, column) is not None for sample in self.samples)


def sample_tables(stage_dir: Path) -> list[SampleTable]:
    return [*_of_training(stage_dir / SAMPLES_FILE), *_of_evaluation(stage_dir / "output")]


def _of_training(file: Path) -> Iterator[SampleTable]:
    """Yields the answers of the first step and the last. If any step has rewards, only such steps count."""
    steps = _by_step(file)
    rewarded = [step for step, lines in steps.items() if any(_reward(line) is not None for line in lines)]
    shown = sorted(rewarded or steps)
    for step in dict.fromkeys(shown[:1] + shown[-1:]):
        samples = [_sample(line, "answer") for line in _spread(steps[step])]
        yield SampleTable(f"Answers at step {step:,}", samples)


def _by_step(file: Path) -> dict[int, list[Line]]:
    """Returns each step's lines, from the latest attempt that wrote any for it."""
    attempts: dict[int, dict[int, list[Line]]] = {}
    for line in _lines(file):
        step, attempt = line.get("step"), line.get("attempt", 1)
        if type(step) is int and type(attempt) is int and {"prompt", "answer"} <= line.keys():
            attempts.setdefault(step, {}).setdefault(attempt, []).append(line)
    return {step: written[max(written)] for step, written in attempts.items()}


def _spread(lines: Sequence[Line]) -> Sequence[Line]:
    """Picks at even distances, since neighbours are often answers to one prompt."""
    count = min(len(lines), _OF_A_STEP)
    return [lines[number * len(lines) // count] for number in range(count)]


def _of_evaluation(output: Path) -> Iterator[SampleTable]:
    own = islice(_lines(output / "predictions.jsonl"), _OF_AN_EVALUATION)
    bases = chain(_lines(output / "base_predictions.jsonl"), repeat({}))
    samples = [
        _sample(line, "prediction", base.get("prediction") if base.get("prompt") == line["prompt"] else None)
        for line, base in zip(own, bases, strict=False)
        if {"prompt", "prediction"} <= line.keys()
    ]
    if samples:
        yield SampleTable("The first answers", samples)


def _sample(line: Line, answer_key: str, base_answer: object = None) -> Sample:
    reference = line.get("reference")
    return Sample(
        _shortened(line["prompt"]),
        _shortened(line[answer_key]),
        None if reference is None else _shortened(reference),
        None if base_answer is None else _shortened(base_answer),
        _reward(line),
        is_cut_off=line.get("stopped") in (False, 0),
    )


def _reward(line: Line) -> float | None:
    return numbers_in(line).get("reward")


def _shortened(value: object) -> str:
    """Keeps both ends of a long text, since a prompt's question and an answer's result often come last."""
    text, half = (
        value if isinstance(value, str) else json.dumps(value, ensure_ascii=False),
        _MOST_CHARACTERS // 2,
    )
    note = f" [… {len(text) - 2 * half:,} characters …] "
    return text if len(text) <= _MOST_CHARACTERS + len(note) else text[:half] + note + text[-half:]


def _lines(file: Path) -> Iterator[Line]:
    """Yields each line's object as it is asked for, and an empty one for a line that holds none."""
    left = _MOST_BYTES
    with suppress(OSError), file.open("rb") as opened:
        while text := opened.readline(left):
            left -= len(text)
            yield _parsed(text.decode(errors="replace"))


def _parsed(text: str) -> Line:
    # A killed job leaves half a line, and the next attempt appends its first one to that.
    for candidate in (text, text[max(0, text.rfind('{"step"')) :]):
        with suppress(ValueError, RecursionError):
            if isinstance(line := json.loads(candidate), dict):
                return line
    return {}
