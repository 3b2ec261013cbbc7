"""Whatever the timing, every prompt is used once, by weights that are recent enough."""

import random

import pytest

from launcher.workloads.rlhf.ppo.buffer import Buffer
from launcher.workloads.rlhf.ppo.rollouts import Schedule


@pytest.mark.parametrize("fixed_lag", [False, True])
@pytest.mark.parametrize("bound", [0, 1, 3])
def test_staleness_and_the_buffer_stay_bounded_after_a_resume(bound, fixed_lag):
    schedule = Schedule(first_step=5, first_position=70, total_steps=25, rollout_size=10, piece_size=2)
    buffer, timing = Buffer(schedule, 2, bound, fixed_lag), random.Random(0)
    making, used, stalenesses = [], [], []
    for step in schedule.steps:
        buffer.weights_arrived(step - 1)
        assert sum(len(request.positions) for request in buffer.requests) <= (bound + 1) * 10
        while (rollout := buffer.take(step)) is None:
            while len(making) < 3 and (request := buffer.next_request()):
                assert request.version <= step - 1
                making.append(request)
            done = making.pop(timing.randrange(len(making)))
            done.episodes = list(done.positions)
        shares, staleness = rollout
        assert list(map(len, shares)) == [5, 5]
        used += shares[0] + shares[1]
        stalenesses.append(staleness)
    assert used == list(range(70, 270))
    assert not buffer.requests
    assert min(bound, 1) <= max(stalenesses) <= bound
    if fixed_lag:
        assert stalenesses == [min(done, bound) for done in range(20)]
