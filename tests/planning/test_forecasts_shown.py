"""The plan, `fit`, a sweep and run.json show the forecast."""

import json
import re
import runpy

import pytest

from launcher.cli.main import main
from launcher.runs.run import Run
from tests.support.driver import ROOT
from tests.support.forecasts import fit, forecast, printed
from validations import speed
from validations.forecast import total_of

LLAMA = ("recipes=llama3/8b_finetune", "cluster=slurm", "instance_type=p5.48xlarge")
STEPS = "recipes.trainer.max_steps=20000"
WITH_EXPORT = ("stages=[training,export]", "export=generic/huggingface")


def test_the_range_for_llama_holds_the_speed_that_torchtitan_published(launcher):
    shape = ("recipes.model.max_context_width=8192", "recipes.model.tokens_per_step=131072")
    found = fit(launcher, *LLAMA, STEPS, *shape)
    low, high = found["hours_range"]
    assert low < 20000 * 131072 / (8 * 6667) / 3600 < high < 2 * low
    assert (found["steps"], found["dollars"]) == (20000, pytest.approx(55.04 * found["hours"]))
    assert re.search(r"FLOPs at \d+% .* of the H100's 989 TFLOP/s", found["basis"])


def test_the_products_utilisation_is_the_one_fitted_to_published_runs():
    benchmark = runpy.run_path(str(ROOT / "benchmarks/forecast.py"))
    runs = benchmark["published_runs"]()
    assert vars(speed.PUBLISHED) == pytest.approx(vars(benchmark["fitted"](runs)), abs=1e-3)
    assert sum(run.is_held_by(without) for run, without in benchmark["left_out"](runs)) >= 0.8 * len(runs)


def test_fit_ranks_what_fits_by_hours_and_by_dollars(launcher):
    found = fit(launcher, *LLAMA, STEPS, "prices.p4d.24xlarge=1")
    for figure in ("hours", "dollars"):
        values = [option[figure] for option in found[f"by_{figure}"]]
        assert len(values) > 3
        assert values == sorted(values)
    assert found["by_hours"][0]["instance_type"] == "p6-b200.48xlarge"
    cheapest = found["by_dollars"][0]
    assert cheapest["instance_type"] == "p4d.24xlarge"
    pasted = forecast(launcher, *LLAMA, STEPS, "prices.p4d.24xlarge=1", *cheapest["overrides"])
    assert pasted.dollars.middle == pytest.approx(cheapest["dollars"])


def test_fit_ranks_by_the_token_where_the_steps_are_unknown(launcher):
    text = printed(launcher, "fit", *LLAMA)
    assert re.search(r"ranked for a billion tokens:\n.*\n1 x p6-b200.48xlarge +1 +[\d.]+ hours", text)
    assert re.search(r"training +unknown +unknown; a step takes .* seconds .* unknown\n", text)


def test_a_total_says_what_it_lacks_and_the_record_keeps_each_forecast(launcher):
    text = printed(launcher, *LLAMA, STEPS, *WITH_EXPORT, "dry_run=true")
    assert re.search(r"\nexport +- +unknown +unknown\n", text)
    assert re.search(r"\ntotal +20,000 +[\d.]+ hours \(.*\) \+ unknown +\$\d+ \(.*\) \+ unknown\n", text)
    stages = Run.open(next(launcher.results.iterdir())).record.stages
    total = total_of(stages)
    assert (total.hours, total.without_hours) == (stages[0].forecast.hours, ("export",))
    shown = fit(launcher, *LLAMA, STEPS, *WITH_EXPORT)["total"]
    assert (shown["hours"], shown["without_dollars"]) == (total.hours.middle, ["export"])


def test_a_sweep_shows_its_total(launcher):
    text = printed(launcher, "-m", *LLAMA, "recipes.trainer.max_steps=10000,20000,30000", "dry_run=true")
    records = [json.loads(file.read_text()) for file in launcher.results.glob("*/run.json")]
    dollars = sum(record["stages"][0]["forecast"]["dollars"]["middle"] for record in records)
    assert re.search(rf"the sweep +60,000 +[\d.]+ hours .* \${dollars:.0f} ", text)


def test_the_plan_says_when_the_time_limit_means_several_allocations(launcher):
    free, limited = (
        forecast(launcher, *LLAMA, STEPS, f"recipes.run.time_limit={limit}") for limit in ("9h", "1h")
    )
    assert 2.5 < free.hours.middle < 3.3
    assert (free.allocations, limited.allocations) == (1, 4)
    assert "Time limit" not in " ".join(free.basis)
    assert re.search(r"1h means 4 allocations .* by itself", limited.basis[-1])
    assert limited.hours.middle > free.hours.middle
    on_pods = forecast(launcher, LLAMA[0], LLAMA[2], "cluster=k8s", STEPS, "recipes.run.time_limit=1h")
    assert "`resume` goes on" in on_pods.basis[-1]


def test_hardware_without_a_peak_has_no_hours(launcher):
    found = fit(launcher, "recipes=llama3/8b_lora_trn1", STEPS)
    assert (found["steps"], found["hours"], found["dollars"], found["dollars_per_hour"]) == (
        20000,
        None,
        None,
        21.5,
    )


@pytest.mark.parametrize(
    ("more", "warning"),
    [
        (["budget.dollars=100"], "is over budget.dollars=100"),
        (["budget.hours=3.5"], "may pass budget.hours=3.5"),
        (["budget.dollars=250"], None),
        (["budget.dollars=250", "-m", "recipes.model.seed=1,2"], "is over budget.dollars=250"),
    ],
)
def test_a_forecast_over_the_budget_warns(launcher, capsys, more, warning):
    flags, keys = [word for word in more if word == "-m"], [word for word in more if word != "-m"]
    assert main([*flags, *LLAMA, STEPS, *keys, "dry_run=true", f"base_results_dir={launcher.results}"]) == 0
    errors = capsys.readouterr().err
    assert warning in errors if warning else "budget" not in errors


def test_a_time_limit_that_ends_within_the_start_warns(launcher):
    (job,) = launcher.plan(*LLAMA, STEPS, "recipes.run.time_limit=2m").jobs
    assert [warning for warning in job.warnings if "2m is too short" in warning]
