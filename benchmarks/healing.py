"""Shows that a run heals a real lack of memory and a poisoned stretch of data, and that clean runs never roll back.

python -m benchmarks.healing [memory] [poison] [clean]     # the exit status is 1 on a miss
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tests.support.driver import Driver
from tests.support.healing import Healed, Stages, numbers_at, poisoned, sentences
from tests.support.training_runs import CHECKPOINTS

Finding = tuple[str, bool]

_CAP_MIB = 1100
_POISONED_STEPS = range(151, 161)
_CLEAN = (
    *(("training", {"model.train_batch_size": size}) for size in (1, 1, 2, 16)),
    ("training", {"model.train_batch_size": 1, "mixed": True}),
    ("training", {"model.train_batch_size": 2, "mixed": True}),
    ("training", {"model.tokens_per_step": 128, "mixed": True}),
    ("training", {"model.train_batch_size": 2, "trainer.precision": "bf16"}),
    ("training", {"model.peft.peft_type": "lora", "model.train_batch_size": 1}),
    *(("classifier", {"model.train_batch_size": size, "model.optim.lr": 1e-3}) for size in (1, 8)),
    *((kind, {"model.train_batch_size": size}) for kind in ("rlhf_rm", "dpo") for size in (1, 8)),
    *(("grpo", {"model.train_batch_size": size, "trainer.max_steps": 40}) for size in (2, 4, 16)),
    *(("rlhf_ppo", {"model.train_batch_size": size, "trainer.max_steps": 40}) for size in (2, 8)),
)


def _last(run: Healed, figure: str) -> float:
    return list(run.curve(figure).values())[-1]


def memory(launcher: Driver) -> Iterator[Finding]:
    """Launches the tiny recipe with a large batch twice, once under `ulimit -d`."""
    keys = {
        "trainer.max_steps": 3,
        "trainer.limit_val_batches": 1,
        "model.train_batch_size": 64,
        "model.val_batch_size": 4,
        "model.max_context_width": 512,
    }
    # Arrow's own allocator reserves a GiB that it never touches, which this kind of cap would count.
    usual = ["instance_type=cpu", "max_restarts=0", "env_vars.ARROW_DEFAULT_MEMORY_POOL=system"]
    usual += [f"recipes.{key}={value}" for key, value in keys.items()]
    with ThreadPoolExecutor() as pool:
        caps = ([], [f"pre_script=['ulimit -d {_CAP_MIB << 10}']"])
        folders = pool.map(lambda cap: launcher.launch(*usual, *cap), caps)
        whole, healed = (Healed(folder / "training", "", failed=False) for folder in folders)
    first, needed = healed.attempts[0], _last(whole, "peak_memory_gib") * 1024
    yield f"needs {needed:,.0f} MiB; under a cap of {_CAP_MIB:,}: {first['reason']}", "healed" in first
    yield from ((event["message"], event["kind"] == "out_of_memory") for event in healed.events)
    for figure in ("loss", "eval_loss"):
        ours, theirs = _last(healed, figure), _last(whole, figure)
        yield f"last {figure}: {ours:.7f}, undisturbed {theirs:.7f}", abs(ours / theirs - 1) < 1e-4


def poison(stages: Stages, seed: int) -> Iterator[Finding]:
    """Replaces the completions of ten steps in a row with random characters. The seed decides the data."""
    size, count, folder = 8, 3000, stages.launcher.folder / f"poison-{seed}"
    settings = {
        "trainer.max_steps": 300,
        "trainer.log_every_n_steps": 10,
        "model.train_batch_size": size,
        "model.optim.lr": 0.004,
        f"{CHECKPOINTS}.every_n_train_steps": 70,
    }
    numbers = numbers_at(range(size * (_POISONED_STEPS[0] - 1), size * _POISONED_STEPS[-1]), count)
    data = {"healed": poisoned(sentences(count, seed), numbers), "clean": sentences(count, seed)}
    healed, whole = (stages.run(folder / name, "training", rows, settings) for name, rows in data.items())
    yield from ((event["message"], event["kind"] == "rollback") for event in healed.events)
    named, others = set(numbers) & set(healed.skipped), set(healed.skipped) - set(numbers)
    yield (
        f"named {len(named)} of {len(numbers)} poisoned records, and {len(others)} others",
        named == set(numbers),
    )
    ours, theirs = _last(healed, "eval_loss"), _last(whole, "eval_loss")
    is_close = abs(ours / theirs - 1) < 0.02 and not whole.events
    yield f"last eval_loss: {ours:.4f}, clean {theirs:.4f} ({ours / theirs - 1:+.2%})", is_close


def clean(stages: Stages, seed: int) -> Iterator[Finding]:
    """A `mixed` run has random characters in the last tenth of its file. Every fourth is paused and resumed."""
    kind, own = _CLEAN[seed]
    settings = {"trainer.max_steps": 150, "model.seed": seed, f"{CHECKPOINTS}.every_n_train_steps": 0} | own
    if kind not in ("grpo", "rlhf_ppo"):
        settings["trainer.limit_val_batches"] = 1
    rows, folder = sentences(600, seed), stages.launcher.folder / f"clean-{seed}"
    if settings.pop("mixed", False):
        rows = poisoned(rows, range(541, 601))
    if seed % 4 == 0:
        stages.run(folder, kind, rows, settings, warn_at=settings["trainer.max_steps"] // 2)
    run = stages.run(folder, kind, rows, settings)
    figures = list(run.curve("reward" if kind in ("grpo", "rlhf_ppo") else "loss").values())
    course = f"{len(figures)} steps between {min(figures):.3g} and {max(figures):.3g}"
    yield f"{kind} {json.dumps(own)}: {course}, {len(run.events)} rollbacks", not (run.failed or run.events)


def _report(part: Callable[[], Iterator[Finding]]) -> bool:
    findings = list(part())
    print("\n".join(f"{line}{'' if holds else '   MISSED'}" for line, holds in findings), flush=True)
    return all(holds for _, holds in findings)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["memory", "poison", "clean"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Driver(Path(folder)) as launcher:
        stages = Stages(launcher) if options.parts != ["memory"] else None
        parts = {
            "memory": [partial(memory, launcher)],
            "poison": [partial(poison, stages, seed) for seed in range(3)],
            "clean": [partial(clean, stages, seed) for seed in range(len(_CLEAN))],
        }
        held = [_report(one) for name in options.parts for one in parts[name]]
    return int(not all(held))


if __name__ == "__main__":
    sys.exit(main())
