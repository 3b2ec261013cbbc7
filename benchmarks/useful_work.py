"""Counts the share of the ranks' work that goes to real tokens, with a batch counted in examples and in tokens.

Nothing is trained. Ranks wait for each other in every pass, so a pass costs each rank what it costs the slowest.
"""

import argparse
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from launcher.workloads.training.batches import arrange
from launcher.workloads.training.data_order import Cursor, Numbers, RankBatches, StreamLengths
from launcher.workloads.training.row_plan import RowPlan, most_in_a_row
from validations.rows import Rows

WIDTH = 2048
EACH_PASS = 2
"""A rank takes this many examples or rows at once, as in the catalogue's recipes."""
EXAMPLES = 200_000


def data_sets() -> dict[str, Numbers]:
    random = np.random.default_rng(0)
    drawn = {
        "log-normal, median 330": random.lognormal(np.log(330), 1.0, EXAMPLES),
        "log-normal, median 740": random.lognormal(np.log(740), 0.7, EXAMPLES),
        "uniform": random.uniform(16, WIDTH, EXAMPLES),
    }
    return {name: lengths.clip(8, WIDTH).astype(np.int64) for name, lengths in drawn.items()}


Pass = Sequence[tuple[int, int]]
"""Holds each rank's real tokens, and the positions that it computes."""


def in_examples(lengths: Numbers, ranks: int, steps: int) -> Iterator[Pass]:
    length_at = StreamLengths(lengths, 42)
    for batches in zip(
        *(RankBatches(0, EACH_PASS, rank, ranks, steps) for rank in range(ranks)), strict=True
    ):
        work = []
        for own in ([length_at(position) for position in batch] for batch in batches):
            rows = [sum(own[number] for number in row) for row in arrange(own)]
            work.append((sum(rows), len(rows) * max(rows)))
        yield work


def in_tokens(lengths: Numbers, ranks: int, steps: int) -> Iterator[Pass]:
    length_at, shape = StreamLengths(lengths, 42), Rows(WIDTH, ranks * EACH_PASS, ranks, EACH_PASS * WIDTH)
    most = most_in_a_row(WIDTH, int(lengths.min()), float(lengths.mean()))
    for step in itertools.islice(RowPlan(length_at, WIDTH, shape.count, most).steps(Cursor()), steps):
        for passes in zip(*(step.passes(shape, rank) for rank in range(ranks)), strict=True):
            yield [(sum(map(length_at, itertools.chain(*rows))), len(rows) * WIDTH) for rows in passes]


def useful_share(passes: Iterable[Pass]) -> float:
    real = paid = 0
    for work in passes:
        real += sum(tokens for tokens, _ in work)
        paid += len(work) * max(positions for _, positions in work)
    return real / paid


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    print("| Lengths | Ranks | In examples | In tokens |\n| --- | --- | --- | --- |")
    for (name, lengths), ranks in itertools.product(data_sets().items(), (8, 32, 128)):
        shares = (useful_share(count(lengths, ranks, steps)) for count in (in_examples, in_tokens))
        print(f"| {name} | {ranks} | {' | '.join(f'{share:.1%}' for share in shares)} |")


if __name__ == "__main__":
    main()
