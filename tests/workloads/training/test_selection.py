"""A model that overfits is published as it was at its best, however the run is interrupted or sharded."""

import json
import os
import random
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest

from launcher.agent import contract, records
from launcher.settings.training import TrainingSettings
from launcher.workloads.stage_run import run_workload
from tests.support.driver import metrics
from tests.support.rlhf_runs import run_stage
from tests.support.training_runs import CHECKPOINTS, attempt, stage_config, train

pytestmark = pytest.mark.slow

STOPPING = "exp_manager.early_stopping_callback_params"
INTERVAL, PATIENCE, STEPS = 3, 3, 60
WORDS = ["red", "green", "blue", "small", "large", "old", "cat", "dog", "bird", "runs", "sleeps", "sings"]


def sentences(seed, count, words=WORDS):
    """The words can be learned, and their order can only be memorised."""
    draw = random.Random(seed)
    return "".join(" ".join(draw.choices(words, k=10)) + "\n" for _ in range(count))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    (folder / "train.txt").write_text(sentences(1, 16))
    (folder / "val.txt").write_text(sentences(2, 16))
    return {
        "trainer.max_steps": STEPS,
        "trainer.deterministic": True,
        "model.architecture.vocab_size": 300,
        "model.optim.sched": {"name": "constant"},
        "model.data.train_dir": str(folder / "train.txt"),
        "model.data.val_dir": str(folder / "val.txt"),
        "model.data.concatenate": False,
        f"{CHECKPOINTS}.save_top_k": 1,
    }


@pytest.fixture(scope="module")
def settings(plain):
    return plain | {f"{STOPPING}.patience": PATIENCE, f"{CHECKPOINTS}.every_n_train_steps": 2}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, settings):
    return train(tmp_path_factory.mktemp("undisturbed"), settings)


def losses(run):
    return {line["step"]: line["eval_loss"] for line in metrics(run.folder) if "eval_loss" in line}


def best_step(run):
    by_step = losses(run)
    return min(by_step.keys() - {0}, key=by_step.get)


def selection(run):
    return records.remarks(run.folder)["selection"]


def same_bits(first, second):
    expected = second.weights()
    return all(value.equal(expected[name]) for name, value in first.weights().items())


