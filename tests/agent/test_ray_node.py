"""`launcher=ray`: a script gets a Ray cluster of its own wherever it runs."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from launcher.agent import process_tree
from tests.support import sagemaker
from tests.support.driver import SET_UP
from tests.support.kubernetes import kubernetes_cluster
from tests.support.ray import loopback  # noqa: F401
from tests.support.testbeds import slurm_cluster
from tests.support.waiting import until

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("loopback")]

SURVEY = """
import json, os, pathlib, subprocess, sys, time
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

@ray.remote
class Surveyor:
    def look(self):
        from launcher.agent import contract
        return {"node": os.environ["NODE_RANK"], "output": os.environ[contract.OUTPUT_DIR], "raylet": os.getppid()}

ray.init(namespace=os.environ["RAY_NAMESPACE"])
actors = [
    Surveyor.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)).remote()
    for node in ray.nodes()
]
seen = {
    "actors": sorted(ray.get([actor.look.remote() for actor in actors]), key=lambda actor: actor["node"]),
    "namespace": ray.get_runtime_context().namespace,
    "gpus": ray.cluster_resources().get("GPU", 0),
    "arguments": sys.argv[1:],
    "address": os.environ["RAY_ADDRESS"],
    "folder": os.environ["RAY_TMPDIR"],
    "token_backwards": os.environ["RAY_AUTH_TOKEN"][::-1],
}
print("the token is", os.environ["RAY_AUTH_TOKEN"])
if "--without-token" in sys.argv:
    check = [sys.executable, "-m", "ray.scripts.scripts", "health-check", "--address", os.environ["RAY_ADDRESS"]]
    envs = [os.environ, {**os.environ, "RAY_AUTH_TOKEN": "another"}]
    seen["checks"] = [subprocess.run(check, env=env, capture_output=True).returncode for env in envs]
draft = pathlib.Path(os.environ["LAUNCHER_OUTPUT_DIR"], "draft")
draft.write_text(json.dumps(seen))
draft.rename(draft.with_name("seen.json"))
while "--stay" in sys.argv:
    time.sleep(1)
"""


def on_ray(launcher, text, nodes, *arguments):
    return (
        f"training_cfg.entry_script={launcher.write('code/driver.py', text)}",
        "training_cfg.launcher=ray",
        f"training_cfg.run.nodes={nodes}",
        f"training_cfg.script_args={json.dumps(arguments)}",
        "max_restarts=0",
    )


def survey_of(run):
    return json.loads((run / "training/output/seen.json").read_text())


def assert_torn_down(seen):
    assert not [actor for actor in seen["actors"] if process_tree.command_line(actor["raylet"])]
    assert not Path(seen["folder"]).exists()


def test_a_slurm_job_gets_ray_on_all_its_nodes_behind_a_token_that_is_written_nowhere(launcher):
    with slurm_cluster():
        overrides = on_ray(launcher, SURVEY, 2, "a $b", "--without-token")
        run = launcher.launch(*overrides, SET_UP, "cluster=slurm", "instance_type=h100x2")
        launcher.cli("wait", run)
    seen = survey_of(run)
    assert [actor["node"] for actor in seen["actors"]] == ["0", "1"]
    assert {actor["output"] for actor in seen["actors"]} == {str(run / "training/output")}
    assert (seen["gpus"], seen["namespace"], seen["arguments"][0]) == (4, f"{run.name}.training", "a $b")
    assert [bool(status) for status in seen["checks"]] == [False, True]
    token = seen["token_backwards"][::-1].encode()
    files = [path for top in (run, Path.home()) for path in top.rglob("*") if path.is_file()]
    assert [path for path in files if token in path.read_bytes()] == []
    assert "the token is ***" in (run / "training/logs/node-0.log").read_text()
    assert "set up node 1" in (run / "training/logs/node-1.log").read_text()
    assert_torn_down(seen)


@pytest.mark.campaign
def test_sagemakers_hosts_get_ray(launcher):
    with sagemaker.moto_service():
        run = launcher.launch(*on_ray(launcher, SURVEY, 2), *sagemaker.ACCOUNT, *sagemaker.THIS_PYTHON)
        job = sagemaker.run_job(sagemaker.sent_requests(run)["training"], launcher)
        launcher.cli("fetch", run)
    seen = survey_of(run)
    assert [actor["node"] for actor in seen["actors"]] == ["0", "1"]
    assert not job.path(0, seen["folder"]).exists()
    assert_torn_down(seen)


# Each pod takes its address along into this module's loopback-only network, where its program then runs.
LEAVES_THE_PODS_NETWORK = """
if [[ ! $MOVED ]]; then
    own=$(hostname -i) && MASTER_ADDR=$(getent hosts "$MASTER_ADDR" | cut -d ' ' -f 1)
    nsenter --net=/loopback ip address add "$own/32" dev lo
    MOVED=1 exec nsenter --net=/loopback bash "$LAUNCHER_STAGE_DIR/run.sh"
fi
"""


@pytest.mark.campaign
def test_pods_get_ray(launcher):
    network = launcher.write("network", "")
    rights = {"privileged": True, "allowPrivilegeEscalation": True}
    config = {
        "pre_script": LEAVES_THE_PODS_NETWORK,
        "container_mounts": [f"{network}:/loopback"],
        "cluster": {
            "run_as_user": 0,
            "pod_patch": {"containers": [{"name": "main", "securityContext": rights}]},
        },
    }
    launcher.write("configs/moved/pods.yaml", "# @package _global_\n" + json.dumps(config))
    moved = ("--config-dir=configs", "+moved=pods")
    subprocess.run(["mount", "--bind", "/proc/thread-self/ns/net", network], check=True)
    try:
        with kubernetes_cluster() as k8s:
            run = launcher.launch(*moved, *on_ray(launcher, SURVEY, 2), *k8s.lax_overrides())
            launcher.cli("wait", run)
            launcher.cli("fetch", run)
    finally:
        subprocess.run(["umount", network], check=True)
    seen = survey_of(run)
    assert [actor["node"] for actor in seen["actors"]] == ["0", "1"]
    assert seen["address"].startswith("10.244.")


@pytest.mark.campaign
def test_two_runs_share_a_machine_and_a_failure_on_either_side_ends_only_its_own(launcher):
    first = launcher.start(*on_ray(launcher, SURVEY, 2, "--stay"))
    until(lambda: first.poll() is not None or any(launcher.results.glob("*/training/output/seen.json")))
    [run] = launcher.results.iterdir()

    failed = launcher.launch(*on_ray(launcher, SURVEY + "raise KeyError('mine')", 1), expect=1)
    assert launcher.stages(failed)["training"]["reason"] == "KeyError: 'mine'"
    assert_torn_down(survey_of(failed))
    assert launcher.status(run)["state"] == "running"

    os.kill(survey_of(run)["actors"][1]["raylet"], signal.SIGKILL)
    assert first.wait() == 1
    assert launcher.stages(run)["training"]["reason"].startswith("node 1: Ray has died")
    assert_torn_down(survey_of(run))
