"""`pipeline=tiny_all`: every supervised stage in one offline chain."""

import json

import pytest


def assert_all_done(launcher, run):
    stages = launcher.status(run)["stages"]
    assert [(stage["state"], stage["attempts"]) for stage in stages] == [("succeeded", 1)] * 11
    assert json.loads((run / "evaluation/output/results.json").read_text())["metrics"]
    assert any((run / "export/output").rglob("*.onnx"))


def test_each_stage_takes_its_input_with_no_path_typed(launcher):
    taken = {job.name: {i.stage for i in job.inputs} for job in launcher.plan("pipeline=tiny_all").jobs}
    assert taken["data_preparation"] == {"quality_filtering"}
    assert "fine_tuning" in taken["ia3_learning"]
    assert taken["conversion"] == {"peft", "fine_tuning"}
    assert "conversion" in taken["evaluation"] & taken["export"]


@pytest.mark.cluster
def test_it_runs_on_slurm(launcher, slurm):
    run = launcher.launch("pipeline=tiny_all", "cluster=slurm")
    launcher.cli("wait", run)
    assert_all_done(launcher, run)


@pytest.mark.slow
@pytest.mark.campaign
def test_it_runs_on_this_machine(launcher):
    assert_all_done(launcher, launcher.launch("pipeline=tiny_all"))
