"""`report`, on real runs of small scripts, and the page in a real browser."""

import json
import math
from pathlib import Path

import pytest

from launcher.agent import records
from launcher.agent.events import add_event
from launcher.cli.main import main
from launcher.runs.sweep import Sweep
from tests.support.browser import chromium
from tests.support.waiting import until

MARKUP = "</script><img src=x onerror=alert(1)><b>bold &amp; %{y} 日本語"
SECRET = "a-secret-of-this-test"

CRASHES_TWICE = f"""
import json, os, sys
attempt = int(os.environ["LAUNCHER_ATTEMPT"])
with open(os.environ["LAUNCHER_METRICS_FILE"], "a") as file:
    for step in range(1, 5 * attempt + 1):
        loss = float("nan") if step == 3 else 1 / step
        awkward = {{{MARKUP!r}: 1, "eval_" + {MARKUP!r}: 2}}
        print(json.dumps(dict(step=step, loss=loss, reward=step) | awkward), file=file)
sys.exit("gave up on " + {MARKUP!r} + " with " + os.environ["MY_TOKEN"])
"""

WAITS = """
import os, time
with open(os.environ["LAUNCHER_METRICS_FILE"], "a") as file:
    file.write('{"step": 1, "loss": 3}\\n{"step": 2, "loss": 2.5}\\n{"step": 3, "lo')
time.sleep(900)
"""


def report(capsys, run, *more):
    assert main(["report", str(run), "--json", *more]) == 0
    return Path(json.loads(capsys.readouterr().out)["report"])


@pytest.fixture(scope="module")
def failed(shared_launcher):
    overrides = f"training_cfg.run.name={MARKUP}", f"env_vars.MY_TOKEN={SECRET}", "max_restarts=1"
    return shared_launcher.launch(*shared_launcher.script(CRASHES_TWICE), *overrides, expect=1)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as started:
        yield started


def plotted(browser, title):
    """The traces that Plotly has drawn in the chart of this title."""
    figures = "[...document.querySelectorAll('figure')]"
    plot = f"{figures}.find(e => e.querySelector('span').textContent == {json.dumps(title)}).querySelector('.plot')"
    return until(lambda: browser.value(f"{plot}.querySelector('.scatterlayer .trace') && {plot}.data"))


def test_the_page_has_the_error_and_neither_the_secret_nor_markup(failed, capsys):
    file = report(capsys, failed)
    page = file.read_text()
    assert file == failed / "report.html"
    assert "gave up on &lt;/script&gt;" in page
    assert "It was not tried again" in page
    assert SECRET not in page
    assert "<img src=x" not in page


def test_a_place_that_cannot_be_written_is_refused(failed, tmp_path, capsys):
    for place in (tmp_path, tmp_path / "missing/report.html"):
        assert main(["report", str(failed), "--output", str(place)]) == 2
        assert str(place) in capsys.readouterr().err


def test_a_remote_run_says_to_fetch_until_its_files_are_here(launcher, capsys):
    run = launcher.dry_run("cluster=sm_jobs")
    records.write_record(run / "training", {"state": "succeeded", "metrics": {"loss": 1.25}, "attempts": []})
    page = report(capsys, run).read_text()
    assert "recipe-launcher fetch" in page
    assert '<td class="number">1.25</td>' in page
    (run / "training/metrics.jsonl").write_text('{"step": 1, "loss": 1.25}\n')
    assert "recipe-launcher fetch" not in report(capsys, run).read_text()


def test_a_sweep_shows_why_its_shared_stage_failed(launcher, capsys):
    overrides = "pipeline=tiny", "recipes.model.optim.lr=1e-3,1e-2", f"base_results_dir={launcher.results}"
    assert main(["-m", *overrides, "dry_run=true"]) == 0
    capsys.readouterr()
    sweep = Sweep.open(next(launcher.results.glob("*/sweep.json")).parent)
    failure = {"state": "failed", "last_lines": ["no such corpus"], "attempts": []}
    records.write_record(sweep.shared.folder / "data_preparation", failure)
    page = report(capsys, sweep.folder).read_text()
    assert "no such corpus" in page
    assert 'data-label="recipes.model.optim.lr=1e-2"' in page


@pytest.mark.slow
def test_a_browser_draws_the_curves_offline_and_shows_text_as_text(failed, browser, capsys):
    add_event(failed / "training", "out_of_memory", MARKUP, step=5)
    browser.open(report(capsys, failed))
    assert plotted(browser, "loss")[0]["y"][:4] == [1, 0.5, None, 0.25]
    assert set(until(lambda: browser.each(".annotation-text"))) == {"out of memory"}
    assert browser.each(".event") == [MARKUP]
    assert plotted(browser, "reward")[0]["x"] == list(range(1, 11))
    plotted(browser, MARKUP)
    assert until(lambda: browser.each(".legendtext")) == [MARKUP, f"eval_{MARKUP}"]
    assert browser.each("h1 bdi") == [MARKUP]
    assert f"gave up on {MARKUP} with ***" in browser.each(".error")[0]
    assert MARKUP in browser.each("#config details pre")[0]
    assert browser.each("#attempts .state") == ["failed", "failed"]
    assert (browser.each("img, b"), browser.complaints()) == ([], [])


