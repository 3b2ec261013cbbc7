"""How long a checkpoint holds up training, against a commit that writes in the foreground. See docs/benchmarks.md."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

from launch import ROOT

IN_THE_FOREGROUND = "3b09382"
EVERY, STEPS = 8, 47
MODEL = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 8, "num_attention_heads": 8}
LAUNCH = [
    *(
        f"recipes.model.architecture.{key}={value}"
        for key, value in (MODEL | {"num_key_value_heads": 8}).items()
    ),
    *(
        "recipes.model.train_batch_size=1",
        "recipes.model.optim.lr=1e-4",
        "recipes.trainer.limit_val_batches=0",
    ),
    *(f"recipes.trainer.max_steps={STEPS}", "recipes.trainer.log_every_n_steps=1"),
    f"recipes.exp_manager.checkpoint_callback_params.every_n_train_steps={EVERY}",
]


def measure(tree: Path, folder: Path) -> tuple[float, list[float]]:
    """Returns an undisturbed step's seconds, and what each checkpoint adds to the steps until the next."""
    launch = [sys.executable, str(tree / "main.py"), *LAUNCH, f"base_results_dir={folder}", "json=true"]
    done = subprocess.run(launch, env={**os.environ, "OMP_NUM_THREADS": "1"}, capture_output=True, check=True)
    lines = (Path(json.loads(done.stdout)["run_dir"]) / "training/metrics.jsonl").read_text().splitlines()
    times = {line["step"]: line["time"] for line in map(json.loads, lines) if "loss" in line}
    usual = statistics.median(times[step] - times[step - 1] for step in range(3, EVERY + 1))
    marks = (times[step] for step in range(EVERY, STEPS, EVERY))
    return usual, [later - earlier - EVERY * usual for earlier, later in pairwise(marks)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as scratch:
        (earlier := Path(scratch, "earlier")).mkdir()
        archive = subprocess.run(
            ["git", "archive", IN_THE_FOREGROUND], cwd=ROOT, capture_output=True, check=True
        )
        subprocess.run(["tar", "-x", "-C", earlier], input=archive.stdout, check=True)
        trees = {"in the foreground": earlier, "in the background": ROOT}
        found = {name: [] for name in trees}
        for number in range(rounds):
            for name in sorted(trees, reverse=bool(number % 2)):
                with tempfile.TemporaryDirectory(dir=scratch) as folder:
                    found[name].append(measure(trees[name], Path(folder)))
    print(
        "| Written | Seconds a step | Seconds that a checkpoint adds (range) | The first |\n| --- | --- | --- | --- |"
    )
    for name, runs in found.items():
        later = [seconds for _, added in runs for seconds in added[1:]]
        step, first = (
            statistics.median(values) for values in zip(*((u, a[0]) for u, a in runs), strict=True)
        )
        added = f"{statistics.median(later):.2f} ({min(later):.2f} to {max(later):.2f})"
        print(f"| {name} | {step:.2f} | {added} | {first:.2f} |")


if __name__ == "__main__":
    main()
