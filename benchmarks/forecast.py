"""Holds the forecast against runs on this machine, and against published runs on GPUs."""

import argparse
import json
import math
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from launcher.config import catalogue
from validations.flops import peak_flops, training_flops
from validations.forecast import Range
from validations.memory.model_types import read_architecture
from validations.speed import Utilisation

ROOT = Path(__file__).parents[1]
TOLERANCE = 0.15
_STUDENTS_T = {6: 1.943, 9: 1.833, 12: 1.782, 13: 1.771, 14: 1.761}
"""Holds the 95th percentile by degrees of freedom."""


def listed(family: str, size: str) -> Mapping[str, Any]:
    config: Mapping[str, Any] = catalogue.models_of(family)[size]["architecture"]
    return config


def mpt(hidden: int, layers: int) -> Mapping[str, Any]:
    """MPT's blocks have the sizes of GPT-2's."""
    sizes = {"n_embd": hidden, "n_layer": layers, "n_head": hidden // 128, "n_positions": 2048}
    return {"model_type": "gpt2", "vocab_size": 50368, **sizes}


@dataclass(frozen=True)
class Published:
    source: str
    name: str
    config: Mapping[str, Any]
    context: int
    gpus: int
    gpu: str
    tokens_a_second: float
    """This is for each GPU."""
    recomputes: bool = False
    in_fp8: bool = False

    @property
    def tokens_at_the_peak(self) -> float:
        each = training_flops(read_architecture(self.config), 1, 1, self.context, is_frozen=False)
        return (peak_flops(self.gpu) or 0) / each

    @property
    def traits(self) -> dict[str, bool]:
        return {"on_a100": self.gpu == "A100", "recomputes": self.recomputes, "in_fp8": self.in_fp8}

    def forecast(self, utilisation: Utilisation) -> Range:
        return utilisation.of(**self.traits) * self.tokens_at_the_peak

    def is_held_by(self, utilisation: Utilisation) -> bool:
        return (found := self.forecast(utilisation)).low <= self.tokens_a_second <= found.high


def published_runs() -> list[Published]:
    """docs/benchmarks.md names the files that the figures are from."""
    titan, nemo, mosaic, fms = "torchtitan", "Automodel", "llm-foundry", "fms-fsdp"
    small, large = listed("llama3", "8b"), listed("llama3", "70b")
    return [
        Published(titan, "Llama 3.1 8B", small, 8192, 8, "H100", 5762),
        Published(titan, "Llama 3.1 8B, compiled", small, 8192, 8, "H100", 6667),
        Published(titan, "Llama 3.1 8B, FP8", small, 8192, 8, "H100", 8532, in_fp8=True),
        Published(titan, "Llama 3.1 8B, compiled", small, 8192, 128, "H100", 6514),
        Published(titan, "Llama 3.1 8B, FP8", small, 131072, 8, "H100", 1071, recomputes=True, in_fp8=True),
        Published(titan, "Llama 3.1 70B, FP8", large, 8192, 256, "H100", 829, recomputes=True, in_fp8=True),
        Published(nemo, "Qwen3 30B-A3B", listed("qwen3", "30b-a3b"), 4096, 8, "H100", 12040),
        Published(nemo, "gpt-oss 20B", listed("gpt_oss", "20b"), 4096, 8, "H100", 13058),
        Published(mosaic, "MPT 1.3B", mpt(2048, 24), 2048, 8, "H100", 45455),
        Published(mosaic, "MPT 1.3B", mpt(2048, 24), 2048, 8, "A100", 20513),
        Published(mosaic, "MPT 7B", mpt(4096, 32), 2048, 8, "H100", 10643),
        Published(mosaic, "MPT 7B", mpt(4096, 32), 8192, 8, "H100", 6935, recomputes=True),
        Published(mosaic, "MPT 7B", mpt(4096, 32), 2048, 512, "H100", 9670),
        Published(mosaic, "MPT 7B", mpt(4096, 32), 2048, 8, "A100", 4641),
        Published(mosaic, "MPT 13B", mpt(5120, 40), 2048, 8, "A100", 2262),
        Published(mosaic, "MPT 65B", mpt(8192, 80), 2048, 64, "H100", 1039, recomputes=True),
        Published(fms, "Llama 2 7B", listed("llama", "7b"), 4096, 128, "A100", 3760),
        Published(fms, "Llama 2 70B", listed("llama", "70b"), 4096, 128, "A100", 380, recomputes=True),
    ]


def fitted(runs: Sequence[Published]) -> Utilisation:
    """Fits the logarithm of the utilisation by least squares. The spread is a 90% interval for a further run."""
    traits = np.array([[1, *run.traits.values()] for run in runs], dtype=float)
    shares = np.log([run.tokens_a_second / run.tokens_at_the_peak for run in runs])
    weights, _, rank, _ = np.linalg.lstsq(traits, shares, rcond=None)
    free = len(runs) - rank
    deviation = math.sqrt(((shares - traits @ weights) ** 2).sum() / free * (1 + rank / len(runs)))
    base, on_a100, recomputing, fp8 = map(math.exp, weights)
    return Utilisation(base, on_a100, recomputing, fp8, math.exp(_STUDENTS_T[free] * deviation))


def left_out(runs: Sequence[Published]) -> list[tuple[Published, Utilisation]]:
    return [(run, fitted([other for other in runs if other is not run])) for run in runs]


def against_published_runs() -> bool:
    runs = published_runs()
    print("| Source | Model | Context | GPUs | Tokens/s | Forecast | Its range | Held |")
    print("| --- | --- | --: | --- | --: | --: | --- | --- |")
    for run, fit in (alone := left_out(runs)):
        found, held = run.forecast(fit), "yes" if run.is_held_by(fit) else "no"
        print(
            f"| {run.source} | {run.name} | {run.context:,} | {run.gpus} {run.gpu} | {run.tokens_a_second:,} "
            f"| {found.middle:,.0f} | {found.low:,.0f} to {found.high:,.0f} | {held} |"
        )
    by_source = [(run, fitted([other for other in runs if other.source != run.source])) for run in runs]
    for what, pairs in (("run", alone), ("source", by_source)):
        errors = [abs(run.forecast(fit).middle / run.tokens_a_second - 1) for run, fit in pairs]
        print(
            f"\nWith each {what} left out, the range holds {sum(run.is_held_by(fit) for run, fit in pairs)} of "
            f"{len(runs)}. Its top is a median of {statistics.median(fit.spread**2 for _, fit in pairs):.2f} times its "
            f"bottom. The middle is off by a median of {statistics.median(errors):.1%}, and at most {max(errors):.1%}."
        )
    print(f"\nFitted to all: {fitted(runs)}")
    return sum(run.is_held_by(fit) for run, fit in alone) >= 0.8 * len(runs)


def launch(results: Path, overrides: Sequence[str]) -> tuple[Path, dict[str, Any], float]:
    """Returns a run's folder, the forecast that its plan showed, and the seconds for which its job ran."""
    command = [sys.executable, str(ROOT / "main.py"), f"base_results_dir={results}", "json=true", *overrides]
    record = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    folder = Path(record["run_dir"])
    status = json.loads((folder / "training/status.json").read_text())
    return folder, record["stages"][0]["forecast"], status["ended"] - status["started"]


def against_runs_here(steps: int, overrides: Sequence[str]) -> bool:
    """Each later run is deleted once it is timed, so that every forecast rests on the short run alone."""
    cases = {
        "ten times the steps": (10 * steps, 8),
        "three times the steps, and three times the batch": (3 * steps, 24),
        "ten times the steps, and half the batch": (10 * steps, 4),
    }
    errors = []
    with tempfile.TemporaryDirectory() as scratch:

        def timed(count: int, batch: int) -> tuple[Path, dict[str, Any], float]:
            own = (f"recipes.trainer.max_steps={count}", f"recipes.model.train_batch_size={batch}")
            return launch(Path(scratch), [*overrides, *own])

        shutil.rmtree(timed(1, 8)[0])  # This fills the system's file cache.
        print(f"The short run, of {steps} steps of 8 examples, took {timed(steps, 8)[2]:.1f} s.\n")
        print("| Run | Forecast, s | Its range | Took, s | Error | Error of a step alone |")
        print("| --- | --: | --- | --: | --: | --: |")
        for name, shape in cases.items():
            folder, forecast, seconds = timed(*shape)
            lines = map(json.loads, (folder / "training/metrics.jsonl").read_text().splitlines())
            first, *_, last = (line for line in lines if "loss" in line)
            pace = (last["time"] - first["time"]) / (last["step"] - first["step"])
            low, middle, high = (3600 * forecast["hours"][end] for end in ("low", "middle", "high"))
            errors.append(middle / seconds - 1)
            print(
                f"| {name} | {middle:.1f} | {low:.1f} to {high:.1f} | {seconds:.1f} | {errors[-1]:+.1%} "
                f"| {forecast['seconds_per_step']['middle'] / pace - 1:+.1%} |",
                flush=True,
            )
            shutil.rmtree(folder)
    return max(map(abs, errors)) <= TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["here", "published"])
    parser.add_argument("--steps", type=int, default=100, help="of the short run")
    parser.add_argument("overrides", nargs="*", help="for the runs here, which use the tiny recipe")
    options = parser.parse_args()
    met = [] if options.only == "published" else [against_runs_here(options.steps, options.overrides)]
    if options.only != "here":
        print()
        met.append(against_published_runs())
    return int(not all(met))


if __name__ == "__main__":
    raise SystemExit(main())
