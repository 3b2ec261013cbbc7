"""Races our trainer against TRL and LLaMA-Factory, in useful tokens a second at the same held-out loss. Offline.

Work. Each tunes the same Llama for one pass over the same examples (race_task.py), in float32 on one thread, with
the same tokens a step, optimiser and schedule. Ours is started by `main.py` on `local`. The peers are plain
processes, which spares them torchrun and DDP. race_entries.py has everyone's settings.

Speed. One probe (step_probe.py) counts the tokens that are not padding, and holds each contestant after each
optimiser step. So they take turns, and a change in the machine's load meets all alike. Left out are the first two
steps, the last, and any that compiles. CPU time is that of the training process and of all above it (torchrun, the
agent, their shells), but not of the `main.py` that shows the log.

Loss. One function scores every final model. Losses count as equal within 1%.
"""

import argparse
import math
import os
import statistics
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

from contestant import Contestant, Step
from race_entries import LLAMAFACTORY, OPTIONS, command_of, is_known, is_ours, isolates
from race_task import Task

FINALISTS = (
    "ours",
    "ours+rows",
    "ours+rows+compile",
    "trl+bfd+compile",
    "llamafactory+neat_packing",
    "llamafactory+neat_packing+compile",
    "llamafactory+packing+compile",
)
WARM_UP, LOSS_TOLERANCE = 2, 0.01


@dataclass
class Result:
    """Holds what one entry did, over all seeds."""

    timed: dict[tuple[int, int], Step] = field(default_factory=dict)
    """Maps the seed and the round to the step."""
    step_counts: set[int] = field(default_factory=set)
    losses: list[float] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def speed(self, clock: str) -> float:
        seconds: float = sum(getattr(step.seconds, clock) for step in self.timed.values())
        return sum(step.tokens for step in self.timed.values()) / seconds

    def rounds_won(self, other: "Result") -> str:
        pairs = [(step, other.timed[turn]) for turn, step in self.timed.items() if turn in other.timed]
        won = sum(own.tokens * its.seconds.cpu > its.tokens * own.seconds.cpu for own, its in pairs)
        return f"{won} of {len(pairs)}"

    @property
    def padding(self) -> float:
        return 1 - sum(step.tokens for step in self.timed.values()) / sum(
            step.positions for step in self.timed.values()
        )


def race(commands: Mapping[str, Sequence[object]], folder: Path) -> dict[str, Contestant]:
    with ExitStack() as stack:

        def warmed_up(command: Sequence[object]) -> Contestant:
            contestant = stack.enter_context(closing(Contestant(command, folder)))
            for _ in range(WARM_UP):
                contestant.step()
            return contestant

        with ThreadPoolExecutor(len(commands)) as pool:
            contestants = dict(zip(commands, pool.map(warmed_up, commands.values()), strict=True))
        running = list(contestants.values())
        while running:
            # The order turns, so that nobody always has the same place in a round.
            running = [contestant for contestant in (*running[1:], running[0]) if contestant.step()]
    return contestants


def record(result: Result, entry: str, seed: int, contestant: Contestant, task: Task) -> None:
    if (seen := sum(step.tokens for step in contestant.steps)) != sum(task.lengths):
        result.problems.append(f"{entry} trained on {seen} tokens, and the examples have {sum(task.lengths)}")
    steps = contestant.steps
    for turn in range(WARM_UP, len(steps) - 1):
        if steps[turn].graphs == steps[turn - 1].graphs:
            result.timed[seed, turn] = steps[turn]
    if ("compile" in entry.split("+")) != bool(steps[-1].graphs):
        result.problems.append(f"{entry} compiled {steps[-1].graphs} graphs, against its settings")
    result.step_counts.add(len(contestant.steps))
    result.losses.append(task.held_out_loss(contestant.output))


