"""How the engine that samples rollouts is planned, and what is refused before the queue."""

import pytest

from launcher.plan import Variable

GRPO = ("recipes=qwen3/8b_grpo", "cluster=slurm", "instance_type=p5.48xlarge")
DETACHED = ("pipeline=tiny_rlhf", "cluster=slurm", "rlhf_ppo.mode=detached", "instance_type=h100x8")


def test_nodes_for_vllm_come_on_top_of_the_trainers(launcher):
    keys = (
        "recipes.trainer.num_nodes=2",
        "recipes.grpo.vllm.nodes=1",
        "recipes.grpo.vllm.python=/opt/v/python",
    )
    (job,) = launcher.plan(*GRPO, *keys).jobs

    assert (job.nodes, job.config["trainer"]["num_nodes"]) == (3, 2)
    assert job.command[job.command.index("--nnodes") + 1] == "2"
    assert Variable("NNODES") not in job.command
    assert "vllm" not in job.packages


def test_only_a_job_that_asks_for_vllm_must_have_it(launcher):
    (usual,), (asking,) = (launcher.plan(*GRPO, *keys).jobs for keys in ((), ["recipes.grpo.engine=vllm"]))

    assert "vllm" not in usual.packages and "vllm" in asking.needed_packages
    assert any("vLLM samples if the job's Python has it" in note for note in usual.notes)


def test_a_copy_that_cannot_fit_beside_the_trainer_is_refused_before_the_queue(launcher):
    one_gpu = ("recipes=qwen3/14b_grpo", "cluster=slurm", "instance_type=g6e.xlarge")
    assert launcher.plan(*one_gpu, "recipes.grpo.vllm.nodes=1").jobs
    assert "GiB" in launcher.refused(*one_gpu, "recipes.grpo.engine=vllm")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (["grpo.engine=transformers", "grpo.vllm.nodes=1"], "would ignore grpo.vllm"),
        (["grpo.engine=layerwise"], "is for weights that FSDP shards"),
        (["grpo.engine=vllm", "trainer.deterministic=true"], "as trainer.deterministic asks"),
        (["grpo.engine=vllm", "trainer.args.repetition_penalty=1.1"], "not follow trainer.args.repetition"),
        (["grpo.engine=vllm", "model.peft.args.use_dora=true"], "not follow model.peft.args.use_dora"),
        (["grpo.vllm.tensor_parallel_degree=3"], "Use 1 or 2 or 4 or 8"),
        (["grpo.vllm.args.dtype=half"], "Use trainer.precision"),
        (["grpo.vllm.nodes=1", "launcher=accelerate"], "needs torchrun"),
        (["grpo.vllm.nodes=1", "trainer.num_nodes=1-2"], "a fixed number of the trainer's"),
        (["trainer.args.use_vllm=true"], "Use grpo.engine"),
        (["trainer.args.vllm_mode=server"], "Use the keys of grpo.vllm"),
    ],
)
def test_what_the_engine_would_not_follow_is_refused(launcher, keys, words):
    assert words in launcher.refused(*GRPO, *(f"recipes.{key}" for key in keys))


def test_detached_makers_take_no_further_nodes(launcher):
    assert "Use ppo.num_makers" in launcher.refused(*DETACHED, "rlhf_ppo.ppo.vllm.nodes=1")
