"""`sweep.samples`: the draws, and the points that are written from them."""

import shlex
from statistics import median

import pytest
import yaml

from launcher.config.compose import Collection
from launcher.config.grid import Grid, space_of
from launcher.runs.sweep import Sweep
from tests.support.local_verbs import verb
from tests.support.sweeps import written_sweep
from validations.errors import UsageError

LR = "recipes.model.optim.lr=tag(log,interval(1e-5,1e-2))"


def drawn(*arguments, count, seed=0):
    grid = Grid.drawn([space_of(argument, Collection()) for argument in arguments], count, seed)
    return list(zip(*([override.text for override in point] for point in grid.points()), strict=True))


def test_each_kind_of_sweep_is_drawn_over_its_whole_width():
    arguments = LR, "a=interval(0.999,0.9991)", "b=int(interval(1,4))", "c=range(0,1,0.25)", "d=x,1.10,'y,z'"
    rates, narrow, whole, stepped, chosen, sizes = drawn(
        *arguments, "e=tag(log,int(interval(1,1000)))", count=600
    )
    assert 1e-5 <= min(map(float, rates)) < 1.2e-5 < 8e-3 < max(map(float, rates)) < 1e-2
    assert 2e-4 < median(map(float, rates)) < 5e-4
    assert len(set(narrow)) > 590
    assert all(0.999 <= float(text) < 0.9991 for text in narrow)
    assert (set(whole), set(stepped)) == ({"1", "2", "3"}, {"0.0", "0.25", "0.5", "0.75"})
    assert set(chosen) == {"x", "1.10", "'y,z'"}
    assert 20 < median(map(int, sizes)) < 50


def test_the_seed_alone_decides_and_no_point_comes_twice():
    (rates,) = drawn(LR, count=4)
    assert drawn("n=range(0,1000000000000)", LR, count=8)[1][:4] == rates != drawn(LR, count=4, seed=1)[0]
    assert drawn("a=shuffle(1,2,3,4,5,6)", count=6) == drawn("a=1,2,3,4,5,6", count=6)
    assert sorted(drawn("a=range(0,6)", count=6)[0]) == list("012345")


def test_a_file_may_ask_for_samples_and_a_points_own_command_repeats_it(launcher):
    launcher.write("mine/search.yaml", "sweep: {samples: 3, seed: 7}\n")
    steps = "recipes.trainer.max_steps=int(interval(10,99))"
    verb(launcher.folder, "-m", "--config-path", "mine", "--config-name", "search", LR, steps, "--dry-run")
    sweep = Sweep.open(next(launcher.results.glob("*/sweep.json")).parent)
    assert [point.overrides[LR.partition("=")[0]] for point in sweep.points] == [
        *drawn(LR, count=3, seed=7)[0]
    ]
    point = sweep.points[2]
    saved = yaml.safe_load((point.run.folder / "config.yaml").read_text())["recipes"]
    values = saved["model"]["optim"]["lr"], saved["trainer"]["max_steps"]
    assert list(map(repr, values)) == list(point.overrides.values())
    command = shlex.split((point.run.folder / "launcher_cmd.log").read_text())
    verb(launcher.folder, *command[1:], "base_results_dir=again")
    assert yaml.safe_load(next(launcher.folder.glob("again/*/config.yaml")).read_text())["recipes"] == saved


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([LR], "sweep.samples=N"),
        ([LR, "sweep.samples=0"], "sweep.samples"),
        ([LR, "sweep.samples=10001"], "10,000 at most"),
        ([LR, "sweep.samples=2", "sweep.seed=1,2"], "one value for the whole sweep"),
        (["env_vars.A=1,2", "sweep.samples=3"], "more than the 2 different points"),
        (["env_vars.A=tag(log,interval(0,1))", "sweep.samples=2"], "start above 0"),
        (["env_vars.A=tag(lg,interval(1,2))", "sweep.samples=2"], "unknown tag lg"),
        (["env_vars.A=tag(log,range(1,9))", "sweep.samples=2"], "only an interval"),
        (["env_vars.A=interval(2,1)", "sweep.samples=2"], "the lower first"),
        (["env_vars.A=interval(1,inf)", "sweep.samples=2"], "no end"),
        (["env_vars.A=interval(1)", "sweep.samples=2"], "is not a sweep"),
        (["env_vars.MY_TOKEN=interval(1,2)", "sweep.samples=2"], "one value for the whole sweep"),
    ],
)
def test_what_cannot_be_drawn_is_refused(launcher, overrides, message):
    with pytest.raises(UsageError, match=message):
        written_sweep(launcher, *overrides)
    assert not launcher.results.exists()
