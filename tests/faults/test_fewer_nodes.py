"""`trainer.num_nodes` as a range: the numbers that are planned, and a real Slurm job that loses a node."""

import json

import pytest
import torch
from safetensors.torch import load_file

from launcher import api
from tests.support import faults, training_runs
from tests.support.waiting import until

LLAMA = ("recipes=llama3/8b_finetune", "cluster=slurm", "instance_type=p5.48xlarge")


def layouts(job):
    return json.loads(job.files["fewer_nodes.json"])


def test_only_numbers_that_make_the_same_batch_are_used(launcher):
    (job,) = launcher.plan(*LLAMA, "recipes.trainer.num_nodes=2-6", "recipes.model.train_batch_size=2").jobs
    assert (job.nodes, job.fewer_nodes) == (6, (4, 3, 2))
    assert job.config["model"]["global_batch_size"] == 96
    for nodes, keys in layouts(job).items():
        assert int(nodes) * 8 * keys["model.train_batch_size"] * keys["trainer.accumulate_grad_batches"] == 96
        assert keys["model.shard_degree"] == int(nodes) * 8
    assert (
        "It runs on 6, 4, 3 or 2 nodes, the most that are free, always with a global batch of 96."
        in job.notes
    )


def test_a_batch_in_tokens_runs_on_any_number(launcher):
    run = launcher.dry_run(*LLAMA, "recipes.trainer.num_nodes=1:4")
    script = (run / "training/job.sbatch").read_text()
    assert "#SBATCH --nodes=1-4\n" in script
    assert "for NNODES in 4 3 2 1;" in script


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([*LLAMA, "recipes.trainer.num_nodes=4-2"], "from the fewest nodes to the most"),
        (
            [*LLAMA, "recipes.trainer.num_nodes=3-4", "recipes.model.train_batch_size=1"],
            "Start the range at 4",
        ),
        (
            ["recipes=llama3/70b_finetune", *LLAMA[1:], "recipes.trainer.num_nodes=1-8"],
            "cannot run on 1 node",
        ),
        ([*LLAMA, "cluster=k8s", "recipes.trainer.num_nodes=1-2"], "a range needs cluster=slurm"),
    ],
)
def test_a_range_that_cannot_be_kept_is_refused(launcher, overrides, message):
    assert message in launcher.refused(*overrides)


@pytest.mark.cluster
def test_a_job_starts_on_what_is_free_and_goes_on_after_losing_a_node(launcher, slurm):
    same = {"trainer.max_steps": 12, "trainer.log_every_n_steps": 1, "trainer.limit_val_batches": 0}
    pacing = faults.pacing_folder(launcher.folder / "pacing", "step-6")
    names = slurm.run("sinfo", "--noheader", "--Node", "--format=%N").split()
    *free, busy = sorted(set(names))
    slurm.run("scontrol", "update", f"NodeName={busy}", "State=DRAIN", "Reason=test")
    with faults.submitted(
        launcher,
        *("cluster=slurm", "recipes.trainer.num_nodes=1-4", "recipes.model.train_batch_size=2"),
        *(f"recipes.{key}={value}" for key, value in same.items()),
        f"recipes.{training_runs.CHECKPOINTS}.every_n_train_steps=4",
        *faults.paced_by(pacing),
    ) as (run, victim):
        victim.at_work(1)
        # Three nodes cannot share eight examples, so the third is given back.
        assert slurm.run("squeue", "--noheader", f"--jobs={run.job_id('training')}", "--format=%D") == "2"
        slurm.run("scontrol", "update", f"NodeName={free[1]},{free[2]}", "State=DRAIN", "Reason=test")
        slurm.run("scontrol", "update", f"NodeName={free[1]}", "State=DOWN", "Reason=test")
        until(lambda: len(victim.attempts) == 2)
        (pacing / "step-6").unlink()
        (stage,) = api.wait(run).stages
    assert stage.state == "succeeded", victim.log()
    assert [event["nodes"] for event in stage.events] == [2, 1]
    assert stage.events[1]["step"] >= 4
    undisturbed = training_runs.train(launcher.folder / "alone", {**same, "model.train_batch_size": 8})
    weights = load_file(victim.folder / "output/model.safetensors")
    torch.testing.assert_close(weights, undisturbed.weights(), atol=2e-3, rtol=0)
