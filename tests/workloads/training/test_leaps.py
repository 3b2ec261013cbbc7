"""Which curves count as a leap, and which examples come after a skip. Nothing is trained here."""

import itertools
import math
import random

import numpy as np
import pytest

from launcher.workloads.training.data_order import Cursor, RankBatches, Skips, StreamLengths, spans_of
from launcher.workloads.training.leaps import PATIENCE, Leaps
from launcher.workloads.training.row_plan import RowPlan

CURVES = {
    "a steep fall": lambda draw, step: 2 + 9 * math.exp(-step / 30) + draw.gauss(0, 0.05),
    "a batch of one": lambda draw, step: draw.lognormvariate(0, 1),
    "a rare, hard language": lambda draw, step: draw.gauss(6 if draw.random() < 0.08 else 2, 0.1),
    "two languages": lambda draw, step: draw.gauss(draw.choice((1, 5)), 0.1),
    "preferences, from ln 2": lambda draw, step: abs(0.693 + draw.gauss(0, min(0.5, step / 200))),
    "a classifier that is nearly always right": lambda draw, step: draw.lognormvariate(-6, 2),
    "a reward of 0 or 1": lambda draw, step: -float(draw.random() < 0.9),
    "a reward around 0": lambda draw, step: draw.gauss(0, 3),
    "a slow rise": lambda draw, step: 2 + step / 500 + draw.gauss(0, 0.05),
    "overflows": lambda draw, step: math.inf if step % 500 < 3 else draw.gauss(2, 0.1),
    "spikes that pass": lambda draw, step: 9 if step % 300 > 295 else draw.gauss(2, 0.1),
}


def first_leap(values, threshold=3.0):
    leaps = Leaps()
    for step, value in enumerate(values, 1):
        leaps.add(value, threshold)
        if len(leaps.high) >= PATIENCE:
            return step - PATIENCE + 1
    return None


@pytest.mark.parametrize("curve", CURVES)
def test_noise_is_no_leap(curve):
    for draw in map(random.Random, range(10)):
        assert first_leap(CURVES[curve](draw, step) for step in range(1500)) is None


@pytest.mark.parametrize(
    ("curve", "rise"), [("a steep fall", 2), ("spikes that pass", 1.5), ("a reward around 0", 40)]
)
@pytest.mark.parametrize("start", [30, 200])
def test_a_rise_that_stays_is_found_at_its_first_step(curve, rise, start):
    draw = random.Random(0)
    values = [CURVES[curve](draw, step) + rise * (step >= start) for step in range(1, 250)]

    assert (first_leap(values), first_leap(values, threshold=None)) == (start, None)


SKIPPED = {*range(10, 26), 27, *range(90, 100)}
SKIPS = Skips(tuple(spans_of(SKIPPED)))
KEPT = [position for position in range(200) if position not in SKIPPED]


@pytest.mark.parametrize(("ranks", "size"), [(1, 12), (2, 3), (4, 1)])
def test_any_ranks_take_the_same_examples_around_a_skip(ranks, size):
    cursor = Cursor()
    for step in range(10):
        shares = (
            RankBatches(cursor.done, size, r, ranks, 12 // ranks // size, (), SKIPS) for r in range(ranks)
        )
        after = cursor.after(12, SKIPS)
        taken = sorted(position for share in shares for batch in share for position in batch)
        assert taken == cursor.until(after, SKIPS) == KEPT[12 * step : 12 * step + 12]
        cursor = after


def test_rows_leave_out_what_is_skipped_even_if_a_checkpoint_had_read_it_ahead():
    lengths = StreamLengths(np.random.default_rng(0).integers(4, 60, 200), 1)
    first = next(RowPlan(lengths, 64, 2, 9, 200).steps(Cursor()))
    done, cursor = list(itertools.chain(*first.rows)), first.after.without(SKIPS)
    assert SKIPPED & set(first.after.waiting)

    for step in RowPlan(lengths, 64, 2, 9, 200, SKIPS).steps(cursor):
        taken = sorted(itertools.chain(*step.rows))
        assert taken == cursor.until(step.after, SKIPS) != []
        done, cursor = done + taken, step.after
    assert sorted(done) == sorted({*KEPT, *itertools.chain(*first.rows)})


def test_the_rest_of_a_stretch_is_a_leap_even_at_the_first_step_that_can_follow_a_skip():
    leaps = Leaps()
    for value in [1.0] * 10:
        leaps.add(value, 3)
    leaps.add(8, 3, follows_a_skip=True)
    leaps.add(8, 3)
    assert leaps.high == [8, 8]


@pytest.mark.parametrize("curve", [name for name in CURVES if "reward" not in name])
def test_noise_is_no_ruin(curve):
    for draw in map(random.Random, range(10)):
        leaps = Leaps()
        for step in range(300):
            leaps.add(CURVES[curve](draw, step), 3)
        assert not leaps.is_ruined
