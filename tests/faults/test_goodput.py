"""The simulation of useful time agrees with a case worked by hand, and with the closed formula."""

from statistics import mean

import pytest

from benchmarks.goodput import Costs, formula, kept_work, simulate


@pytest.mark.parametrize(("lifetime", "kept"), [(153, 0), (154, 100), (255, 100), (256, 200)])
def test_work_counts_only_once_its_checkpoint_is_sealed(lifetime, kept):
    costs = Costs(restart=30, interval=100, step=1, first_pause=4, pause=1, drag=1, write=20)
    assert kept_work(costs, lifetime, faults=0, earlier=0) == kept


@pytest.mark.parametrize("costs", [Costs(), Costs(restart=600, interval=1800, hang_share=0.2, write=300)])
def test_the_simulation_agrees_with_the_formula(costs):
    lost = 1 - mean(simulate(costs, seed).useful for seed in range(5))
    assert lost == pytest.approx(1 - formula(costs), rel=0.06)
