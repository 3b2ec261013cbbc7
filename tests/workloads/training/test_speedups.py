"""A run with speed-ups learns what one without them does, and one that would not is left off on all ranks."""

import subprocess
import sys
from functools import partial

import pytest

from tests.support import speedups
from tests.support.training_runs import CHECKPOINTS, attempt, stage_config, train, tuning

pytestmark = pytest.mark.slow

SHORT = {
    "trainer.max_steps": 6,
    "trainer.log_every_n_steps": 1,
    "trainer.val_check_interval": 3,
    "trainer.limit_val_batches": 1,
    "model.train_batch_size": 2,
    "model.val_batch_size": 8,
    "model.global_batch_size": 16,
    "model.architecture.tie_word_embeddings": True,
    "model.architecture.vocab_size": 320,
    "model.data.train_dir": "builtin:python_reference_completions",
    "model.max_context_width": 128,
}
ROWS = {key: value for key, value in SHORT.items() if "batch_size" not in key} | {
    "model.tokens_per_step": 512
}
LEAN = {"trainer.chunked_loss": True, "model.activation_checkpointing": "selective"}
ALL = LEAN | {"trainer.compile": True}


def watched(folder, overrides, *changes, **options):
    return attempt(folder, stage_config(overrides), partial(speedups.train, *changes), **options)


def assert_same_curve(run, plain):
    assert run.figures("loss") == pytest.approx(plain.figures("loss"), rel=1e-4)
    assert run.figures("grad_norm") == pytest.approx(plain.figures("grad_norm"), rel=1e-3)
    assert run.weights().keys() == plain.weights().keys()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    run = train(tmp_path_factory.mktemp("plain"), SHORT)
    assert "speed-ups" not in run.log
    return run


def test_hybrid_shards_learn_the_same_and_cross_groups_once_a_step(tmp_path, plain):
    hybrid = {"trainer.devices": 4, "model.shard_degree": 2}
    run = watched(tmp_path, SHORT | LEAN | hybrid, speedups.count_reductions)
    assert "speed-ups: chunked loss, one reduction across groups a step, selective recomputation\n" in run.log
    assert_same_curve(run, plain)
    # Each rank reduces the two blocks and the rest, for the second of its two batches only.
    assert run.log.count("step 2 reduced across groups 3 times") == 4


@pytest.mark.campaign
def test_compiled_shards_learn_the_same_from_few_graphs(tmp_path, plain):
    run = watched(tmp_path, SHORT | ALL | {"trainer.devices": 2, "model.shard_degree": 2})
    assert "speed-ups: chunked loss, selective recomputation, compiled blocks\n" in run.log
    assert_same_curve(run, plain)
    # A rank may need a graph for one packed row, and for two rows with a mask and without.
    assert 2 <= run.log.count(speedups.COMPILING) <= 6 and "goes on without" not in run.log


@pytest.mark.campaign
def test_compiled_lora_learns_the_same_under_ddp(tmp_path, plain):
    lora = SHORT | tuning(plain, peft_type="lora", target_modules=["v_proj"]) | {"model.train_batch_size": 8}
    run = watched(tmp_path / "fast", lora | ALL | {"trainer.devices": 2})
    assert "speed-ups: chunked loss, selective recomputation, compiled blocks\n" in run.log
    assert_same_curve(run, train(tmp_path / "plain", lora))


def test_compiled_routers_still_learn_to_balance(tmp_path):
    experts = {"model_type": "mixtral", "num_local_experts": 4, "router_aux_loss_coef": 1.0}
    routed = ROWS | {f"model.architecture.{name}": value for name, value in experts.items()}
    run = watched(tmp_path / "fast", routed | ALL)
    assert run.log.count(speedups.COMPILING) == 1 and "left off" not in run.log
    assert "attention skips across documents" in run.log
    assert_same_curve(run, train(tmp_path / "plain", routed))


def test_what_goes_wrong_on_one_rank_is_left_off_on_all(tmp_path, plain):
    sharded = {"trainer.devices": 2, "model.shard_degree": 2}
    run = watched(tmp_path, SHORT | ALL | sharded, speedups.sabotage)
    assert "left off chunked loss: the gradient" in run.log
    assert "left off selective recomputation: ValueError: no policy" in run.log
    assert "left off compiled blocks: BackendCompilerFailed" in run.log and "speed-ups: none" in run.log
    assert_same_curve(run, plain)


@pytest.mark.campaign
def test_200_steps_of_mixed_lengths_compile_once(tmp_path):
    long = ROWS | {
        "trainer.max_steps": 200,
        "trainer.log_every_n_steps": 20,
        "trainer.val_check_interval": 50,
    }
    long |= {"model.tokens_per_step": 128, "model.optim.lr": 1e-3, f"{CHECKPOINTS}.every_n_train_steps": 70}
    run = watched(tmp_path / "fast", long | {"trainer.compile": True})
    assert run.log.count(speedups.COMPILING) == 1 and "goes on without" not in run.log
    assert run.log.index(speedups.COMPILING) < run.log.index("speed-ups: compiled blocks\n")
    assert_same_curve(run, train(tmp_path / "plain", long))


