"""What a launch makes of a batch that is counted in tokens."""

import pytest

LLAMA = ("recipes=llama/7b_finetune", "cluster=slurm")


def model(**keys):
    return [f"recipes.model.{name}={value}" for name, value in keys.items()]


def batch(job):
    return tuple(job.config["model"].get(name) for name in ("tokens_per_step", "global_batch_size"))


@pytest.mark.parametrize(
    ("more", "tokens", "examples"),
    [
        ([], 32768, None),
        (["recipes.trainer.num_nodes=2"], 32768, None),
        (["recipes.trainer.num_nodes=3"], 49152, None),
        (model(tokens_per_step=65536), 65536, None),
        (model(train_batch_size=1), None, 8),
        (model(global_batch_size=64), None, 64),
        (["recipes.trainer.accumulate_grad_batches=2"], None, 32),
        (model(tokens_per_step="null"), None, 16),
        (["recipes.model.peft.peft_type=prompt_tuning"], None, 16),
        (model(hf_model_name_or_path="google-t5/t5-base"), None, 16),
    ],
)
def test_a_recipe_counts_tokens_unless_examples_are_asked_for_or_needed(launcher, more, tokens, examples):
    (job,) = launcher.plan(*LLAMA, *more).jobs
    assert batch(job) == (tokens, examples)
    assert not job.warnings


def test_a_saved_config_keeps_its_way_to_count_until_the_other_is_typed(launcher):
    for first, later, counts in [
        ([], "train_batch_size", False),
        (model(global_batch_size=32), "tokens_per_step", True),
    ]:
        run = launcher.dry_run(*LLAMA, *first)
        text = (run / "training/config.yaml").read_text()
        assert (launcher.dry_run(config_path=run) / "training/config.yaml").read_text() == text
        changed = launcher.dry_run(*model(**{later: 16384 if counts else 1}), config_path=run)
        assert ("tokens_per_step: " in (changed / "training/config.yaml").read_text()) == counts


@pytest.mark.parametrize(
    ("launch", "words"),
    [
        ([*LLAMA, *model(train_batch_size=2)], "train_batch_size: cannot apply together"),
        ([*LLAMA, *model(global_batch_size=16)], "cannot apply together with model.tokens_per_step"),
        ([*LLAMA, "recipes.trainer.accumulate_grad_batches=1"], "cannot apply together"),
        (
            [*LLAMA, "recipes.trainer.num_nodes=4"],
            "gives 16 rows of 2048 tokens, and 4 nodes x 8 GPUs need 32",
        ),
        ([*LLAMA, "recipes.model.peft.peft_type=p_tuning"], "puts a prompt before each row"),
        ([*LLAMA, "recipes.model.data.label_type=number"], "a classifier takes one example a row"),
        (["recipes=t5/base_finetune"], "it is for causal models"),
        (["recipes=bert/base_pretrain"], "it is for causal models"),
        (["recipes=llama/7b_dpo", "cluster=slurm"], "DPO scores each example"),
        (["recipes=llama/7b_grpo", "cluster=slurm"], "GRPO scores each example"),
        (["recipes=llama3/8b_lora_trn1", "cluster=slurm"], "optimum-neuron's trainer takes one example"),
    ],
)
def test_typed_tokens_that_cannot_work_are_refused(launcher, launch, words):
    assert words in launcher.refused(*launch, *model(tokens_per_step=32768))


def test_the_plan_shows_the_rows_and_warns_of_idle_ranks(launcher):
    (job,) = launcher.plan(*LLAMA, *model(tokens_per_step=41000)).jobs
    assert "A step is 20 rows of 2,048 tokens, of which each rank computes 3 in 3 passes." in job.notes
    assert "17% of their work is padding. recipes.model.tokens_per_step=49152" in job.warnings[0]
    assert "has no effect" in launcher.refused(*model(tokens_per_pass=64))


def test_auto_keeps_typed_tokens_and_lowers_the_pass(launcher):
    launch = (*LLAMA, "recipes.trainer.num_nodes=auto", *model(tokens_per_step=2**20, tokens_per_pass=2**20))
    (job,) = launcher.plan(*launch).jobs
    assert (job.nodes, batch(job), job.warnings) == (1, (2**20, None), ())
    assert job.config["model"]["tokens_per_pass"] < 2**17


def test_context_parallel_ranks_share_a_batch_and_all_shard_the_weights(launcher):
    long = ("recipes=llama3/8b_finetune", "cluster=slurm", "instance_type=p4d.24xlarge")
    long += tuple(model(max_context_width=131072))
    assert "does not fit" in launcher.refused(*long)
    (job,) = launcher.plan(*long, *model(context_parallel_degree=8)).jobs
    assert (batch(job), job.config["model"]["shard_degree"]) == ((131072, None), 8)
    assert "up to 131,072 tokens a step" in job.notes[0]
    (job,) = launcher.plan(*LLAMA, *model(context_parallel_degree=2, train_batch_size=1)).jobs
    assert batch(job) == (None, 4)


@pytest.mark.parametrize(
    ("launch", "words"),
    [
        ([*LLAMA, "recipes.trainer.devices=6"], "4 does not divide 1 node x 6 GPUs = 6. Use 3 or 6"),
        (
            [*LLAMA, *model(tensor_model_parallel_degree=2)],
            "together with model.tensor_model_parallel_degree",
        ),
        (["recipes=llama/7b_dpo", "cluster=slurm"], "DPO scores each example"),
        (["recipes=gpt_oss/20b_finetune", "cluster=slurm"], "needs plain attention"),
    ],
)
def test_context_parallelism_that_cannot_work_is_refused(launcher, launch, words):
    assert words in launcher.refused(*launch, *model(context_parallel_degree=4))


@pytest.mark.parametrize(("typed", "tokens"), [("4e6", 4_000_000), ("128Ki", 2**17), ("0.5Mi", 2**19)])
def test_tokens_can_be_written_short(launcher, typed, tokens):
    (job,) = launcher.plan(*LLAMA, *model(tokens_per_step=typed, max_context_width="1Ki")).jobs
    assert (batch(job), job.config["model"]["max_context_width"]) == ((tokens, None), 1024)


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("128k", "may mean 128000 or 131072. Write 128e3 or 128Ki"),
        ("4M", "may mean 4000000 or 4194304. Write 4e6 or 4Mi"),
        ("0.3Ki", "must be a whole number"),
        ("many", "Write 131072, 128Ki, 4Mi or 4e6"),
        ("0e3", "must be greater than or equal to 1"),
    ],
)
def test_tokens_that_are_no_one_number_are_refused(launcher, typed, words):
    assert words in launcher.refused(*LLAMA, *model(tokens_per_step=typed))


def test_the_plan_says_when_examples_replace_a_recipes_tokens(launcher):
    def notes(*more):
        return " ".join(launcher.plan(*LLAMA, *more).jobs[0].notes)

    said = "train_batch_size counts the batch in examples, and so replaces the config's model.tokens_per_step=32768"
    assert said in notes(*model(train_batch_size=1))
    assert "replaces" not in notes() + notes(*model(tokens_per_step=65536))