@pytest.mark.slow
def test_it_works_during_a_run_and_shows_an_evaluation(launcher, browser, capsys):
    scripts = *launcher.script(WAITS, "custom"), "custom.makes=model", "evaluation=generic/tiny"
    run = launcher.dry_run("stages=[custom,evaluation]", *scripts)
    launcher.start("submit", run)
    until(lambda: records.latest_metrics(run / "custom"))
    browser.open(report(capsys, run))
    launcher.cli("cancel", run)
    assert browser.each("#chain .state") == ["running", "pending"]
    assert plotted(browser, "loss")[0]["y"] == [3, 2.5]

    results = {
        "format": 1,
        "model": "m",
        "data": [MARKUP],
        "limit": None,
        "metrics": {"acc": 0.5, "ppl": None},
    }
    results["base"] = {"model": "untrained", "metrics": {"acc": 0.25}}
    launcher.write(run / "evaluation/output/results.json", json.dumps(results))
    browser.open(report(capsys, run))
    assert browser.each("#stage-evaluation .results tbody :is(th, td)") == [
        "acc",
        "0.5",
        "0.25",
        "ppl",
        "not finite",
        "–",
    ]
    assert browser.each("#stage-evaluation dd") == ["m", MARKUP, "untrained"]


@pytest.mark.slow
def test_a_sweep_of_1000_points_is_overlaid_sorted_and_filtered(launcher, browser, capsys):
    launcher.cli(
        "-m", *launcher.script(""), "env_vars.N=range(0,500)", f"env_vars.T=a,'{MARKUP}'", "dry_run=true"
    )
    (folder,) = (file.parent for file in launcher.results.glob("*/sweep.json"))
    # Running 1,000 jobs would take minutes, so what they would leave is written here.
    for point in Sweep.open(folder).points:
        n, stage = int(point.overrides["env_vars.N"]), point.run.folder / "training"
        floor = math.nan if n == 7 else abs(n - 123) / 100 + (point.overrides["env_vars.T"] == "a") / 1000
        lines = (json.dumps({"step": step, "loss": floor + 10 / step}) + "\n" for step in range(1, 61))
        (stage / "metrics.jsonl").write_text("".join(lines))
        records.write_record(stage, {"state": "succeeded", "attempts": []})
    browser.open(report(capsys, folder))

    def shown(column):
        return browser.each(f"#points tbody tr:not([hidden]) > :nth-child({column})")

    def click(column):
        browser.each(f"#points thead th:nth-child({column})", "e.click()")

    assert (len(shown(3)), shown(3)[:2], shown(3)[-1], shown(4)[0]) == (
        1000,
        ["123", "123"],
        "7",
        f"'{MARKUP}'",
    )
    rest, *coloured = plotted(browser, "training: loss")
    assert (rest["x"].count(None), len(coloured)) == (992, 8)
    assert coloured[-1]["y"][-1] == pytest.approx(10 / 60, abs=1e-5)
    click(5)
    assert (shown(3)[0], shown(5)[-1]) == ("499", "not finite")
    click(3)
    assert shown(3)[:24:2] == [str(n) for n in range(12)]
    browser.each("#points input", "(e.value = 'n=42 t=a', e.dispatchEvent(new Event('input')))")
    assert shown(3) == ["42", *map(str, range(420, 430))]
    until(lambda: plotted(browser, "training: loss")[0]["x"].count(None) == 3)
    assert (browser.each("img, b"), browser.complaints()) == ([], [])


@pytest.mark.slow
def test_several_runs_are_overlaid_and_the_best_comes_first(launcher, browser, capsys):
    runs = [launcher.dry_run(*launcher.script(""), f"env_vars.T='{text}'") for text in (MARKUP, "plain")]
    for run, last in zip(runs, (2, 1), strict=True):
        lines = ({"step": 1, "eval_loss": 3}, {"step": 2, "eval_loss": last})
        (run / "training/metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        records.write_record(run / "training", {"state": "succeeded", "attempts": []})
    browser.open(report(capsys, runs[0], str(runs[1])))
    _, worse, better = plotted(browser, "training: eval_loss")
    assert (worse["y"], better["y"], better["name"]) == ([3, 2], [3, 1], f"{runs[1].name} env_vars.T=plain")
    assert browser.each("#points tbody :nth-child(3)") == ["plain", MARKUP]
    assert (browser.each("img, b"), browser.complaints()) == ([], [])
