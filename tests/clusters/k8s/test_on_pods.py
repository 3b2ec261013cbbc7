"""Runs on real pods. The cheap ones are all submitted at the start, and go on side by side."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from launcher import api
from launcher.bootstrap.k8s.turns import SUCCESSES
from launcher.clusters.k8s.names import PLACEHOLDER, READER, SEQUENCER
from launcher.clusters.registry import cluster_of
from launcher.runs.run import Run
from launcher.verbs import control
from tests.support import budgets, kueue, sweeps, webhook
from tests.support import remote_graphs as graphs
from tests.support.driver import SET_UP
from tests.support.faults import FAULTY_GPU, SAVES_WHEN_ASKED, Victim
from tests.support.kubernetes import CHAIN, ended, selector, stages, submit
from tests.support.waiting import until
from validations.errors import UsageError

pytestmark = pytest.mark.cluster

AWKWARD = [
    "a b",
    "it's",
    '"q"',
    "$HOME",
    "$(NNODES)",
    "$$",
    "`id`",
    "100%",
    "#x",
    "",
    "1.10",
    "007",
    "日本",
    "a\nb",
]
SECRET = "s3cret $(NNODES) 'value'"

REPORT = """
import getpass, json, os, sys
seen = {"args": sys.argv[1:], "env": {k: v for k, v in os.environ.items() if k[0] == "V" and k[1:].isdigit()}}
seen |= {"token": os.environ["MY_TOKEN"][::-1], "uid": os.getuid(), "user": getpass.getuser()}
seen |= {"home": os.access(os.environ["HOME"], os.W_OK), "cache": os.environ["HF_HOME"]}
json.dump(seen, open(os.environ["LAUNCHER_OUTPUT_DIR"] + "/seen.json", "w"))
print("the token is", os.environ["MY_TOKEN"])
"""
PATIENT = """
import os, pathlib, time
env = os.environ
pathlib.Path(env["LAUNCHER_HEARTBEAT_FILE"]).touch()
print("node", env["NODE_RANK"], "works in attempt", env["LAUNCHER_ATTEMPT"], flush=True)
pathlib.Path(env["LAUNCHER_OUTPUT_DIR"], f"began-{env['LAUNCHER_ATTEMPT']}-{env['NODE_RANK']}").touch()
while not os.path.exists(env["LAUNCHER_RUN_DIR"] + "/go"):
    if os.path.exists(env["LAUNCHER_STOP_FILE"]):
        pathlib.Path(env["LAUNCHER_PAUSED_FILE"]).touch()
        break
    time.sleep(0.3)
"""
SERVES_THE_HOOK = """
import os, pathlib, socket
output = pathlib.Path(os.environ["LAUNCHER_OUTPUT_DIR"])
with listening(output / "posts", socket.gethostbyname(socket.gethostname())) as hook:
    (output / "draft").write_text(hook.url())
    (output / "draft").rename(output / "url")
    threading.Event().wait()