def test_compiled_shards_resume_to_the_same_bits(tmp_path):
    exact = ROWS | ALL | {"trainer.deterministic": True, "trainer.devices": 2, "model.shard_degree": 2}
    whole = watched(tmp_path / "whole", exact)
    assert_same_curve(whole, train(tmp_path / "plain", ROWS))
    assert watched(tmp_path / "parts", exact, warn_at=3).paused
    resumed = watched(tmp_path / "parts", exact)
    assert "speed-ups: chunked loss, selective recomputation, compiled blocks\n" in resumed.log
    assert all(value.equal(resumed.weights()[name]) for name, value in whole.weights().items())


@pytest.mark.campaign
def test_emulated_fp8_follows_the_curve_and_saves_an_ordinary_model(tmp_path, plain):
    # torchao is kept out of the environment, where transformers would import it in every process.
    options = ["--quiet", "--no-deps", "--constraint", speedups.CONSTRAINTS, "--target", tmp_path / "lib"]
    subprocess.run([sys.executable, "-m", "pip", "install", "--no-compile", *options, "torchao"], check=True)
    config = stage_config(SHORT | LEAN | {"trainer.devices": 2, "model.shard_degree": 2})
    config["trainer"]["precision"] = "fp8"
    run = attempt(
        tmp_path / "run", config, partial(speedups.train, partial(speedups.find_in, tmp_path / "lib"))
    )
    assert "speed-ups: chunked loss, selective recomputation, FP8 products\n" in run.log
    assert run.figures("loss") == pytest.approx(plain.figures("loss"), rel=0.02)
    # bf16 alone stays closer than this.
    assert run.figures("grad_norm") != pytest.approx(plain.figures("grad_norm"), rel=0.005)
    assert {n: v.dtype for n, v in run.weights().items()} == {n: v.dtype for n, v in plain.weights().items()}


def test_the_hosts_agree_over_a_group_of_their_own_or_do_without(tmp_path):
    run = attempt(tmp_path, stage_config({"trainer.devices": 2}), speedups.sum_over_hosts)
    assert run.log.count("own group True: [3.0]") == run.log.count("own group False: [3.0]") == 2
    assert "cannot connect over Gloo: no route" in run.log


TENSOR = {"trainer.devices": 2, "model.tensor_model_parallel_degree": 2}
HEAD_NORMS = {"model.architecture.model_type": "qwen3", "model.architecture.head_dim": 16}
UNTIED = {"model.architecture.tie_word_embeddings": False}
# The routers' balancing loss is of each batch alone, so it would differ with the number of ranks.
MIXTURE = {
    f"model.architecture.{name}": value
    for name, value in {"model_type": "mixtral", "num_local_experts": 4, "router_aux_loss_coef": 0.0}.items()
}
EXPERTS = LEAN | {"trainer.devices": 2, "model.expert_model_parallel_degree": 2}
TWO_PASSES = ROWS | {"model.tokens_per_pass": 256, "trainer.max_steps": 4, "trainer.limit_val_batches": 0}
HYBRID = {"trainer.devices": 4, "model.shard_degree": 2}


@pytest.mark.parametrize(
    ("model", "layout", "names"),
    [
        pytest.param(HEAD_NORMS, ALL | TENSOR, "selective recomputation, compiled blocks", id="tensor"),
        pytest.param(MIXTURE | UNTIED, EXPERTS, "selective recomputation", id="experts"),
        pytest.param(
            HEAD_NORMS | UNTIED,
            ALL | TENSOR | HYBRID,
            "selective recomputation, compiled blocks",
            id="tensor and shards",
            marks=pytest.mark.campaign,
        ),
        pytest.param(
            MIXTURE | {"model.tokens_per_step": 1024, "model.tokens_per_pass": 128},
            EXPERTS | HYBRID,
            "one reduction across groups a step, selective recomputation",
            id="experts and groups",
            marks=pytest.mark.campaign,
        ),
        pytest.param(
            {},
            ALL | {"trainer.devices": 2, "model.context_parallel_degree": 2},
            "selective recomputation, compiled blocks",
            id="context",
            marks=pytest.mark.campaign,
        ),
    ],
)
def test_ranks_that_split_a_block_learn_what_one_plain_process_does(tmp_path, model, layout, names):
    run = watched(tmp_path / "fast", TWO_PASSES | model | layout)
    assert f"speed-ups: chunked loss, {names}\n" in run.log
    assert_same_curve(run, train(tmp_path / "plain", TWO_PASSES | model))


@pytest.mark.campaign
def test_ranks_that_split_a_block_compile_it_all_or_none(tmp_path):
    split = TENSOR | {"trainer.compile": True, "model.activation_checkpointing": True}
    run = watched(tmp_path / "fast", TWO_PASSES | split, speedups.sabotage)
    assert "left off compiled blocks: BackendCompilerFailed" in run.log
    assert_same_curve(run, train(tmp_path / "plain", TWO_PASSES))
