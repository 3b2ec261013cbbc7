"""vLLM on nodes of its own, on a real Slurm cluster."""

import json

import pytest

from launcher import api
from launcher.agent import process_tree
from tests.support.driver import metrics
from tests.support.rlhf_runs import tiny_stage
from tests.support.rollouts import assert_same_update, replayable, replayed, vllm_python, write_inputs
from tests.support.waiting import until

pytestmark = pytest.mark.cluster


@pytest.fixture
def launch(launcher, slurm):
    folder = write_inputs(launcher.folder)

    def launch(settings):
        own = replayable(folder) | {"grpo.vllm.python": vllm_python(folder), **settings}
        return launcher.launch(*tiny_stage("grpo", folder / "llama", own), "cluster=slurm", "max_restarts=0")

    return launch


def processes_of(run):
    return [
        pid for pid, folder in process_tree.with_variable("LAUNCHER_RUN_DIR").items() if folder == str(run)
    ]


def test_its_nodes_follow_the_trainer_and_end_with_it(launcher, launch):
    run = launch({"grpo.vllm.nodes": 2})
    launcher.cli("wait", run)

    model, stage = launcher.folder / "llama", run / "grpo"
    assert_same_update(model, stage / "output", replayed(model, stage))
    assert [line["sampler_gap"] < 1e-4 for line in metrics(stage)] == [True] * 3
    assert json.loads((run / "run.json").read_text())["stages"][0]["nodes"] == 3
    assert processes_of(run) == []


@pytest.mark.campaign
def test_a_cancelled_run_saves_its_last_step_and_goes_on_when_resumed(launcher, launch):
    two = {"trainer.num_nodes": 2, "model.strategy": "fsdp"}
    run = launch({"grpo.vllm.nodes": 1, "trainer.max_steps": 10_000, "model.optim.lr": 0.01, **two})
    stage = run / "grpo"
    until(lambda: (stage / "metrics.jsonl").exists(), timeout=400)
    launcher.cli("cancel", run)
    until(lambda: api.status(api.find(run)).state == "cancelled", timeout=400)
    last = metrics(stage)[-1]["step"]
    assert (stage / f"checkpoints/checkpoint-{last}").is_dir()

    launcher.cli("resume", run, f"grpo.trainer.max_steps={last + 2}")
    launcher.cli("wait", run)
    assert [line["step"] for line in metrics(stage)] == list(range(1, last + 3))
    assert max(line["sampler_gap"] for line in metrics(stage)) < 1e-4