def print_table(results: Mapping[str, Result]) -> None:
    print(
        "| Entry | Examples kept apart | Steps | Padding | Useful tokens a second | A CPU second | Held-out loss |"
    )
    print("| --- | --- | --: | --: | --: | --: | --- |")
    for entry, result in results.items():
        print(
            f"| `{entry}` | {'yes' if isolates(entry) else 'no'} | {', '.join(map(str, sorted(result.step_counts)))} "
            f"| {result.padding:.1%} | {result.speed('wall'):,.0f} | {result.speed('cpu'):,.0f} "
            f"| {', '.join(f'{loss:.3f}' for loss in result.losses)} |"
        )


def print_verdicts(results: Mapping[str, Result]) -> None:
    """Holds each entry of ours against the fastest peer on each clock, even one that lets examples see each other."""
    if not (peers := [result for entry, result in results.items() if not is_ours(entry)]):
        return
    print(
        "\n| Entry | Against the fastest peer | In CPU time | Rounds won | Loss against their lowest | Bar |"
    )
    print("| --- | --: | --: | --: | --: | --- |")
    fastest = max(peers, key=lambda peer: peer.speed("cpu"))
    for entry in filter(is_ours, results):
        wall, cpu = (
            math.floor(100 * results[entry].speed(clock) / max(peer.speed(clock) for peer in peers)) / 100
            for clock in ("wall", "cpu")
        )
        gap = statistics.mean(results[entry].losses) / min(statistics.mean(peer.losses) for peer in peers) - 1
        verdict = "met" if min(wall, cpu) >= 1 and gap <= LOSS_TOLERANCE else "MISSED"
        won, gap = results[entry].rounds_won(fastest), math.ceil(gap * 1e4) / 1e4
        print(f"| `{entry}` | {wall:.2f} | {cpu:.2f} | {won} | {gap:+.2%} | {verdict} |")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    known = "; ".join(f"{program} +{' +'.join(options)}" for program, options in OPTIONS.items())
    parser.add_argument("entries", nargs="*", default=FINALISTS, help=f"a program and its options: {known}")
    parser.add_argument("--steps", type=int, default=24, help="of each training")
    parser.add_argument("--seeds", type=int, default=2, help="each is a race, with its own order of examples")
    parser.add_argument("--llamafactory", type=Path, default=LLAMAFACTORY, help="the Python that has it")
    options = parser.parse_args()
    if options.steps < WARM_UP + 3 or options.seeds < 1:
        parser.error(f"it takes at least {WARM_UP + 3} steps and one seed")
    for entry in options.entries:
        if not is_known(entry):
            parser.error(f"there is no entry {entry}; choose from {known}")
        if entry.startswith("llamafactory") and not options.llamafactory.exists():
            parser.error(f"{options.llamafactory} is missing; `make bench-training` installs it")
    return options


def main() -> None:
    options = _options()
    results, loads = {entry: Result() for entry in options.entries}, []
    with tempfile.TemporaryDirectory() as name:
        task = Task(Path(name), options.steps)
        for seed in range(options.seeds):
            commands = {
                entry: command_of(entry, task, seed, options.llamafactory.absolute()) for entry in results
            }
            contestants = race(commands, task.folder)
            loads.append(f"{os.getloadavg()[0]:.1f}")
            for entry, contestant in contestants.items():
                record(results[entry], entry, seed, contestant, task)
        print_table(results)
        print_verdicts(results)
        print(
            f"\nThe {len(task.lengths)} examples have {min(task.lengths)} to {max(task.lengths)} tokens, "
            f"{sum(task.lengths):,} in all; a batch has {task.batch_size}. Before training the loss was "
            f"{task.held_out_loss(task.model):.3f}. Load on {os.cpu_count()} cores after each race: {', '.join(loads)}."
        )
    if problems := [problem for result in results.values() for problem in result.problems]:
        sys.exit(f"The race was not fair: {'; '.join(problems)}.")


if __name__ == "__main__":
    main()
