"""The plan says which speed-ups are on, `fit` counts them, and what cannot work is refused."""

import pytest

GPUS = ("cluster=slurm", "instance_type=p5.48xlarge")
LLAMA = ("recipes=llama3/1b_pretrain", *GPUS)
UNSET = ("recipes.model.activation_checkpointing=null",)
FULL = ("recipes.model.activation_checkpointing=true",)
TENSOR = ("recipes=llama3/8b_finetune", *GPUS, *UNSET, "recipes.model.tensor_model_parallel_degree=2")
EXPERTS = (
    *("recipes=mixtral/8x7b_finetune", *GPUS, *UNSET),
    *("recipes.model.expert_model_parallel_degree=8", "recipes.model.shard_degree=8"),
)
NONE = ("recipes.model.activation_checkpointing=false",)


def job_of(launcher, *overrides):
    return launcher.plan(*overrides, "skip_checks=memory").jobs[-1]


def listed(job):
    return next((note.partition(": ")[2] for note in job.notes if note.startswith("Speed-ups")), None)


@pytest.mark.parametrize(
    ("overrides", "names"),
    [
        (("recipes=llama3/70b_finetune", *GPUS), "chunked loss, compiled blocks."),
        (LLAMA, "chunked loss, selective recomputation, compiled blocks."),
        ((*LLAMA, *FULL, "recipes.trainer.precision=fp8"), "chunked loss, FP8 products, compiled blocks."),
        ((*LLAMA, *NONE, "recipes.trainer.compile=false"), "chunked loss."),
        ((*LLAMA, "recipes.model.strategy=zero2"), None),
        ((*LLAMA, "recipes.trainer.args.torch_compile=true"), None),
        (("recipes=bert/base_pretrain", *GPUS, *UNSET), "selective recomputation, compiled blocks."),
        (("recipes=llama3/1b_dpo", *GPUS), None),
        (TENSOR, "chunked loss, selective recomputation, compiled blocks."),
        (EXPERTS, "chunked loss, selective recomputation."),
        ((), None),
        (("recipes.trainer.chunked_loss=true",), "chunked loss."),
    ],
)
def test_the_plan_names_them(launcher, overrides, names):
    assert listed(job_of(launcher, *overrides)) == names


def test_fp8_brings_torchao(launcher):
    assert "torchao" in job_of(launcher, *LLAMA, "recipes.trainer.precision=fp8").packages
    assert "torchao" not in job_of(launcher, *LLAMA).packages


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (("recipes.trainer.precision=fp8",), "a CPU has no FP8"),
        ((*LLAMA, "instance_type=p4d.24xlarge", "recipes.trainer.precision=fp8"), "the A100 has no FP8"),
        ((*LLAMA, "instance_type=g5.12xlarge", "recipes.trainer.precision=fp8"), "the A10G has no FP8"),
        ((*LLAMA, "recipes.model.strategy=zero2", "recipes.trainer.compile=true"), "model.strategy=zero2"),
        (("recipes=llama3/1b_dpo", *GPUS, "recipes.trainer.precision=fp8"), "this kind of stage"),
        (("recipes=bert/base_pretrain", *GPUS, "recipes.trainer.chunked_loss=true"), "causal"),
        ((*EXPERTS, "recipes.trainer.compile=true"), "with expert parallelism"),
        ((*TENSOR, "recipes.trainer.precision=fp8"), "with tensor parallelism"),
        ((*TENSOR, "recipes.trainer.compile=true", "recipes.model.train_batch_size=1"), "tokens_per_step"),
        (("recipes.trainer.compile=true", "recipes.trainer.deterministic=true"), "tokens_per_step"),
        (
            ("recipes=llama3/8b_lora_trn1", "cluster=slurm", "recipes.trainer.compile=true"),
            "this kind of stage",
        ),
    ],
)
def test_what_cannot_work_is_refused(launcher, overrides, words):
    assert words in launcher.refused(*overrides)
