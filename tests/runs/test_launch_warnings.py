import json

import pytest

from launcher.agent import records


def warnings_in(run, stage):
    return records.remarks(run / stage)["warnings"]


def test_a_warning_is_kept_with_the_stage_that_it_concerns(launcher):
    run = launcher.dry_run("stages=[training,custom]", *launcher.script("print(", "custom"))
    assert warnings_in(run, "training") == []
    assert ["is not valid Python" in line for line in warnings_in(run, "custom")] == [True]


@pytest.mark.slow
def test_each_point_of_a_sweep_keeps_its_own_warnings(launcher):
    scripts = f"{launcher.write('a/good.py', '')},{launcher.write('b/bad.py', 'print(')}"
    done = launcher.cli("-m", f"training_cfg.entry_script={scripts}", "dry_run=true", "json=true")
    runs = [launcher.results / json.loads(line)["run_id"] for line in done.stdout.splitlines()]
    assert [len(warnings_in(run, "training")) for run in runs] == [0, 1]


@pytest.mark.slow
def test_a_resume_renews_the_warnings_of_the_launch_and_keeps_those_of_the_job(launcher):
    run = launcher.launch(*launcher.script("print("), "max_restarts=0", expect=1)
    records.add_warning(run / "training", "from the job")
    assert len(warnings_in(run, "training")) == 2
    launcher.cli("resume", run, "--no-submit", launcher.script("print()")[0])
    assert warnings_in(run, "training") == ["from the job"]
