import pytest

from tests.support.forecasts import forecast

LORA = ("recipes=llama3/8b_lora", "recipes.trainer.max_steps=100")
P5 = "instance_type=p5.48xlarge"
QUARTER = (P5, "recipes.trainer.devices=2")


@pytest.mark.parametrize(
    ("overrides", "price", "words"),
    [
        (("cluster=slurm", P5), 55.04, "us-east-1 on 2026-07-20"),
        (("cluster=slurm", P5, "prices.p5.48xlarge=30"), 30, "from prices.p5.48xlarge"),
        (("cluster=slurm", *QUARTER), 13.76, "2 of 8 devices"),
        (("cluster=k8s", *QUARTER), 13.76, "2 of 8 devices"),
        (("cluster=slurm", *QUARTER, "cluster.exclusive=true"), 55.04, "$55.04"),
        (("cluster=sm_jobs", *QUARTER), 55.04, "SageMaker charges more"),
        (("cluster=sm_jobs", P5, "prices.p5.48xlarge=30", "prices.ml.p5.48xlarge=66"), 66, "prices.ml.p5"),
        (("cluster=slurm", P5, "prices.p5.48xlarge=30", "prices.ml.p5.48xlarge=66"), 30, "prices.p5"),
        (("cluster=slurm", P5, "prices.ml.p5.48xlarge=66"), 55.04, "on-demand"),
        (("cluster=slurm", "instance_type=ml.p5.48xlarge"), 55.04, "SageMaker charges more"),
        (("cluster=slurm", "instance_type=p5e.48xlarge"), None, "prices.p5e.48xlarge=DOLLARS"),
        (("cluster=slurm", "instance_type=h100x8"), None, "prices.h100x8=DOLLARS"),
        (("cluster=slurm", "instance_type=h100x8", "prices.H100x8=0"), 0, "prices.h100x8"),
    ],
)
def test_a_node_has_the_price_of_what_the_job_holds_and_the_forecast_names_it(
    launcher, overrides, price, words
):
    (job,) = launcher.plan(*LORA, *overrides).jobs
    assert job.dollars_per_hour == pytest.approx(price)
    assert words in " ".join(job.forecast.basis)
    assert (job.forecast.dollars is None) == (price is None)


def test_the_dollars_are_the_hours_of_every_node(launcher):
    found = forecast(launcher, *LORA, "cluster=slurm", P5, "recipes.trainer.num_nodes=3")
    assert vars(found.dollars) == pytest.approx({end: 3 * 55.04 * h for end, h in vars(found.hours).items()})


@pytest.mark.parametrize(
    ("overrides", "price"),
    [
        ((), None),
        (("prices.local=0.4",), 0.4),
        (("cluster=slurm", "prices.local=0.4"), None),
        (("cluster=slurm", P5, "prices.cpu=0.2"), 0.2),
        (("cluster=sm_jobs", P5, "prices.cpu=0.2", "prices.ml.m5.2xlarge=0.5"), 0.5),
    ],
)
def test_a_stage_on_cpus_costs_only_what_the_site_says(launcher, overrides, price):
    (job,) = launcher.plan("stages=[data_preparation]", "data_preparation=generic/tiny", *overrides).jobs
    assert job.dollars_per_hour == price


def test_a_site_file_gives_prices_and_the_command_line_wins(launcher, monkeypatch):
    monkeypatch.setenv("RECIPE_LAUNCHER_SITE", str(launcher.write("site.yaml", "prices: {p5.48xlarge: 20}")))
    assert launcher.plan(*LORA, "cluster=slurm", P5).jobs[0].dollars_per_hour == 20
    assert launcher.plan(*LORA, "cluster=slurm", P5, "prices.p5.48xlarge=7").jobs[0].dollars_per_hour == 7


def test_a_price_of_no_instance_type_or_of_no_amount_is_refused(launcher):
    message = launcher.refused("prices.p5.48xlarg=30")
    assert "prices.p5.48xlarg: names no instance type" in message
    assert "Did you mean p5.48xlarge?" in message
    assert "prices.h100x8" in launcher.refused("prices.h100x8=-1")