"""
TWO_GPU_NODES = ("instance_type=h100x1", "training_cfg.run.nodes=2")
FAILS = "import os\nif int(os.environ['NODE_RANK']) == int(os.environ['NNODES']) - 1: raise ValueError('bad batch')"


def outputs(k8s, run, stage="training"):
    return k8s.volume / "results" / run.name / stage / "output"


def forget_job_ids(run):
    record = json.loads((run / "run.json").read_text())
    for stage in record["stages"]:
        stage["job_id"] = None
        (run / stage["name"] / "job_id").unlink()
    (run / "run.json").write_text(json.dumps(record))


def release(k8s, run):
    (k8s.volume / "results" / run.name / "go").touch()


@pytest.fixture(scope="module")
def runs(k8s, write, shared_launcher):
    config = {
        "training_cfg": {"script_args": AWKWARD},
        "env_vars": {f"V{n}": v for n, v in enumerate(AWKWARD)},
    }
    shared_launcher.write("configs/awkward/values.yaml", "# @package _global_\n" + yaml.safe_dump(config))
    awkward = shared_launcher.dry_run(
        *k8s.overrides(),
        *shared_launcher.script(REPORT),
        "+awkward=values",
        f"training_cfg.run.name=9_Läuft.{'x' * 200}",
        "env_vars.MY_TOKEN=placeholder",
        "cluster.results_dir='/data/my $(NNODES) results'",
        config_dirs=(shared_launcher.folder / "configs",),
    )
    script = subprocess.run(
        ["bash", awkward / "submit.sh"], env=os.environ | {"MY_TOKEN": SECRET}, capture_output=True, text=True
    )
    assert script.returncode == 0, script.stderr
    bare = k8s.overrides(volume=False)
    missing_secret = "cluster.pod_patch={containers: [{name: main, envFrom: [{secretRef: {name: absent}}]}]}"
    data = shared_launcher.write("my data/train.jsonl", '{"text": "from the laptop"}\n')
    reads = [f"recipes.model.data.train_dir={data.parent}", f"pre_script=\"cat '{data}'; exit\""]
    written = {
        "shipped": shared_launcher.dry_run(*k8s.overrides(), *reads),
        "deleted": write(PATIENT, "training_cfg.run.nodes=2", "max_restarts=0"),
        "skips": write(FAILS, *CHAIN, key="custom"),
        "afterok": write(FAILS, *CHAIN, "dependency=afterok", key="custom", site=k8s.lax_overrides()),
        "no volume": write(FAILS, "training_cfg.run.nodes=2", site=bare),
        "image": write("", "container=localhost/absent:1", "cluster.pullPolicy=Never"),
        "claim": write(
            "", "cluster.persistent_volume_claims=[{claimName: absent, mountPath: /data}]", site=bare
        ),
        "gpus": write("", "cluster.resources={nvidia.com/gpu: 64}"),
        "secret": write("", missing_secret),
    }
    return {"awkward": awkward} | {name: submit(run) for name, run in written.items()}


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("image", "localhost/absent:1"),
        ("claim", 'persistentvolumeclaim "absent" not found'),
        ("gpus", "Insufficient nvidia.com/gpu"),
        ("secret", 'secret "absent" not found'),
    ],
)
def test_status_says_why_a_stage_is_stuck_and_cancel_leaves_nothing(k8s, runs, case, words):
    until(lambda: words in stages(runs[case])["training"].reason)
    assert stages(runs[case])["training"].state == "pending"
    assert control.cancel(Run.open(runs[case])).state == "cancelled"
    assert k8s.objects(runs[case]) == []


def test_deleted_and_evicted_pods_are_replaced_and_a_second_submission_harms_none(
    k8s, runs, write, shared_launcher
):
    run = runs["deleted"]
    follower = submit(write("print('my turn')", f"after={run}"))

    def pod_at_work(attempt, node):
        until(lambda: len(list(outputs(k8s, run).glob(f"began-{attempt}-*"))) == 2)
        labels = f"{selector(run)},batch.kubernetes.io/job-completion-index={node}"
        return k8s.kubectl("get", "pod", "-l", labels, "-o", "jsonpath={.items[0].metadata.name}")

    k8s.kubectl("delete", "pod", pod_at_work(1, node=1))
    first = pod_at_work(2, node=0)
    eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": first}})
    k8s.kubectl(
        "create", "--raw", f"/api/v1/namespaces/default/pods/{first}/eviction", "-f", "-", stdin=eviction
    )
    until(lambda: len(list(outputs(k8s, run).glob("began-3-*"))) == 2)

    assert (stages(run)["training"].state, stages(run)["training"].attempts) == ("running", 3)
    assert "node 1 works in attempt 3" in shared_launcher.cli("logs", run, "--node", 1).stdout
    assert "submitted already" in shared_launcher.cli("submit", run, expect=2).stderr
    assert subprocess.run(["bash", run / "submit.sh"], capture_output=True).returncode == 2
    copy = shutil.copytree(run, run.with_name("copy"))
    forget_job_ids(copy)
    with pytest.raises(UsageError, match="running already"):
        cluster_of(Run.open(copy)).submit(Run.open(copy), {})
    assert stages(follower)["training"].reason == "waits for its turn"

    release(k8s, run)
    assert (ended(run)["training"].state, stages(run)["training"].attempts) == ("succeeded", 3)
    assert ended(follower)["training"].state == "succeeded"
    assert stages(follower)["training"].started > stages(run)["training"].ended


def test_awkward_values_and_secrets_hold_on_a_restricted_pod_sent_by_the_script(k8s, runs, shared_launcher):
    run = runs["awkward"]
    until(lambda: k8s.objects(run, "secrets") == [], what="the Secret to go, with no launcher at work")
    assert ended(run)["training"].state == "succeeded"
    shared_launcher.cli("fetch", run)
    assert json.loads((run / "training/output/seen.json").read_text()) == {
        "args": AWKWARD,
        "env": {f"V{n}": value for n, value in enumerate(AWKWARD)},
        "token": SECRET[::-1],
        "uid": 1000,
        "user": "launcher",
        "home": True,
        "cache": "/data/my $(NNODES) results/.cache/huggingface",
    }
    assert "the token is ***" in (run / "training/logs/node-0.log").read_text()
    assert "s3cret" not in json.dumps(k8s.objects(run))
    files = [file for top in (run, k8s.volume / "my $(NNODES) results") for file in top.rglob("*")]
    assert not [file for file in files if file.is_file() and b"s3cret" in file.read_bytes()]
    assert control.cancel(Run.open(run)).state == "succeeded"
    assert k8s.objects(run) == []


def test_a_failure_is_not_retried_and_the_stage_that_needs_it_is_skipped(k8s, runs):
    run = runs["skips"]
    k8s.kubectl("wait", "jobs", "-l", selector(run, "conversion"), "--for=condition=Failed", "--timeout=240s")
    assert len(k8s.objects(run, "pods", stage="custom")) == 1
    k8s.kubectl("delete", "pods", "-l", selector(run))
    seen = stages(run)
    assert (seen["custom"].state, seen["custom"].reason, seen["custom"].attempts) == (
        "failed",
        "ValueError: bad batch",
        2,
    )
    assert seen["custom"].last_lines[-1] == "ValueError: bad batch"
    assert seen["conversion"].state == "skipped"
    assert seen["conversion"].reason.endswith("from custom, which failed")


def test_afterok_starts_no_pod_after_a_failure(k8s, runs):
    seen = ended(runs["afterok"])["conversion"]
    assert (seen.state, seen.reason) == ("skipped", "custom did not succeed, and dependency=afterok")
    assert k8s.objects(runs["afterok"], "pods", stage="conversion") == []


def test_stages_whose_ids_and_records_are_cleared_can_be_submitted_again(k8s, runs):
    run = runs["afterok"]
    ended(run)
    (run / "custom/code/script.py").write_text("print('mended')")
    forget_job_ids(run)
    for folder in (run, k8s.volume / "results" / run.name):
        (folder / "custom/status.json").unlink()
    seen = ended(submit(run))
    assert (seen["custom"].state, seen["custom"].attempts) == ("succeeded", 1)
    assert "empty or missing" in seen["conversion"].reason


def test_a_local_input_is_there_at_its_own_path(runs, shared_launcher):
    ended(runs["shipped"])
    assert "from the laptop" in shared_launcher.cli("logs", runs["shipped"]).stdout


def test_without_a_volume_the_record_comes_from_the_pod(k8s, runs, shared_launcher):
    run = runs["no volume"]
    assert ended(run)["training"].reason == "node 1: ValueError: bad batch"
    assert "has no volume" in shared_launcher.cli("fetch", run, expect=3).stderr
    control.cancel(Run.open(run))
    assert "training failed: node 1" in shared_launcher.cli("logs", run).stdout


def test_a_run_folder_that_the_pods_share_with_this_machine_is_used_in_place(k8s, write, shared_launcher):
    shared_launcher.results.mkdir(exist_ok=True)
    run = submit(
        write(PATIENT, f"container_mounts=[{shared_launcher.results}]", site=k8s.lax_overrides(False))
    )
    until((run / "training/output/began-1-0").exists)
    shared_launcher.cli("fetch", run)
    (run / "go").touch()
    assert ended(run)["training"].state == "succeeded"
    assert "training succeeded" in shared_launcher.cli("logs", run).stdout


def test_running_out_of_memory_is_named(write):
    run = submit(write("x = b'x' * 2**30", "cluster.memory=150Mi", "max_restarts=0"))
    seen = ended(run)["training"]
    assert seen.state == "failed"
    assert "out of memory" in seen.reason


def until_it_keeps_off(run):
    until(lambda: "pod anti-affinity" in stages(run)["training"].reason)
    assert stages(run)["training"].reason.startswith("node1 has a hardware fault, so a pod is replaced")


def test_a_restart_keeps_off_a_node_whose_hardware_has_failed_and_so_does_resume(k8s, write):
    """It does not start with the cheap runs, whose load could delay the placeholder beyond the Job's pause."""
    run = submit(write(FAULTY_GPU, *TWO_GPU_NODES, "env_vars.FAULTS=2"))
    until_it_keeps_off(run)
    phases = sorted(pod["status"]["phase"] for pod in k8s.objects(run, "pods", stage="training"))
    assert phases == ["Failed", "Pending", "Running"]

    # This cluster has no other node, so the pod goes back once the placeholder has gone.
    k8s.kubectl("delete", "jobs", "-l", selector(run, part=PLACEHOLDER))
    seen = ended(run)["training"]
    assert (seen.cause, seen.attempts) == ("hardware", 2)
    api.resume(Run.open(run))
    until(lambda: "It avoids node1" in stages(run)["training"].reason)
    control.cancel(Run.open(run))


