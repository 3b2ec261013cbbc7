"""Asks for forecasts, and writes the records of runs that took a known time."""

import io
import json
import random
from contextlib import chdir, redirect_stdout

from launcher.agent import records
from launcher.cli.main import main

WORDS = "the of a class object method function name value is in to and returns list string".split()  # noqa: SIM905


def printed(launcher, *arguments):
    """What the command line prints, in this process."""
    with chdir(launcher.folder), redirect_stdout(io.StringIO()) as out:
        assert main(list(map(str, arguments))) == 0
    return out.getvalue()


def fit(launcher, *overrides):
    return json.loads(printed(launcher, "fit", *overrides, "--json"))


def forecast(launcher, *overrides):
    return launcher.plan(*overrides).jobs[-1].forecast


def sentences(count, fewest=5, most=15, seed=0):
    draws = random.Random(seed)
    return [
        f"{number} " + " ".join(draws.choices(WORDS, k=draws.randint(fewest, most)))
        for number in range(count)
    ]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def questions(count, **lengths):
    return jsonl({"prompt": "say", "completion": text} for text in sentences(count, **lengths))


def finish(stage_dir, *, start=20.0, pace=0.5, end=10.0, steps=100, outcome="succeeded", **figures):
    """Makes a stage of a dry run look as if it had taken that many seconds. A figure is a function of the step."""
    began = 1_700_000_000
    logged = [1, *range(10, steps + 1, 10)] if steps else []
    lines = (
        {"step": step, "loss": 1, "learning_rate": 0.1, "time": began + start + pace * step, "attempt": 1}
        | {name: at(step) for name, at in figures.items()}
        for step in logged
    )
    (stage_dir / "metrics.jsonl").write_text(jsonl(lines))
    attempt = {"number": 1, "started": began, "ended": began + start + pace * steps + end, "outcome": outcome}
    records.write_record(stage_dir, {"state": outcome, "attempts": [attempt]})
