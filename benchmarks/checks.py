"""What the checks add to `pipeline=tiny`, against a commit that has none. docs/benchmarks.md has the method."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from launch import ROOT, measure

WITHOUT_CHECKS = "efb51fa"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as scratch:
        earlier, folder = Path(scratch, "earlier"), Path(scratch, "work")
        earlier.mkdir()
        folder.mkdir()
        archive = subprocess.run(
            ["git", "archive", WITHOUT_CHECKS], cwd=ROOT, capture_output=True, check=True
        )
        subprocess.run(["tar", "-x", "-C", earlier], input=archive.stdout, check=True)
        trees = {"without": earlier, "with": ROOT}
        costs = {name: [] for name in trees}
        # The first round fills the caches, and the two take turns to go first.
        for number in range(rounds + 1):
            for name in sorted(trees, reverse=bool(number % 2)):
                cost = measure([sys.executable, str(trees[name] / "main.py"), "pipeline=tiny"], folder)
                if number:
                    costs[name].append(cost.wall)
    added = [100 * (ours / theirs - 1) for ours, theirs in zip(costs["with"], costs["without"], strict=True)]
    print("| Seconds without | With | Added (range over the rounds) |\n| --- | --- | --- |")
    medians = " | ".join(f"{statistics.median(costs[name]):.2f}" for name in trees)
    print(f"| {medians} | {statistics.median(added):+.1f}% ({min(added):+.1f} to {max(added):+.1f}) |")


if __name__ == "__main__":
    main()
