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
        (
            ["grpo.engine=vllm", "grpo.temperature=0.7", "grpo.top_p=0.9", "grpo.importance_cap=3"],
            "no probabilities",
        ),
        (["trainer.args.repetition_penalty=1.1", "grpo.importance_cap=3"], "no probabilities"),
        (["grpo.vllm.tensor_parallel_degree=3"], "Use 1 or 2 or 4 or 8"),
        (["grpo.vllm.args.dtype=half"], "Use trainer.precision"),
        (["grpo.vllm.nodes=1", "launcher=accelerate"], "needs torchrun"),
        (["grpo.vllm.nodes=1", "trainer.num_nodes=1-2"], "a fixed number of the trainer's"),
        (["trainer.args.use_vllm=true"], "Use recipes.grpo.engine"),
        (["trainer.args.vllm_mode=server"], "Use recipes.grpo.vllm.*"),
    ],
)
def test_what_the_engine_would_not_follow_is_refused(launcher, keys, words):
    assert words in launcher.refused(*GRPO, *(f"recipes.{key}" for key in keys))


def test_detached_makers_take_no_further_nodes(launcher):
    assert "Use ppo.num_makers" in launcher.refused(*DETACHED, "rlhf_ppo.ppo.vllm.nodes=1")


def test_a_copy_that_its_own_nodes_cannot_hold_is_refused(launcher):
    large = ("recipes=qwen3.5/122b-a10b_grpo", *GRPO[1:], "recipes.grpo.vllm.nodes=1")
    assert "up to 8" in launcher.refused(*large, "recipes.grpo.vllm.tensor_parallel_degree=2")
    assert launcher.plan(*large).jobs


@pytest.mark.parametrize("installing", [("cluster=k8s",), ("cluster=slurm", "install_stack=true")])
def test_vllm_is_not_installed_beside_our_versions(launcher, installing):
    asking = (GRPO[0], *installing, "recipes.grpo.engine=vllm")
    assert "cannot be installed" in launcher.refused(*asking)


@pytest.mark.parametrize(
    ("python", "words"), [("absent/python", "does not exist here"), ("", "is no program")]
)
def test_its_python_is_looked_for_before_the_queue(launcher, python, words):
    brief = (
        "stages=[training,grpo]",
        "grpo=tiny/default",
        f"grpo.grpo.vllm.python={launcher.folder / python}",
    )
    refusal = launcher.cli(*brief, expect=2).stderr
    assert "grpo.grpo.vllm.python" in refusal and words in refusal
