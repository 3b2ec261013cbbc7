"""Detached PPO on real Ray. The two runs that learn each have their own seed."""

import json
import os
import re
import signal

import pytest

from launcher.agent import process_tree
from tests.support.driver import metrics
from tests.support.ray import loopback_only
from tests.support.rlhf_runs import assert_ppo_learned, run_stage, tiny_stage
from tests.support.rollouts import vllm_python
from tests.support.testbeds import slurm_cluster
from tests.support.training_runs import CHECKPOINTS, train
from tests.support.waiting import until

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def detached(shared_launcher):
    policy = train(shared_launcher.folder / "policy", {}).output
    reward = run_stage(shared_launcher, "rlhf_rm", policy, {}).output
    usual = {
        "mode": "detached",
        "ppo.num_makers": 2,
        "ppo.num_trainers": 2,
        "ppo.reward_model.hf_model_name_or_path": reward,
        "model.train_batch_size": 8,
        "trainer.deterministic": True,
    }
    with loopback_only():
        yield lambda settings: (*tiny_stage("rlhf_ppo", policy, usual | settings), "instance_type=cpu")


def after_step(launcher, process, step):
    """The stage's folder, once that step is logged."""

    def logged():
        assert process.poll() is None, process.communicate()
        files = launcher.results.glob("*/rlhf_ppo/metrics.jsonl")
        return next((file.parent for file in files if file.read_text().count("\n") >= step), None)

    return until(logged, timeout=800)


def assert_learned_together(stage, staleness):
    assert_ppo_learned(stage)
    assert max(line["staleness"] for line in metrics(stage)) == staleness
    ranks = json.loads((stage / "ranks.json").read_text())["ranks"]
    assert len(ranks) == 2
    assert ranks[0]["weights_checksum"] == ranks[1]["weights_checksum"]
    assert (stage / "output/model.safetensors").exists()


@pytest.mark.campaign
def test_it_learns_inside_a_slurm_job_of_two_nodes_with_a_strategy_for_each_side(launcher, detached):
    sides = {"model.strategy": "fsdp", "ppo.maker_strategy": "offload", "ppo.maker_precision": "bf16"}
    overrides = detached({"model.seed": 2, "trainer.num_nodes": 2, "ppo.max_staleness": 2, **sides})
    with slurm_cluster():
        run = launcher.launch(*overrides, "cluster=slurm", "max_restarts=0")
        launcher.cli("wait", run)
    assert_learned_together(run / "rlhf_ppo", staleness=2)
    assert "Ray is up on 2 nodes" in (run / "rlhf_ppo/logs/node-0.log").read_text()
    assert json.loads((run / "rlhf_ppo/ranks.json").read_text())["strategy"].startswith("fsdp")


@pytest.mark.campaign
def test_a_maker_samples_with_its_own_vllm_which_ends_with_it(launcher, detached):
    small = {"ppo.num_makers": 1, "ppo.num_trainers": 1, "ppo.episodes": 96, "trainer.deterministic": False}
    run = launcher.launch(
        *detached({"ppo.vllm.python": vllm_python(launcher.folder), **small}), "max_restarts=0"
    )

    assert [line["step"] for line in metrics(run / "rlhf_ppo")] == [1, 2, 3]
    assert "sampling with vLLM" in (run / "rlhf_ppo/logs/node-0.log").read_text()
    assert str(run) not in process_tree.with_variable("LAUNCHER_RUN_DIR").values()


def started_by(process, words):
    return [pid for pid in process_tree.descendants(process.pid) if words in process_tree.command_line(pid)]


def test_a_killed_maker_is_replaced_and_a_killed_trainer_goes_on_from_its_checkpoint(launcher, detached):
    settings = {"model.seed": 1, "trainer.deterministic": False, f"{CHECKPOINTS}.every_n_train_steps": 5}
    process = launcher.start(*detached(settings))
    stage = after_step(launcher, process, 3)
    log = stage / "logs/node-0.log"
    maker = int(until(lambda: re.search(r"a maker is ready: process (\d+)", log.read_text()))[1])
    assert maker in process_tree.descendants(process.pid)
    os.kill(maker, signal.SIGKILL)
    until(lambda: '"makers_replaced": 1' in (stage / "metrics.jsonl").read_text(), timeout=400)
    after_step(launcher, process, 6)

    makers = started_by(process, "ray::Maker")
    os.kill(started_by(process, "ray::Trainer")[0], signal.SIGKILL)
    process.communicate()
    assert process.returncode == 0, log.read_text()
    assert {process_tree.command_line(maker) for maker in makers} == {""}
    assert_learned_together(stage, staleness=1)
    first = [line for line in metrics(stage) if line["attempt"] == 1]
    assert [line["step"] for line in first] == list(range(1, len(first) + 1))
    assert first[-1]["makers_replaced"] == 1
    resumed = [(line["step"], line["episodes"]) for line in metrics(stage) if line["attempt"] == 2]
    assert resumed[0][0] in (6, 11, 16, 21, 26)
    assert resumed == [(step, 32 * step) for step in range(resumed[0][0], 31)]


@pytest.mark.campaign
def test_a_warned_run_goes_on_in_a_new_attempt_with_no_step_lost(launcher, detached):
    small = {"ppo.num_makers": 1, "ppo.num_trainers": 1, "trainer.max_steps": 10_000}
    process = launcher.start(*detached(small))
    stage = after_step(launcher, process, 1)
    (agent,) = started_by(process, " runtime.zip ")
    os.kill(agent, signal.SIGUSR1)
    until(lambda: '"attempt": 2}\n' in (stage / "metrics.jsonl").read_text(), timeout=400)
    launcher.cli("cancel", stage.parent)
    steps = [line["step"] for line in metrics(stage)]
    assert steps == list(range(1, len(steps) + 1))
    assert not list((stage / "output").iterdir())


def test_the_trainers_of_a_node_are_shown_each_others_gpus_in_the_order_of_their_ranks():
    from launcher.workloads.rlhf.ppo.actors import Placement
    from launcher.workloads.rlhf.ppo.detached import group_variables

    places = [Placement("a", 1, "3"), Placement("a", 2, "0"), Placement("b", 3, "1"), Placement("b", 4, "2")]
    variables = group_variables(places, per_node=2)
    assert [own["CUDA_VISIBLE_DEVICES"].split(",")[int(own["LOCAL_RANK"])] for own in variables] == list(
        "3012"
    )
    assert {(own["MASTER_ADDR"], own["MASTER_PORT"]) for own in variables} == {("a", "1")}
