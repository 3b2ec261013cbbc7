"""PPO's and the reward model's arithmetic, against cases small enough to work out here."""

import math

import pytest
import torch

from launcher.workloads.rlhf.ppo import objectives

NAN = math.nan
MASK = torch.tensor([[True, True, True], [True, True, False]])


def near(rows):
    return [pytest.approx(row, abs=1e-6) for row in rows]


def test_each_token_pays_for_its_divergence_and_the_last_real_one_earns_the_score():
    log_ratios = torch.tensor([[1.0, -2.0, 0.5], [3.0, 1.0, NAN]])
    rewards = objectives.token_rewards(torch.tensor([10.0, -1.0]), log_ratios, MASK, kl_coef=0.1)
    assert rewards.tolist() == near([[-0.1, 0.2, 10 - 0.05], [-0.3, -1 - 0.1, 0]])


def test_advantages_discount_later_surprises_and_stop_at_the_end():
    rewards, values = torch.tensor([[1.0, 0, 2], [0, 3, NAN]]), torch.tensor([[0.5, 1, 4], [2, 1, NAN]])
    advantages, returns = objectives.advantages_and_returns(rewards, values, MASK, gamma=0.5, gae_lambda=0.8)
    # Surprises r + 0.5 v' - v are (1, 1, -2) and (-1.5, 2). Each advantage adds 0.4 of the next one.
    assert advantages.tolist() == near([[1 + 0.4 * 0.2, 1 - 0.4 * 2, -2], [-1.5 + 0.4 * 2, 2, 0]])
    assert returns.tolist() == near([[1.58, 1.2, 2], [1.3, 3, 0]])


def test_with_lambda_one_the_returns_are_the_rewards_to_come_whatever_the_critic_says():
    rewards, values = torch.tensor([[1.0, 2, 4], [8, 16, 32]]), torch.tensor([[9.0, -3, 5], [1, 7, 2]])
    _, returns = objectives.advantages_and_returns(rewards, values, MASK, gamma=1, gae_lambda=1)
    assert returns.tolist() == [[7, 6, 4], [24, 16, 0]]


def test_the_policy_gains_nothing_beyond_the_clip_range_but_still_pays_there():
    new = torch.tensor([[1.5, 1.5, 1.1], [0.5, 0.5, NAN]]).log().requires_grad_()
    advantages = torch.tensor([[2.0, -2, 1], [4, -4, NAN]])
    loss, clipped = objectives.policy_loss(new, torch.zeros(2, 3), advantages, MASK, clip_range=0.2)
    assert loss.item() == pytest.approx(-2 * 1.2 + 2 * 1.5 - 1.1 - 4 * 0.5 + 4 * 0.8, abs=1e-6)
    assert clipped == 2
    loss.backward()
    assert new.grad.tolist() == near([[0, 3, -1.1], [-2, 0, 0]])


def test_a_value_that_has_moved_far_enough_towards_its_return_gets_no_gradient():
    values = torch.tensor([[1.0, -1, 0.25], [3, 0, NAN]], requires_grad=True)
    returns = torch.tensor([[2.0, 2, 2], [1, 0, NAN]])
    loss = objectives.value_loss(values, torch.zeros(2, 3), returns, MASK, clip_range=0.5)
    assert loss.item() == pytest.approx((1.5**2 + 3**2 + 1.75**2 + 2**2 + 0) / 2)
    loss.backward()
    assert values.grad.tolist() == near([[0, -3, -1.75], [2, 0, 0]])


@pytest.mark.slow
def test_the_reward_model_pays_the_log_odds_of_the_preference_and_for_drifting_from_zero():
    from launcher.workloads.rlhf.reward_training import preference_loss

    loss = preference_loss(torch.tensor([math.log(3), 1]), torch.tensor([0.0, 1]), center_coef=0.1)
    assert loss.item() == pytest.approx((-math.log(3 / 4) + 0.1 * math.log(3) ** 2 + math.log(2) + 0.4) / 2)
