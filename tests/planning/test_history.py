"""A forecast learns from the runs in the results folder."""

import json
import os
import shutil

import pytest

from tests.support.driver import metrics
from tests.support.forecasts import finish, fit, forecast, questions

CPU = "instance_type=cpu"
SHORT = (CPU, "recipes.trainer.max_steps=100")
LONG = (CPU, "recipes.trainer.max_steps=1000")
ON_GPUS = ("recipes=llama3/8b_finetune", "cluster=slurm", "instance_type=p5.48xlarge")


def seconds(found):
    return found.hours and 3600 * found.hours.middle


def test_the_start_and_the_end_are_counted_apart_from_the_steps(launcher):
    assert forecast(launcher, *LONG).hours is None
    run = launcher.dry_run(*SHORT)
    assert forecast(launcher, *LONG).hours is None
    finish(run / "training", start=20, pace=0.5, end=10)
    found = forecast(launcher, *LONG)
    assert seconds(found) == pytest.approx(20 + 1000 * 0.5 + 10)
    assert found.hours.low < found.hours.middle < found.hours.high < 1.5 * found.hours.low
    assert run.name in " ".join(found.basis)


def test_another_batch_scales_the_step_and_widens_the_range_until_it_has_run(launcher):
    larger = "recipes.model.train_batch_size=32"
    finish(launcher.dry_run(*SHORT) / "training", pace=0.5)
    same, other = (forecast(launcher, *LONG, *more).seconds_per_step for more in ((), (larger,)))
    assert 2 * 0.5 < other.middle < 4 * 0.5
    assert other.high / other.low > same.high / same.low
    finish(launcher.dry_run(*SHORT, larger) / "training", pace=0.7)
    assert forecast(launcher, *LONG, larger).seconds_per_step.middle == pytest.approx(0.7)
    assert forecast(launcher, *LONG).seconds_per_step.middle == pytest.approx(0.5)


def test_a_measured_speed_replaces_the_flops_only_for_a_like_model_and_hardware(launcher):
    steps = "recipes.trainer.max_steps=100"
    finish(launcher.dry_run(*ON_GPUS, steps) / "training", pace=3)
    twice = ("recipes.trainer.num_nodes=2", "recipes.model.tokens_per_step=131072")
    assert forecast(launcher, *ON_GPUS, steps, *twice).seconds_per_step.middle == pytest.approx(2 * 3)
    for other in ("instance_type=p4de.24xlarge", "recipes=llama3/8b_lora", "recipes=llama3/1b_finetune"):
        kept = [one for one in ON_GPUS if one.partition("=")[0] != other.partition("=")[0]]
        assert "FLOPs" in " ".join(forecast(launcher, *kept, other, steps).basis)


def test_a_short_run_finds_the_steps_of_data_that_cannot_be_read_here(launcher):
    run = launcher.dry_run("recipes=llama3/8b_dpo", "cluster=slurm", "recipes.trainer.max_steps=100")
    finish(run / "training", outcome="cancelled", epoch=lambda step: step / 4000)
    found = forecast(launcher, "recipes=llama3/8b_dpo", "cluster=slurm", "recipes.trainer.max_epochs=2")
    assert (found.steps, seconds(found)) == (8000, pytest.approx(20 + 8000 * 0.5))
    other = "recipes.model.data.train_dir=someone/else"
    assert forecast(launcher, "recipes=llama3/8b_dpo", "cluster=slurm", other).steps is None


def test_the_wait_between_attempts_and_a_rollback_do_not_count_as_steps(launcher):
    stage = launcher.dry_run(*SHORT) / "training"
    finish(stage)
    record, lines = json.loads((stage / "status.json").read_text()), metrics(stage)
    first = record["attempts"][0]
    second = {**first, "number": 2, "started": first["started"] + 9000, "ended": first["ended"] + 9000}
    record["attempts"] = [{**first, "outcome": "failed"}, second]
    again = [{**line, "attempt": 2, "time": line["time"] + 9000} for line in lines[4:]]
    rolled_back = {**again[1], "step": 90, "time": again[0]["time"] - 1}
    (stage / "metrics.jsonl").write_text("\n".join(map(json.dumps, [*lines[:6], rolled_back, *again])))
    (stage / "status.json").write_text(json.dumps(record))
    assert seconds(forecast(launcher, *LONG)) == pytest.approx(20 + 1000 * 0.5 + 10)


def test_a_stage_that_does_not_train_takes_the_time_of_one_with_its_settings_and_files(launcher):
    data = launcher.write("text.txt", "some text\n")
    preparing = ("stages=[data_preparation]", f"data_preparation.data.train_dir={data}")
    finish(launcher.dry_run(*preparing) / "data_preparation", steps=0, start=80, end=10)
    assert seconds(forecast(launcher, *preparing, "data_preparation.run.name=other")) == pytest.approx(90)
    data.write_text("much more text\n" * 100)
    assert forecast(launcher, *preparing).hours is None


def test_damaged_and_old_runs_are_passed_over(launcher):
    good = launcher.dry_run(*SHORT)
    finish(good / "training")
    record, lines = (good / "run.json").read_text(), (good / "training/metrics.jsonl").read_text()
    old = json.loads(record)
    del old["stages"][0]["forecast"]
    damage = [
        ("run.json", json.dumps(old)),
        ("run.json", record[:-50]),
        ("run.json", record.replace('"cost": ', '"cost": -')),
        ("training/status.json", "[]"),
        ("training/status.json", '{"attempts": [{"number": 1, "started": "early"}]}'),
        ("training/metrics.jsonl", "\0\xff{\n3\n"),
        ("training/metrics.jsonl", lines.replace('"time": ', '"time": NaN, "was": ')),
        ("training/metrics.jsonl", lines.replace('"time": ', '"time": -')),
        ("training/metrics.jsonl", None),
    ]
    for number, (name, text) in enumerate(damage):
        copy = shutil.copytree(good, launcher.results / f"damaged-{number}")
        (copy / name).unlink()
        os.mkfifo(copy / name) if text is None else (copy / name).write_text(text)
    launcher.write("results/a-file", "")
    found = forecast(launcher, *LONG)
    assert (seconds(found), found.basis[1]) == (pytest.approx(530), f"Speed: measured in {good.name}.")


@pytest.mark.slow
def test_a_real_run_gives_the_next_its_time_and_its_steps(launcher):
    data = launcher.write("data.jsonl", questions(200))
    own = (CPU, f"recipes.model.data.train_dir={data}", "recipes.model.data.val_share=0")
    run = launcher.launch(*own, "recipes.trainer.max_steps=12", "recipes.trainer.log_every_n_steps=2")
    (attempt,) = json.loads((run / "training/status.json").read_text())["attempts"]

    again = fit(launcher, *own, "recipes.trainer.max_steps=12", "prices.local=2")
    by_epochs = fit(launcher, *own, "recipes.trainer.max_steps=null", "recipes.trainer.max_epochs=4")

    # This holds on a machine of any speed: the parts into which the run was split add up to it again.
    assert 3600 * again["hours"] == pytest.approx(attempt["ended"] - attempt["started"], rel=1e-3)
    assert run.name in again["basis"]
    assert by_epochs["steps"] == 100
