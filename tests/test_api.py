import importlib
import re

import pytest

from launcher import api
from tests.support.driver import ROOT

PAGE = ROOT / "docs/python.md"


@pytest.fixture(autouse=True)
def in_scratch_folder(launcher, monkeypatch):
    monkeypatch.chdir(launcher.folder)


def test_a_dry_run_can_be_found_submitted_and_waited_for(launcher):
    launcher.write("mine/cluster/lab.yaml", "cluster_type: local")
    overrides = *launcher.script("raise SystemExit('no luck')"), "max_restarts=0", "cluster=lab"
    run = api.dry_run(*overrides, config_dirs=["mine"])
    assert not api.status(run).submitted
    ended = api.wait(api.submit(api.find("script")))
    assert (ended.state, ended.stages[0].last_lines[-1]) == (api.State.FAILED, "no luck")
    assert f"--config-dir={launcher.folder}/mine" in (run.folder / "launcher_cmd.log").read_text()


def test_a_launch_returns_at_once_and_can_be_cancelled(launcher):
    run = api.launch(*launcher.script("import time; time.sleep(900)"))
    try:
        with pytest.raises(TimeoutError):
            api.wait(run, timeout=0)
    finally:
        assert api.cancel(run).state is api.State.CANCELLED


def test_a_mistake_raises_with_its_faults_and_writes_nothing(launcher):
    with pytest.raises(api.ConfigError) as refusal:
        api.launch("recipes.trainer.num_nodez=2")
    assert [fault.key for fault in refusal.value.faults] == ["recipes.trainer.num_nodez"]
    assert not launcher.results.exists()


def test_every_verb_acts_on_a_sweep(launcher):
    script = launcher.script("import sys; print('point', sys.argv[1]); sys.exit(sys.argv[1] == 'bad')")
    overrides = *script, "training_cfg.script_args=good,bad", "max_restarts=0", "sweep.max_parallel=2"
    sweep = api.launch_sweep(*overrides, "dry_run=true")
    assert api.find_sweep("script") == api.find_sweep(sweep.folder) == sweep
    assert [point.overrides for point in sweep.points] == [
        {"training_cfg.script_args": value} for value in ("good", "bad")
    ]
    assert (sweep.folder / "launcher_cmd.log").read_text().startswith("recipe-launcher -m ")
    assert not any(point.submitted for point in api.status(sweep).points)
    with pytest.raises(api.UsageError, match=r"2 runs of .* have not been submitted"):
        api.wait(sweep)

    ended = api.wait(api.submit(sweep))
    assert (ended.state, [point.state for point in ended.points]) == ("failed", ["succeeded", "failed"])
    printed = [(entry.run.folder, entry.line) for entry in api.logs(sweep) if entry.line.startswith("point")]
    assert printed == [(sweep.runs[0].folder, "point good"), (sweep.runs[1].folder, "point bad")]
    assert api.fetch(sweep) == {run.folder: ["training"] for run in sweep.runs}
    assert api.report(sweep) == sweep.folder / "report.html"
    assert api.cancel(sweep) == ended
    with pytest.raises(api.UsageError, match="has a stage evaluation"):
        api.logs(sweep, "evaluation")
    api.resume(sweep)
    assert [point.stages[0].attempts for point in api.wait(sweep).points] == [1, 2]


def test_a_launched_sweep_can_be_cancelled(launcher):
    script = launcher.script("import time; time.sleep(900)")
    sweep = api.launch_sweep(*script, "env_vars.N=1,2", "sweep.max_parallel=2")
    try:
        with pytest.raises(TimeoutError):
            api.wait(sweep, timeout=0)
    finally:
        assert [point.state for point in api.cancel(sweep, now=True).points] == ["cancelled"] * 2


def test_a_sweep_with_a_mistake_writes_nothing_and_is_not_found(launcher):
    with pytest.raises(api.UsageError, match="num_nodes=0"):
        api.launch_sweep("recipes.trainer.num_nodes=1,0")
    with pytest.raises(api.UsageError, match="neither a sweep's folder"):
        api.find_sweep("tiny")
    assert not launcher.results.exists()


def documented_names():
    """Returns the names in the first column of the page's tables, by the module in the heading above them."""
    sections = re.findall(r"(?ms)^### `([\w.]+)`$(.*?)(?=^#|\Z)", PAGE.read_text())
    return {module: re.findall(r"(?m)^\| `(\w+)", text) for module, text in sections}


def test_the_reference_page_covers_the_api_and_has_no_table_without_a_module():
    names = documented_names()
    assert sorted(names["launcher.api"]) == sorted(api.__all__)
    assert sum(map(len, names.values())) == len(re.findall(r"(?m)^\| `", PAGE.read_text()))


@pytest.mark.parametrize(
    "module",
    [
        pytest.param(name, marks=[pytest.mark.slow] if "workloads" in name else [])
        for name in documented_names()
    ],
)
def test_every_documented_name_imports_from_its_module(module):
    imported = importlib.import_module(module)
    assert [name for name in documented_names()[module] if not hasattr(imported, name)] == []
