"""How long a checkpoint holds up training, against a commit that writes in the foreground. See docs/benchmarks.md."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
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


def measure(tree: Path, folder: Path) -> tuple[float, list[float], list[float]]:
    """Returns an undisturbed step's seconds, and what each checkpoint adds to the next step and until the next."""
    launch = [sys.executable, str(tree / "main.py"), *LAUNCH, f"base_results_dir={folder}", "json=true"]
    done = subprocess.run(launch, env={**os.environ, "OMP_NUM_THREADS": "1"}, capture_output=True, check=True)
    lines = (Path(json.loads(done.stdout)["run_dir"]) / "training/metrics.jsonl").read_text().splitlines()
    times = {line["step"]: line["time"] for line in map(json.loads, lines) if "loss" in line}
    usual = statistics.median(times[step] - times[step - 1] for step in range(3, EVERY + 1))
    saves = range(EVERY, STEPS - EVERY, EVERY)
    return usual, *([times[step + n] - times[step] - n * usual for step in saves] for n in (1, EVERY))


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
    print("| Written | Seconds a step | Added to the next step (range) | The first | Added in all (range) |")
    print("| --- | --- | --- | --- | --- |")
    for name, runs in found.items():
        steps, at_once, in_all = zip(*runs, strict=True)
        first = statistics.median(added[0] for added in at_once)
        print(
            f"| {name} | {statistics.median(steps):.2f} | {later(at_once)} | {first:.2f} | {later(in_all)} |"
        )


def later(runs: tuple[list[float], ...]) -> str:
    seconds = [one for added in runs for one in added[1:]]
    return f"{statistics.median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})"


if __name__ == "__main__":
    main()