def measured_loss(run, settings):
    """The published model's loss on the validation lines, by transformers alone."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(run.output)
    tokenizer = AutoTokenizer.from_pretrained(run.output)
    total = targets = 0
    for line in Path(settings["model.data.val_dir"]).read_text().splitlines():
        ids = torch.tensor([[*tokenizer(line).input_ids, tokenizer.eos_token_id]])
        with torch.no_grad():
            total += float(model(input_ids=ids, labels=ids).loss) * (ids.shape[1] - 1)
        targets += ids.shape[1] - 1
    return total / targets


def assert_stopped_and_published_the_best(run, settings):
    by_step, best = losses(run), best_step(run)
    last = best + PATIENCE * INTERVAL
    assert list(by_step) == list(range(0, last + 1, INTERVAL))
    assert last < STEPS
    assert by_step[last] > by_step[best] + 0.02
    assert measured_loss(run, settings) == pytest.approx(by_step[best], rel=1e-4)
    assert selection(run)["figures"]["eval_loss"] == pytest.approx(by_step[best], rel=1e-6)
    assert f"published step {best}, the best" in run.log
    assert f"stopped early at step {last} of {STEPS}" in run.log


def test_training_stops_early_and_publishes_the_best_step(undisturbed, settings):
    assert_stopped_and_published_the_best(undisturbed, settings)
    best, last = best_step(undisturbed), max(losses(undisturbed))
    assert set(undisturbed.checkpoints) == {f"checkpoint-{best}", f"checkpoint-{last}"}
    published, kept = (
        json.loads((folder / "provenance.json").read_text())["outputs"]
        for folder in (undisturbed.output, undisturbed.folder / f"checkpoints/checkpoint-{best}")
    )
    assert published == kept
    assert records.remarks(undisturbed.folder)["warnings"] == []


@pytest.mark.parametrize(
    "strategy",
    [
        "fsdp",
        "zero3",
        *(pytest.param(name, marks=pytest.mark.campaign) for name in ("ddp", "zero1", "zero2")),
    ],
)
def test_sharded_ranks_agree_on_the_best_step(tmp_path, settings, undisturbed, strategy):
    two = {"trainer.devices": 2, "model.train_batch_size": 4, "model.strategy": strategy}
    run = train(tmp_path, settings | two)
    assert_stopped_and_published_the_best(run, settings)
    assert best_step(run) == best_step(undisturbed)


def test_nodes_that_share_no_disk_gather_the_best_checkpoint(tmp_path, settings):
    two = settings | {"trainer.num_nodes": 2, "model.train_batch_size": 4, "model.strategy": "fsdp"}
    run = train(tmp_path, two, node_folders=[tmp_path, tmp_path / "second"])
    assert_stopped_and_published_the_best(run, settings)


def _disturbed(event, step):
    """Trains, and is warned or killed as the validation of this step begins."""
    from launcher.workloads.training import supervised, supervised_trainers

    evaluate = supervised_trainers.SupervisedTrainer.evaluate

    def disturb(trainer, *args, **kwargs):
        if trainer.state.global_step == step:
            if event == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            Path(os.environ[contract.STOP_FILE]).touch()
        return evaluate(trainer, *args, **kwargs)

    supervised_trainers.SupervisedTrainer.evaluate = disturb
    run_workload(TrainingSettings, supervised.train)


def test_pauses_and_kills_change_neither_the_stop_nor_the_weights(tmp_path, settings, undisturbed):
    best, last, config = best_step(undisturbed), max(losses(undisturbed)), stage_config(settings)

    assert attempt(tmp_path, config, partial(_disturbed, "warn", 0)).paused
    assert attempt(tmp_path, config, partial(_disturbed, "warn", best)).paused
    attempt(tmp_path, config, partial(_disturbed, "kill", best + 2 * INTERVAL), fails=True)
    assert train(tmp_path, settings, warn_at=last).paused
    run = train(tmp_path, settings)

    assert losses(run) == losses(undisturbed)
    assert selection(run) == selection(undisturbed)
    assert same_bits(run, undisturbed)


@pytest.fixture
def unpublished(tmp_path, undisturbed):
    """The folder of a run that has stopped early, and was killed before it could publish."""
    ignored = shutil.ignore_patterns("output", "metrics.jsonl", records.SELECTION_FILE)
    return shutil.copytree(undisturbed.folder, tmp_path / "stage", ignore=ignored)


def test_a_run_that_stopped_early_does_not_train_on(unpublished, settings, undisturbed):
    run = train(unpublished, settings)
    assert not (run.folder / "metrics.jsonl").exists()
    assert run.checkpoints == undisturbed.checkpoints
    assert selection(run) == selection(undisturbed)
    assert same_bits(run, undisturbed)


def test_a_lost_best_checkpoint_is_an_error_whose_cure_works(unpublished, settings, undisturbed):
    last = max(losses(undisturbed))
    shutil.rmtree(unpublished / f"checkpoints/checkpoint-{best_step(undisturbed)}")
    assert "monitor=step to publish the last step" in train(unpublished, settings, fails=True).log

    run = train(unpublished, settings | {f"{CHECKPOINTS}.monitor": "step"})

    assert f"published step {last}, the last" in run.log
    assert measured_loss(run, settings) == pytest.approx(losses(undisturbed)[last], rel=1e-4)


def test_a_resume_that_validates_on_other_examples_is_refused(unpublished, settings):
    run = train(unpublished, settings | {"trainer.limit_val_batches": 1}, fails=True)
    assert "validation now covers 8 examples and not 16" in run.log


def test_a_checkpoint_that_followed_no_loss_resumes_and_can_be_the_best(tmp_path, plain, undisturbed):
    best = best_step(undisturbed)
    train(tmp_path, plain, warn_at=best)
    assert "selection" not in json.loads((tmp_path / f"checkpoints/checkpoint-{best}/state.json").read_text())

    keeps_best = {f"{CHECKPOINTS}.monitor": "val_loss", "trainer.val_check_interval": 10}
    run = train(tmp_path, plain | keeps_best | {"trainer.max_steps": 30})

    assert f"published step {best}, the best" in run.log
    assert "trained all 30 steps" in run.log
    assert same_bits(run, undisturbed)


def test_small_gains_use_up_the_patience_but_still_count_as_the_best(tmp_path, settings):
    run = train(tmp_path, settings | {f"{STOPPING}.min_delta": 10, f"{STOPPING}.patience": 1})
    assert list(losses(run)) == [0, INTERVAL, 2 * INTERVAL]
    assert selection(run)["published_step"] == 2 * INTERVAL
    assert "had not fallen by more than 10 in one validation" in run.log


def test_a_starting_model_that_stays_the_best_is_not_passed_off_as_trained(tmp_path, settings, undisturbed):
    (tmp_path / "other.txt").write_text(sentences(3, 16, words=["0", "1", "2"]))
    tuning = {
        "model.hf_model_name_or_path": str(undisturbed.output),
        "model.data.train_dir": str(tmp_path / "other.txt"),
        "model.optim.sched": {"name": "constant_with_warmup", "warmup_steps": 2},
        "trainer.val_check_interval": 1,
    }
    run = train(tmp_path / "stage", settings | tuning)
    by_step = losses(run)
    assert by_step[0] == by_step[1] == min(by_step.values())
    assert selection(run)["published_step"] == 2
    assert not same_bits(run, undisturbed)
    (warning,) = records.remarks(run.folder)["warnings"]
    assert warning.startswith("training did not improve on the starting model")


def test_a_folder_without_validation_data_fails_before_the_first_step(tmp_path, settings):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/lines.txt").write_text(sentences(1, 16))
    data = {"train_dir": str(tmp_path / "data"), "val_share": 0, "concatenate": False}
    run = train(tmp_path / "stage", settings | {"model.data": data}, fails=True)
    assert "early_stopping_callback_params needs validation data" in run.log
    assert not (run.folder / "metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("stage", "more"),
    [
        ("rlhf_rm", {}),
        ("dpo", {"model.peft.peft_type": "lora"}),
        *(
            pytest.param(
                stage, {"model.strategy": strategy, "trainer.devices": 2}, marks=pytest.mark.campaign
            )
            for stage in ("rlhf_rm", "dpo")
            for strategy in ("ddp", "fsdp", "zero3")
        ),
    ],
)
def test_training_on_pairs_publishes_its_best_step_with_that_steps_results(
    launcher, undisturbed, stage, more
):
    sides = [sentences(seed, 48).splitlines() for seed in (4, 5, 6)]
    rows = (
        dict(zip(("prompt", "chosen", "rejected"), texts, strict=True)) for texts in zip(*sides, strict=True)
    )
    pairs = launcher.write("pairs.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    own = {"model.data.train_dir": pairs, "model.data.val_share": 0.33, f"{STOPPING}.patience": 2}
    run = run_stage(launcher, stage, undisturbed.output, own | {"trainer.max_steps": 40} | more)

    best, chosen = best_step(run), selection(run)
    (line,) = (line for line in metrics(run.folder) if line["step"] == best and "eval_loss" in line)
    assert (chosen["published_step"], chosen["last_step"], chosen["stopped_early"]) == (best, best + 4, True)
    for name in ("eval_loss", "eval_margin", "eval_accuracy"):
        assert chosen["figures"][name] == pytest.approx(line[name], abs=1e-6)
    if stage == "rlhf_rm":
        assert records.remarks(run.folder)["results"]["loss"] == pytest.approx(line["eval_loss"])
