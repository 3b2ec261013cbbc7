"""Every trainer heals a lack of memory and a loss that diverges, on real processes."""

from functools import partial

import pytest

from launcher.agent.healing import NOTHING_LEFT
from tests.support.healing import (
    Stages,
    marked,
    not_finite_at_the_mark,
    numbers_at,
    out_of_memory,
    poisoned,
    sentences,
)
from tests.support.training_runs import CHECKPOINTS

pytestmark = pytest.mark.slow

TWO = {"trainer.devices": 2}
ROWS = {"model.tokens_per_step": 256}
LORA = {"model.peft.peft_type": "lora"}
RARELY = {f"{CHECKPOINTS}.every_n_train_steps": 4}
CREEPING = {"trainer.max_steps": 60, "model.optim.lr": 3, "model.optim.sched.warmup_steps": 0.95}
LEAP = {
    "trainer.max_steps": 36,
    "trainer.log_every_n_steps": 10,
    "trainer.limit_val_batches": 2,
    "model.optim.lr": 0.01,
    f"{CHECKPOINTS}.every_n_train_steps": 11,
}


def case(name, kind, settings, *, in_ci=False):
    return pytest.param(kind, settings, id=name, marks=() if in_ci else pytest.mark.campaign)


def trainers(*in_ci):
    cases = {
        "examples": ("training", {}),
        "rows": ("training", ROWS),
        "fsdp": ("training", TWO | {"model.strategy": "fsdp"}),
        "rows on two ranks": ("training", TWO | {"model.tokens_per_step": 512}),
        "zero2": ("training", TWO | {"model.strategy": "zero2"}),
        "zero3": ("training", TWO | {"model.strategy": "zero3"}),
        "lora": ("training", LORA),
        "classifier": ("classifier", {}),
        "reward model": ("rlhf_rm", {}),
        "dpo": ("dpo", {}),
        "grpo": ("grpo", {}),
        "grpo on two ranks": ("grpo", TWO),
        "ppo": ("rlhf_ppo", {}),
        "ppo on two ranks": ("rlhf_ppo", TWO),
    }
    return pytest.mark.parametrize(
        ("kind", "settings"), [case(name, *own, in_ci=name in in_ci) for name, own in cases.items()]
    )


@pytest.fixture(scope="module")
def stages(shared_launcher):
    return Stages(shared_launcher)


@trainers("rows", "fsdp", "grpo")
def test_a_smaller_micro_batch_gives_the_same_losses(stages, tmp_path, kind, settings):
    settings = {"trainer.max_steps": 5, "model.optim.lr": 1e-3} | settings
    if kind not in ("grpo", "rlhf_ppo"):
        settings["trainer.limit_val_batches"] = 3
    whole = stages.run(tmp_path / "whole", kind, sentences(200), settings)
    healed = stages.run(tmp_path / "healed", kind, sentences(200), settings, partial(out_of_memory, 2))

    assert not healed.failed, healed.log
    assert [(event["kind"], event["step"]) for event in healed.events] == [("out_of_memory", 2)]
    assert "goes on from step 3 with a micro-batch of 2 " in healed.log
    figures = {"grpo": ["reward"], "rlhf_ppo": ["reward", "value_loss"]}.get(kind, ["loss", "eval_loss"])
    for figure in (*figures, "grad_norm"):
        assert healed.curve(figure) == pytest.approx(whole.curve(figure), rel=1e-3, abs=1e-5)


def test_recomputation_comes_last_and_then_the_stage_fails(stages, tmp_path):
    settings = {"trainer.max_steps": 4, "model.train_batch_size": 2, "trainer.limit_val_batches": 1}
    run = stages.run(tmp_path, "training", sentences(40), settings, partial(out_of_memory, -1))

    assert run.failed
    assert [event["message"].partition(" with ")[2] for event in run.events] == [
        "a micro-batch of 1 example and the same global batch",
        "a micro-batch of 1 example, recomputation and the same global batch",
    ]
    assert run.attempts[-1]["hopeless"] == NOTHING_LEFT


