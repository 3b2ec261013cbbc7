"""Simulates the useful share of a run's time at Llama 3's fault rate. docs/benchmarks.md has its table and assumptions.

python -m benchmarks.goodput [--seeds N]
"""

import argparse
import math
import random
import statistics
from dataclasses import dataclass, replace
from typing import NamedTuple

from launcher.agent.hangs import DEFAULT_SECONDS
from launcher.workloads.training.checkpoint_clock import DEVICE_SECONDS_TO_A_FAULT, FIRST_COST, best_interval

DEVICES, DAYS = 16384, 54
TO_A_FAULT = DEVICE_SECONDS_TO_A_FAULT / DEVICES
MEASURED_RESTART, BUILDING_405B, SLURM_REQUEUE = 15, 38, 120


@dataclass(frozen=True)
class Costs:
    """All are seconds. The first four are from "Checkpoints" in docs/benchmarks.md."""

    pause: float = 0.72
    first_pause: float = 3.74
    """An attempt's first checkpoint also allocates the copy."""
    drag: float = 1.38 - 0.72
    """The writing thread takes this from the training. The product's clock does not see it."""
    write: float = 9.47
    """A checkpoint counts only once this has passed after its pause."""
    restart: float = MEASURED_RESTART
    step: float = 6
    hang_share: float = 0
    hang_timeout: float = DEFAULT_SECONDS
    interval: float | None = None
    """None stands for `auto`."""


class Outcome(NamedTuple):
    useful: float
    faults: int
    most_in_a_row: int
    """So many faults came with no new checkpoint between them."""


def kept_work(costs, lifetime, faults, earlier):
    """Returns the seconds of training that an attempt seals before it ends. `earlier` is the time before it."""
    now, kept, sealed_at, held, pause = costs.restart, 0.0, 0.0, FIRST_COST, costs.first_pause
    while True:
        interval = costs.interval or best_interval(held, DEVICES, faults, earlier + now)
        work = math.ceil(interval / costs.step) * costs.step
        now += work
        # A checkpoint waits for the write of the one before.
        held, pause = max(0.0, sealed_at - now) + pause, costs.pause
        sealed_at = now + held + costs.write
        if sealed_at > lifetime:
            return kept
        now, kept = now + held + costs.drag, kept + work


def simulate(costs, seed):
    """Faults come at random, also during a restart. The work after the very last checkpoint is not counted."""
    draws, end = random.Random(seed), DAYS * 86400
    now, kept, faults, in_a_row, most = 0.0, 0.0, 0, 0, 0
    while True:
        lifetime, hangs = draws.expovariate(1 / TO_A_FAULT), draws.random() < costs.hang_share
        gain = kept_work(costs, min(lifetime, end - now), faults, now)
        now, kept = now + lifetime + hangs * costs.hang_timeout, kept + gain
        if now >= end:
            return Outcome(kept / end, faults, most)
        faults, in_a_row = faults + 1, 1 if gain else in_a_row + 1
        most = max(most, in_a_row)


def formula(costs):
    """Returns the exact share for a fixed interval, by default Young's, where no checkpoint waits for a write.

    An attempt seals its nth checkpoint if it outlives restart + n * period + write, which is a geometric series.
    """
    work = costs.interval or math.sqrt(2 * costs.pause * TO_A_FAULT)
    period = work + costs.pause + costs.drag
    offset = costs.restart + costs.write + costs.first_pause - costs.pause - costs.drag
    kept = work * math.exp(-offset / TO_A_FAULT) / math.expm1(period / TO_A_FAULT)
    return kept / (TO_A_FAULT + costs.hang_share * costs.hang_timeout)


def _percent(share):
    return f"{math.floor(share * 1000) / 10:.1f}%"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=10)
    seeds = range(parser.parse_args().seeds)
    columns = {
        "No hangs": {},
        "10% hang": {"hang_share": 0.1},
        "10% hang, `hang_timeout=2m`": {"hang_share": 0.1, "hang_timeout": 120},
        "No hangs, a write of 2 minutes": {"write": 120},
        "No hangs, the default interval of 30 minutes": {"interval": 1800},
    }
    print(f"| Restart, seconds | {' | '.join(columns)} |\n| --: |{' --: |' * len(columns)}")
    large, every, gaps, spreads = MEASURED_RESTART + BUILDING_405B, [], [], []
    for restart in (MEASURED_RESTART, large, large + SLURM_REQUEUE, 300, 600):
        cells = []
        for changes in columns.values():
            costs = replace(Costs(restart=restart), **changes)
            every += (outcomes := [simulate(costs, seed) for seed in seeds])
            shares = [outcome.useful for outcome in outcomes]
            cells.append(_percent(statistics.mean(shares)))
            gaps.append(abs(statistics.mean(shares) - formula(costs)))
            spreads.append(max(shares) - min(shares))
        print(f"| {restart} | {' | '.join(cells)} |")
    print(f"\nA run met {statistics.mean(outcome.faults for outcome in every):.0f} faults on average.")
    print(
        f"The formula differs by at most {max(gaps):.2%}, and a cell's seeds by at most {max(spreads):.2%}."
    )
    allowed = max(r for r in range(3600) if formula(Costs(restart=r)) >= 0.97)
    print(f"By the formula, 97% allows a restart of {allowed} seconds with no hangs.")
    streaks = [simulate(Costs(restart=large + SLURM_REQUEUE), seed).most_in_a_row for seed in seeds]
    print(f"With a requeue, at most {max(streaks)} faults came with no new checkpoint between them.")


if __name__ == "__main__":
    main()
