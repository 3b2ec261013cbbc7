"""`resume` on a real Ray node whose results folder is not the submitting machine's."""

import pytest

from launcher import api
from tests.support.faults import submitted
from tests.support.ray import ray_testbed

pytestmark = pytest.mark.cluster

FAILS_UNTIL_ASKED = """
import os, pathlib
pathlib.Path(os.environ["LAUNCHER_OUTPUT_DIR"], os.environ["LAUNCHER_ATTEMPT"]).touch()
os.environ["WANTED"]
"""


def test_a_failed_stage_runs_again_in_a_new_job_with_its_history(launcher, monkeypatch):
    with ray_testbed() as testbed:
        monkeypatch.setenv("RAY_AUTH_TOKEN", testbed.token)
        testbed.add_node()
        where = "cluster=ray", f"cluster.results_dir={launcher.folder}/remote", "max_restarts=0"
        first = "data_preparation.run.workers=1", "data_preparation=generic/tiny"
        chain = "stages=[data_preparation,custom]", *first, *launcher.script(FAILS_UNTIL_ASKED, "custom")
        with submitted(launcher, *where, *chain) as (run, _):
            before = api.wait(run).stages
            after = api.wait(api.resume(run, "env_vars.WANTED=1")).stages
    assert [stage.state for stage in before] == ["succeeded", "failed"]
    assert [(stage.state, stage.attempts) for stage in after] == [("succeeded", 1), ("succeeded", 2)]
    assert [stage.job_id for stage in after] == [before[0].job_id, f"{before[1].job_id}-2"]
    assert sorted(path.name for path in launcher.folder.glob("remote/*/custom/output/*")) == ["1", "2"]
