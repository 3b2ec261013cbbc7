import pytest

from launcher import api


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