@trainers("dpo", "ppo", "rows on two ranks")
def test_a_record_that_gives_nan_is_named_and_skipped(stages, tmp_path, kind, settings):
    # The steps of all these trainers reach this position, and none in its first two.
    position = {"grpo": 13}.get(kind, 50 if "model.tokens_per_step" in settings else 26)
    (number,) = numbers_at([position], 400)
    rows, settings = marked(sentences(400), [number]), {"trainer.max_steps": 12, **RARELY, **settings}
    run = stages.run(tmp_path, kind, rows, settings, not_finite_at_the_mark)

    assert not run.failed, run.log
    (event,) = run.events
    assert (event["kind"], len(run.attempts)) == ("rollback", 2)
    assert "not finite" in event["message"]
    assert "train.jsonl" in event["message"]
    assert number in run.skipped
    assert (run.data["trained"], run.data["dropped"]) == (400 - len(run.skipped), len(run.skipped))
    norms = run.curve("grad_norm")
    assert list(norms) == list(range(1, 13))
    assert None not in norms.values()


def leaping(first_step, steps):
    numbers = numbers_at(range(4 * (first_step - 1), 4 * (first_step - 1 + steps)), 400)
    return poisoned(sentences(400), numbers), numbers


def test_a_poisoned_stretch_is_skipped_whole_and_the_same_on_two_ranks_that_share_no_disk(stages, tmp_path):
    rows, numbers = leaping(29, 9)
    settings = LEAP | {f"{CHECKPOINTS}.save_top_k": 1}
    one = stages.run(tmp_path / "one", "training", rows, settings)
    nodes = [tmp_path / "two/stage", tmp_path / "other"]
    halves = settings | TWO | {"model.train_batch_size": 2}
    two = stages.run(tmp_path / "two", "training", rows, halves, node_folders=nodes)

    assert [(event["step"], event["back_to"]) for event in one.events] == [(28, 22), (28, 22)]
    assert one.skipped == two.skipped == sorted([*numbers, *numbers_at(range(108, 112), 400)])
    assert two.curve("eval_loss") == pytest.approx(one.curve("eval_loss"), rel=1e-3)
    assert one.checkpoints == ["checkpoint-36"]


def test_a_pause_within_a_leap_keeps_the_good_checkpoint_and_the_suspicion(stages, tmp_path):
    rows, _ = leaping(29, 6)
    settings = LEAP | {f"{CHECKPOINTS}.save_top_k": 1, "trainer.on_divergence": "fail"}
    paused = stages.run(tmp_path, "training", rows, settings, warn_at=31)
    assert paused.checkpoints == ["checkpoint-22", "checkpoint-31"]

    run = stages.run(tmp_path, "training", rows, settings)

    assert run.failed
    assert "at step 29 and has not come back, and stage.trainer.on_divergence is fail" in run.log
    assert (run.checkpoints, run.events, run.output.exists()) == (["checkpoint-22"], [], False)


def test_a_leap_in_the_last_steps_is_rolled_back_or_warned_of(stages, tmp_path):
    settings = LEAP | {"trainer.max_steps": 30}
    short = stages.run(tmp_path / "short", "training", leaping(29, 2)[0], settings)
    assert "at step 29, too near the end" in (short.folder / "warnings.txt").read_text()
    assert (short.events, short.checkpoints[0]) == ([], "checkpoint-22")

    # By epochs, what is skipped shortens the run.
    numbers = numbers_at(range(108, 120), 120)
    settings |= {"trainer.max_steps": "null", "trainer.max_epochs": 1}
    longer = stages.run(tmp_path / "longer", "training", poisoned(sentences(120), numbers), settings)
    assert not longer.failed, longer.log
    assert set(numbers) < set(longer.skipped)
    assert longer.checkpoints[-1] == "checkpoint-26"


@pytest.mark.campaign
def test_a_stage_that_keeps_diverging_fails_and_says_so(stages, tmp_path):
    rows = marked(sentences(400), numbers_at(range(20, 400, 20), 400))
    run = stages.run(tmp_path, "training", rows, {"trainer.max_steps": 60}, not_finite_at_the_mark)

    assert run.failed
    assert len(run.events) == 5
    assert "it keeps happening: 5 rollbacks have not helped" in run.attempts[-1]["reason"]


def test_a_loss_that_has_crept_far_up_publishes_no_model(stages, tmp_path):
    run = stages.run(tmp_path, "training", sentences(100), CREEPING)

    assert run.failed
    assert "the loss has crept up from" in run.attempts[-1]["reason"]
    assert not (run.output / "config.json").exists()
