"""A sample of benchmarks/healing.py: a real lack of memory under the real agent, poisoned data, and clean runs."""

import pytest

from benchmarks import healing
from tests.support.healing import Stages

pytestmark = pytest.mark.slow


def assert_all_hold(findings):
    assert [line for line, holds in findings if not holds] == []


@pytest.fixture(scope="module")
def stages(shared_launcher):
    return Stages(shared_launcher)


def test_a_run_under_a_memory_cap_ends_with_the_loss_of_one_without(launcher):
    assert_all_hold(healing.memory(launcher))


def test_a_poisoned_stretch_is_named_and_leaves_no_trace(stages):
    assert_all_hold(healing.poison(stages, 1))


@pytest.mark.parametrize("seed", [4, 15], ids=["mixed data in batches of one", "rewards of one prompt"])
def test_a_noisy_run_does_not_roll_back(stages, seed):
    assert_all_hold(healing.clean(stages, seed))
