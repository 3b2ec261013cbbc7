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


def test_it_trains_in_two_processes_on_this_machine(launcher):
    run = launcher.launch("pipeline=tiny", "base_results_dir=my results")
    assert [stage["state"] for stage in launcher.status(run)["stages"]] == ["succeeded"] * 3
    assert len(ranks_of(run)["ranks"]) == 2
    assert_learned(run)


@pytest.mark.cluster
def test_it_trains_on_two_slurm_nodes_and_fsdp_matches_ddp(launcher, slurm):
    two_nodes = "pipeline=tiny", "cluster=slurm", "recipes.trainer.num_nodes=2"
    ddp = launcher.launch(*two_nodes)
    fsdp = launcher.launch(*two_nodes, "recipes.model.shard_degree=4", "stages=[data_preparation,training]")
    for run in (ddp, fsdp):
        launcher.cli("wait", run)
    assert_learned(ddp)
    assert "attempt 1" in launcher.cli("logs", ddp, "training", "--node", "1").stdout
    checksums = [rank["weights_checksum"] for rank in ranks_of(ddp)["ranks"]]
    assert checksums == checksums[:1] * 4
    sharded = ranks_of(fsdp)
    assert [rank["local_parameters"] * 4 for rank in sharded["ranks"]] == [sharded["parameters"]] * 4
    assert losses(fsdp) == pytest.approx(losses(ddp), rel=2e-3)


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
