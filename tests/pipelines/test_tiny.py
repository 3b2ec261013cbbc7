"""`pipeline=tiny`, end to end, with real training."""

import json

import pytest

from tests.support.driver import metrics


def assert_learned(run):
    results = json.loads((run / "evaluation/output/results.json").read_text())
    assert results["metrics"]["perplexity"] < results["base"]["metrics"]["perplexity"] / 2


def ranks_of(run):
    return json.loads((run / "training/ranks.json").read_text())


def losses(run):
    return [line["loss"] for line in metrics(run / "training") if "loss" in line]


@pytest.fixture(scope="module")
def here(shared_launcher):
    return shared_launcher.launch("pipeline=tiny", "base_results_dir=my results")


@pytest.mark.slow
def test_it_trains_in_two_processes_on_this_machine(shared_launcher, here):
    assert [stage["state"] for stage in shared_launcher.status(here)["stages"]] == ["succeeded"] * 3
    first, second = (rank["weights_checksum"] for rank in ranks_of(here)["ranks"])
    assert first == second
    assert_learned(here)


@pytest.mark.cluster
def test_fsdp_over_two_slurm_nodes_of_two_ranks_matches_ddp_on_this_machine(launcher, slurm, here):
    four_ranks = (
        "recipes.trainer.num_nodes=2",
        "recipes.model.shard_degree=4",
        "recipes.model.train_batch_size=4",
    )
    run = launcher.launch("pipeline=tiny", "cluster=slurm", *four_ranks, "stages=[data_preparation,training]")
    launcher.cli("wait", run)
    assert "attempt 1" in launcher.cli("logs", run, "training", "--node", "1").stdout
    sharded = ranks_of(run)
    assert [rank["local_parameters"] * 4 for rank in sharded["ranks"]] == [sharded["parameters"]] * 4
    assert losses(run) == pytest.approx(losses(here), rel=2e-3)


@pytest.mark.cluster
def test_when_training_fails_evaluation_is_released_and_skipped(launcher, slurm):
    # No check can see this before the job does: transformers has no such activation function.
    broken = "recipes.model.architecture.hidden_act=nonesuch", "recipes.trainer.devices=1", "max_restarts=0"
    run = launcher.launch("pipeline=tiny", "cluster=slurm", *broken)
    launcher.cli("wait", run, expect=1)
    _, training, evaluation = launcher.status(run)["stages"]
    assert (training["state"], evaluation["state"], evaluation["attempts"]) == ("failed", "skipped", 0)
    assert "training" in evaluation["reason"]
    assert "nonesuch" in training["last_lines"][-1]
    assert "ChildFailedError" not in launcher.cli("status", run).stdout
