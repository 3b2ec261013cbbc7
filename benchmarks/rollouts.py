"""How fast sharded GRPO samples, against a commit that gathers for each token. See docs/benchmarks.md."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from launch import ROOT

FOR_EACH_TOKEN = "c12f9ac"
STEPS = 2
QUESTIONS = (
    "A farm has {0} hens, and buys {1} more. How many hens does it have now?",
    "A ticket costs {0} coins. What do {1} tickets cost?",
    "Ada reads {0} pages a day. How many pages does she read in {1} days?",
    "A train has {0} seats, and {1} are taken. How many are free?",
)
# With no reference, all that lies between a step's line of metrics and the next reward is the rollout.
REWARD = """
import json, os, time

def timed(completion_ids, trainer_state, **_):
    line = {"step": trainer_state.global_step + 1, "time": time.time(), "tokens": sum(map(len, completion_ids))}
    with open(os.path.join(os.environ["LAUNCHER_STAGE_DIR"], "rollouts.jsonl"), "a") as file:
        file.write(json.dumps(line) + "\\n")
    return [float(len(ids) % 2) for ids in completion_ids]
"""


def settings(inputs: Path, new_tokens: int) -> dict[str, object]:
    return {
        "trainer.devices": 2,
        "trainer.max_steps": STEPS,
        "trainer.limit_val_batches": 0,
        "trainer.log_every_n_steps": 1,
        "exp_manager.checkpoint_callback_params.save_top_k": 0,
        "model.strategy": "fsdp",
        "model.data.train_dir": inputs / "prompts.jsonl",
        "grpo.max_new_tokens": new_tokens,
        "grpo.kl_coef": 0,
        "grpo.rewards": "[function]",
        "grpo.function": f"{inputs / 'code/reward.py'}:timed",
    }


def measure(tree: Path, keys: dict[str, object], folder: Path) -> tuple[float, int, float | None]:
    """Returns the seconds and the tokens of the rollouts after the first, and the sampler's largest gap."""
    overrides = [
        "stages=[grpo]",
        "grpo=smollm2/135m",
        *(f"grpo.{key}={value}" for key, value in keys.items()),
    ]
    launch = [sys.executable, str(tree / "main.py"), *overrides, f"base_results_dir={folder}", "json=true"]
    done = subprocess.run(
        launch, env={**os.environ, "OMP_NUM_THREADS": "1"}, stdout=subprocess.PIPE, check=True
    )
    stage = Path(json.loads(done.stdout)["run_dir"]) / "grpo"
    logged, rollouts = (
        list(map(json.loads, (stage / name).read_text().splitlines()))
        for name in ("metrics.jsonl", "rollouts.jsonl")
    )
    began = {line["step"] + 1: line["time"] for line in logged if line["step"] < STEPS}
    seconds = sum(
        max(r["time"] for r in rollouts if r["step"] == step) - time for step, time in began.items()
    )
    gaps = [line["sampler_gap"] for line in logged if "sampler_gap" in line]
    return seconds, sum(r["tokens"] for r in rollouts if r["step"] in began), max(gaps, default=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE", help="further keys of the stage")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for folder in ("earlier", "code"):
            (scratch / folder).mkdir()
        archive = subprocess.run(
            ["git", "archive", FOR_EACH_TOKEN], cwd=ROOT, capture_output=True, check=True
        )
        subprocess.run(["tar", "-x", "-C", scratch / "earlier"], input=archive.stdout, check=True)
        (scratch / "code/reward.py").write_text(REWARD)
        prompts = (question.format(20 + 3 * n, 2 + n) for n in range(16) for question in QUESTIONS)
        (scratch / "prompts.jsonl").write_text("".join(json.dumps({"prompt": p}) + "\n" for p in prompts))
        keys = settings(scratch, options.new_tokens) | dict(key.split("=", 1) for key in options.keys)
        entries = {"gathered for each token": (scratch / "earlier", keys), "gathered once": (ROOT, keys)}
        found = {name: [] for name in entries}
        for number in range(options.rounds):
            for name in sorted(entries, reverse=bool(number % 2)):
                with tempfile.TemporaryDirectory(dir=scratch) as folder:
                    found[name].append(measure(*entries[name], Path(folder)))
    speeds = {name: [tokens / seconds for seconds, tokens, _ in runs] for name, runs in found.items()}
    print("| Weights | Tokens a second (range) | Against the first row | Tokens | Largest `sampler_gap` |")
    print("| --- | --- | --- | --- | --- |")
    for name, own in speeds.items():
        speed, (_, tokens, gap) = statistics.median(own), found[name][0]
        ratio = speed / statistics.median(next(iter(speeds.values())))
        shown = "" if gap is None else f"{gap:.1e}"
        print(
            f"| {name} | {speed:.1f} ({min(own):.1f} to {max(own):.1f}) | {ratio:.2f} | {tokens} | {shown} |"
        )


if __name__ == "__main__":
    main()
