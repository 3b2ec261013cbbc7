"""A graph becomes a pipeline's steps. The service is moto, with botocore's Stubber for the steps' states."""

import json

import pytest

from launcher import api
from launcher.runs.run import Run
from launcher.verbs import control, launching
from tests.clusters.sagemaker.test_service import answering, execution, job, step
from tests.support.gated_stages import gated_stages, states_of
from tests.support.sagemaker import ACCOUNT, THIS_PYTHON, client, run_job, sent_requests

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("moto")]


def submitted(launcher, *overrides):
    return control.submit(Run.open(launcher.dry_run(*ACCOUNT, *THIS_PYTHON, *overrides)))


def held_edges(run):
    """Returns what each step waits for in the pipeline that the service holds, which is the one in the folder."""
    (arn,) = set(run.job_ids().values())
    held = client("sagemaker").describe_pipeline_definition_for_execution(PipelineExecutionArn=arn)
    definition = json.loads(held["PipelineDefinition"])
    assert definition == json.loads((run.folder / "pipeline.json").read_text())
    return {each["Name"]: each.get("DependsOn", []) for each in definition["Steps"]}


def test_steps_wait_only_for_their_own_and_a_failure_skips_only_those_behind_it(launcher):
    run = submitted(
        launcher, *gated_stages(launcher, a="", b="", c="a", d="b", e="a,c,d"), "dependency=afterok"
    )
    assert held_edges(run) == {"a": [], "b": [], "c": ["a"], "d": ["b"], "e": ["c", "d"]}
    steps = {"PipelineExecutionSteps": [step("a", "Failed"), step("b", "Executing")]}
    with answering(
        "sagemaker",
        execution("Executing"),
        ("list_pipeline_execution_steps", steps),
        ("describe_training_job", job("Failed", "Failed")),
        ("describe_training_job", job("InProgress", "Training")),
    ):
        assert states_of(run.folder) == "failed running skipped pending skipped"


def test_the_chain_closes_over_a_reused_stage_and_fetch_brings_its_files(launcher):
    script = launcher.script(
        "import os; open(os.environ['LAUNCHER_OUTPUT_DIR'] + '/made', 'w').write('it')", "custom"
    )
    first = submitted(launcher, "stages=[custom@a,custom@b,custom@c]", *script, "b.run.reusable=true")
    run_job(sent_requests(first.folder)["b"], launcher)
    written = launching.write(launching.draft_rerun(first, ["dry_run=true"]), [])
    run = control.submit(written.target)
    assert held_edges(run) == {"a": [], "c": [{"Step": "a", "Trigger": "Any"}]}
    assert not (run.folder / "b/request.json").exists()
    api.fetch(run)
    assert (run.folder / "b/output/made").read_text() == "it"
    assert api.status(run).stages[1].reused_from == str(first.folder)


def test_a_stage_cannot_take_the_name_of_a_folder_in_s3(launcher):
    assert "another name" in launcher.refused(*ACCOUNT, *gated_stages(launcher, data="", b=""))