@pytest.mark.campaign
def test_the_pod_of_a_faulty_node_goes_to_another_or_back_in_the_end(k8s, write, launcher):
    faulty = (*TWO_GPU_NODES, "env_vars.FAULTS=1")
    moves = submit(write(FAULTY_GPU, *faulty, "cluster.tolerations=[{operator: Exists}]"))
    point = (*launcher.script(FAULTY_GPU), *faulty, "cluster.rejoin_timeout=80s", "env_vars.POINT=a,b")
    sweep = control.submit(sweeps.written_sweep(launcher, *k8s.overrides(), *point, "sweep.max_parallel=1"))
    control.cancel(sweep.runs[1])
    until_it_keeps_off(sweep.runs[0].folder)
    until_it_keeps_off(moves)

    # No kubelet stands behind this node, and only `moves` tolerates it.
    room = {"cpu": "8", "memory": "64Gi", "pods": "9", "nvidia.com/gpu": "1"}
    metadata = {"name": "node2", "labels": {"kubernetes.io/hostname": "node2"}}
    k8s.create({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": {"capacity": room}})
    [pod] = until(lambda: [p for p in k8s.objects(moves, "pods") if p["spec"].get("nodeName") == "node2"])
    k8s.kubectl("delete", "node", "node2")
    k8s.kubectl("delete", "pod", pod["metadata"]["name"], "--force", "--ignore-not-found")
    control.cancel(Run.open(moves), now=True)
    assert k8s.objects(moves) == []

    seen = ended(sweep.runs[0].folder)["training"]
    assert (seen.state, seen.attempts) == ("succeeded", 2)
    assert k8s.objects(sweep.folder, "jobs", part=PLACEHOLDER) == []


def test_the_time_limit_lets_the_program_save_and_cancel_stops_a_chain(k8s, write):
    limited = submit(write(PATIENT, "training_cfg.run.time_limit=1h"))
    chain = submit(write(PATIENT, *CHAIN, "env_vars.MY_TOKEN=x", key="custom"), MY_TOKEN="x")
    until((outputs(k8s, limited) / "began-1-0").exists)
    (job,) = k8s.objects(limited, "jobs")
    assert job["spec"]["activeDeadlineSeconds"] == 3600
    k8s.kubectl("patch", "job", job["metadata"]["name"], "-p", '{"spec": {"activeDeadlineSeconds": 1}}')

    until((outputs(k8s, chain, "custom") / "began-1-0").exists)
    assert [list(secret["data"]) for secret in k8s.objects(chain, "secrets")] == [["MY_TOKEN"]]
    assert [stage.state for stage in control.cancel(Run.open(chain)).stages] == ["cancelled", "cancelled"]
    assert k8s.objects(chain) == []
    assert not (outputs(k8s, chain, "conversion").parent / "status.json").exists()

    seen = ended(limited)["training"]
    assert (seen.state, seen.reason) == ("failed", "reached its time limit, and saved its work")


def test_a_capped_sweep_ends_without_the_launcher_and_can_be_cleaned_up_resumed_and_rerun(k8s, launcher):
    sweep = sweeps.go_through_the_verbs(launcher, *k8s.overrides())
    first, results = sweep.points[0].run, k8s.volume / "results"
    assert k8s.objects(sweep.points[1].run.folder) == []
    assert sorted(item["kind"] for item in k8s.objects(first.folder, "configmaps,jobs,roles")) == [
        "ConfigMap",
        "Job",
    ]
    for run in sweep.runs[:2]:
        k8s.kubectl("delete", "jobs,pods", "-l", selector(run.folder))
        (run.folder / run.stage_names[0] / "status.json").unlink()
    assert sweeps.states(sweep) == ["succeeded", "succeeded", "cancelled", "cancelled", "succeeded"]
    assert sum(len(k8s.objects(run.folder, "pods", part=READER)) for run in sweep.runs) == 1

    sweeps.clean_up_and_go_on(launcher, sweep)
    assert until(lambda: k8s.objects(sweep.folder) == [])
    sweeps.rerun_the_last_stage(launcher, first.folder, results)

    cluster = cluster_of(first)
    assert cluster.stored_sizes(first, ["*/output", "nothing/*"]) == {"custom/output": len("a True")}
    cluster.remove_stored(first, ["custom/output", "data_preparation/output"])
    assert not (results / first.folder.name / "custom/output").exists()
    assert (results / sweep.shared.folder.name / "data_preparation/output/dataset.json").exists()
    with pytest.raises(UsageError, match="no path inside"):
        cluster.remove_stored(first, [f"../{sweep.shared.folder.name}"])


@pytest.mark.campaign
def test_cancelling_a_sweep_leaves_nothing(k8s, launcher):
    sweep = sweeps.cancel_a_whole_sweep(launcher, *k8s.overrides())
    assert until(lambda: not any(k8s.objects(each.folder) for each in (sweep, *sweep.runs)))


def test_two_stages_overlap_and_a_new_sequencer_knows_of_one_that_was_cleaned_up(k8s, launcher):
    def forget_the_first(run):
        until(lambda: SUCCESSES in k8s.objects(run, "jobs", stage=graphs.LAST)[0]["metadata"]["annotations"])
        k8s.kubectl("delete", "jobs", "-l", selector(run, graphs.LEFT))
        k8s.kubectl("delete", "pods", "-l", selector(run, part=SEQUENCER))

    results = k8s.volume / "results"
    graphs.two_overlap_and_the_third_waits(launcher, results, *k8s.overrides(), meanwhile=forget_the_first)


@pytest.mark.campaign
def test_cancel_lets_every_running_stage_save(k8s, launcher):
    graphs.cancel_lets_both_save(launcher, k8s.volume / "results", *k8s.overrides())


def test_the_cluster_check_passes_on_two_pods(k8s, shared_launcher):
    run = shared_launcher.launch("training_cfg.run.name=x", *k8s.overrides(volume=False))
    shared_launcher.cli("wait", run)
    log = shared_launcher.cli("logs", run).stdout
    assert "all-reduce verified on 2 ranks" in log
    assert f"rank 1: node 1, host {run.name}-training-1" in log


def test_the_tiny_pipeline_outlives_its_launcher_its_sequencer_and_its_pods(k8s, shared_launcher):
    """It runs on two nodes, under restricted pod security and a required queue, as most tests here do."""
    two_pods = ("recipes.trainer.num_nodes=2", "recipes.trainer.devices=1", "recipes.trainer.max_steps=10")
    run = shared_launcher.launch("pipeline=tiny", *two_pods, SET_UP, *k8s.overrides())
    until(lambda: k8s.objects(run, "pods", stage="data_preparation"))
    k8s.kubectl("delete", "pod", "-l", selector(run, part=SEQUENCER))
    shared_launcher.cli("wait", run)
    assert len(k8s.objects(run, "pods", stage="training")) == 2
    assert {item["metadata"]["labels"][kueue.LABEL] for item in k8s.objects(run)} == {kueue.QUEUE}

    k8s.kubectl("delete", "jobs", "-l", selector(run), "--cascade=foreground")
    assert "training succeeded" in shared_launcher.cli("logs", run, "training", "--node", 1).stdout
    shared_launcher.cli("fetch", run)
    assert "set up node 1" in (run / "training/logs/node-1.log").read_text()
    weights = (run / "training/output/model.safetensors").read_bytes()
    assert weights == (outputs(k8s, run) / "model.safetensors").read_bytes()
    assert shared_launcher.stages(run)["training"]["metrics"]["step"] == 10
    assert until(lambda: k8s.objects(run, "pods") == [])

    again = shared_launcher.launch("rerun", run, "evaluation.limit=2")
    shared_launcher.cli("wait", again)
    assert [bool(k8s.objects(again, "jobs", stage=name)) for name in Run.open(again).stage_names] == [
        False,
        False,
        True,
    ]
    assert json.loads((outputs(k8s, again, "evaluation") / "results.json").read_text())["limit"] == 2


def test_cancel_takes_a_last_checkpoint_unless_now_and_resume_goes_on_from_it(k8s, write):
    runs = [write(SAVES_WHEN_ASKED, "training_cfg.run.nodes=2"), submit(write(SAVES_WHEN_ASKED))]
    # The script makes the two pods' secret, and `resume` makes another.
    subprocess.run(["bash", runs[0] / "submit.sh"], check=True)
    patient, hurried = (Victim(outputs(k8s, run).parent) for run in runs)
    until(lambda: patient.steps() and hurried.steps())
    [stage] = control.cancel(Run.open(runs[0])).stages
    assert control.cancel(Run.open(runs[1]), now=True).state == stage.state == "cancelled"
    last = patient.steps()[-1]["step"]
    assert patient.saved_steps() == [last] == [stage.history[0]["checkpoint"]]
    assert hurried.saved_steps() == k8s.objects(runs[0]) == k8s.objects(runs[1]) == []

    run = api.resume(Run.open(runs[0]))
    assert until(lambda: patient.steps(2))[0]["step"] == last + 1
    control.cancel(run, now=True)


@pytest.mark.campaign
def test_a_sweep_keeps_to_its_budget_and_tells_a_webhook(k8s, write, launcher):
    server = submit(write(Path(webhook.__file__).read_text() + SERVES_THE_HOOK, "training_cfg.run.nodes=1"))
    folder = outputs(k8s, server)
    until((folder / "url").exists)
    budgets.take_a_sweep_through_its_budget(
        launcher,
        k8s.volume / "results",
        (folder / "url").read_text(),
        lambda: webhook.posts_in(folder / "posts"),
        *k8s.overrides(),
    )
    control.cancel(Run.open(server), now=True)
