"""Graphs of small scripts, each of which runs until the test opens its gate."""

from launcher import api
from tests.support.waiting import until

WAITS_AT_ITS_GATE = """
import json, os, pathlib, signal, sys, time
from launcher.agent import checkpoints
env, warned = os.environ, []
stage = pathlib.Path(env["LAUNCHER_STAGE_DIR"])
signal.signal(signal.SIGUSR1, lambda *_: warned.append(True))
(stage / f"began-{env['LAUNCHER_ATTEMPT']}").touch()
gate = pathlib.Path(env["GATES"], stage.name)
while not gate.exists() and not warned:
    time.sleep(0.02)
if warned:
    folder = checkpoints.folder_for(stage / "checkpoints", 1)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "work").write_text("saved")
    checkpoints.seal(folder, 1)
    pathlib.Path(env["LAUNCHER_PAUSED_FILE"]).touch()
elif gate.is_dir():
    sys.exit("told to fail")
"""


def gated_stages(launcher, **needs):
    """Returns the overrides for stages of these names, each of which needs those in its string."""
    return (
        f"stages=[{','.join(f'custom@{name}' for name in needs)}]",
        *launcher.script(WAITS_AT_ITS_GATE, "custom"),
        *(f"{name}.needs=[{earlier}]" for name, earlier in needs.items() if earlier),
        *(f"env_vars.GATES={launcher.folder}/gates", "schedule=graph", "max_restarts=0"),
    )


def let_succeed(launcher, *stages):
    for stage in stages:
        launcher.write(f"gates/{stage}", "")


def let_fail(launcher, stage):
    (launcher.folder / "gates" / stage).mkdir(parents=True)


def until_begun(run, *stages, attempt=1):
    until(lambda: all((run / stage / f"began-{attempt}").exists() for stage in stages))


def stages_of(run):
    return {stage.name: stage for stage in api.status(api.find(run)).stages}


def states_of(run):
    return " ".join(stage.state for stage in stages_of(run).values())
