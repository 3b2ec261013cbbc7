"""Real training that meets its budget and is resumed ends on the weights of an undisturbed run."""

import pytest
import torch
from safetensors.torch import load_file

from launcher import api
from tests.support import budgets, faults, training_runs
from validations.errors import UsageError

pytestmark = pytest.mark.slow


def test_training_saves_at_its_budget_and_goes_on_with_a_larger_one(launcher):
    same = {"trainer.max_steps": 8, "trainer.log_every_n_steps": 1, "trainer.limit_val_batches": 0}
    same |= {"model.train_batch_size": 2, "trainer.deterministic": True}
    pacing = faults.pacing_folder(launcher.folder / "pacing", "step-3")
    typed = (f"recipes.{key}={value}" for key, value in same.items())
    limits = "budget.dollars=50", "prices.cpu=10", "recipes.trainer.devices=1"
    with faults.submitted(launcher, *typed, *limits, *faults.paced_by(pacing)) as (run, victim):
        victim.until((pacing / "held").exists)
        budgets.spend(run.folder, 5, 1, 10)
        (stage,) = api.wait(run).stages
        assert (stage.state, stage.cause) == ("failed", "budget"), victim.log()
        assert stage.history[0]["reason"] == "met its budget, and saved its work"
        assert 3 <= stage.history[0]["checkpoint"] < 8
        for not_enough in ((), ("budget.dollars=50.0001",)):
            with pytest.raises(UsageError, match=r"Resume with a budget.dollars above that"):
                api.resume(run, *not_enough)
        assert api.wait(api.resume(run, "budget.dollars=100")).state == "succeeded", victim.log()
    assert victim.steps_redone() == 0
    undisturbed = training_runs.train(launcher.folder / "alone", same)
    weights = load_file(victim.folder / "output/model.safetensors")
    torch.testing.assert_close(weights, undisturbed.weights(), atol=0, rtol=0)
