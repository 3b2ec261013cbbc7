"""`cluster=ray` on two real Ray nodes, which share one folder and do not see the submitting machine's results."""

import json
import os
import subprocess
import sys

import pytest
import yaml

from launcher import api
from launcher.agent import process_tree
from launcher.bootstrap.k8s.start import ARCHIVE
from launcher.clusters import listing
from launcher.clusters.k8s.payload import packed
from launcher.clusters.k8s.pods import PAYLOAD_DIR
from launcher.clusters.ray import jobs
from launcher.clusters.ray.dashboard import Dashboard
from launcher.clusters.registry import cluster_of
from launcher.runs.run import Run
from launcher.runs.status import run_status
from launcher.verbs import control
from tests.support import budgets, sweeps, webhook
from tests.support import remote_graphs as graphs
from tests.support.driver import SET_UP, metrics
from tests.support.faults import FAULTY_GPU, SAVES_WHEN_ASKED, Victim, submitted
from tests.support.hub_mirror import APPROVED, FROM_THE_HUB, mirroring
from tests.support.ray import ray_testbed
from tests.support.waiting import until

pytestmark = pytest.mark.cluster

WAITS = """
import json, os, pathlib, time
output, env = pathlib.Path(os.environ["LAUNCHER_OUTPUT_DIR"]), os.environ
seen = {"pid": os.getpid(), "node": env["TESTBED_NODE"], "gpus": env.get("CUDA_VISIBLE_DEVICES")}
(output / f".{os.getpid()}").write_text(json.dumps(seen))
(output / f".{os.getpid()}").rename(output / f"{env['LAUNCHER_ATTEMPT']}-{env['NODE_RANK']}.json")
while env["LAUNCHER_ATTEMPT"] == "1":
    time.sleep(0.2)
"""
FAILS_UNTIL_ASKED = """
import os, pathlib
pathlib.Path(os.environ["LAUNCHER_OUTPUT_DIR"], os.environ["LAUNCHER_ATTEMPT"]).touch()
os.environ["WANTED"]
"""


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    with ray_testbed() as testbed, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN", testbed.token)
        testbed.shared = tmp_path_factory.mktemp("ray") / "shared disk"
        testbed.head_only = tmp_path_factory.mktemp("head-only")
        testbed.on = ("cluster=ray", f"cluster.results_dir={testbed.shared}")
        testbed.add_node()
        testbed.add_node("--num-gpus=2", hidden=testbed.head_only)
        yield testbed


def seen_by(folder, name):
    return json.loads(until(lambda: next(folder.glob(f"*/output/{name}.json"), None)).read_text())


def reason(run):
    return api.status(api.find(run)).stages[0].reason


def test_the_tiny_pipeline_runs_on_after_submit_sh_has_exited_and_its_results_can_be_fetched(launcher, ray):
    run = launcher.dry_run(
        "pipeline=tiny", "recipes.trainer.devices=1", "recipes.trainer.max_steps=20", SET_UP, *ray.on
    )
    env = {**os.environ, "PATH": f"{sys.base_prefix}/bin:{os.environ['PATH']}"}
    subprocess.run(["bash", run / "submit.sh"], env=env, check=True)
    assert launcher.status(run)["state"] in ("pending", "running")
    assert "submitted already" in launcher.cli("submit", run, expect=2).stderr

    stages = json.loads(launcher.cli("wait", run, "--json").stdout)["stages"]
    assert [stage["state"] for stage in stages] == ["succeeded"] * 3
    assert stages[1]["metrics"]["step"] > 1
    assert "train tokens" in launcher.cli("logs", run, "data_preparation").stdout
    assert stages[2]["results"]["loss"] == stages[2]["metrics"]["loss"]
    assert not (run / "training/output").exists()

    (ray.shared / run.name / "training/samples.jsonl").write_text("a sample")
    launcher.cli("fetch", run)
    assert (run / "training/samples.jsonl").read_text() == "a sample"
    assert "set up node 0" in (run / "training/logs/node-0.log").read_text()
    weights = "training/output/model.safetensors"
    assert (run / weights).read_bytes() == (ray.shared / run.name / weights).read_bytes()
    losses = [line["loss"] for line in metrics(run / "training") if "loss" in line]
    assert losses[-1] < losses[0]


def test_a_secret_reaches_the_job_and_stands_in_no_file_or_listing(launcher, ray):
    secret = os.urandom(12).hex()
    script = (
        "import os; print(os.environ['MY_TOKEN'], os.environ['MY_TOKEN'][::-1], os.getenv('RAY_AUTH_TOKEN'))"
    )
    gpu = ("instance_type=h100x1", "cluster=ray")
    run = launcher.launch(*launcher.script(script), *gpu, f"env_vars.MY_TOKEN={secret}")
    launcher.cli("wait", run)
    # With no cluster.results_dir, the cluster works in this very folder.
    assert f"*** {secret[::-1]} None" in (run / "training/logs/node-0.log").read_text()
    job = Dashboard(ray.address).job(launcher.stages(run)["training"]["job_id"])
    assert job["runtime_env"] and secret not in json.dumps(job)
    files = [path for top in (run, ray.folder) for path in top.rglob("*") if path.is_file()]
    assert [path for path in files if secret.encode() in path.read_bytes()] == []


def test_a_failure_or_a_time_limit_skips_what_depends_on_it(launcher, ray):
    limited = (*launcher.script(WAITS, "custom"), "custom.run.time_limit=2s", "custom.makes=[model]")
    chain = (*limited, "stages=[custom,export]", "export=generic/tiny", *ray.on)
    released = launcher.launch(*chain)
    stopped = launcher.launch(*chain, "dependency=afterok")
    reasons = {}
    for run in (released, stopped):
        first, second = json.loads(launcher.cli("wait", run, "--json", expect=1).stdout)["stages"]
        assert (first["state"], second["state"]) == ("failed", "skipped")
        assert "time limit" in first["reason"]
        [listed] = jobs.list_states(Dashboard(ray.address), [Run.open(run)])
        assert [stage.state for stage in run_status(Run.open(run), listed).stages] == ["failed", "skipped"]
        reasons[run] = second["reason"]
    assert "needs the model from custom" in reasons[released]
    assert "dependency=afterok" in reasons[stopped]


def test_cancel_ends_the_processes_and_releases_the_run_that_waits(launcher, ray):
    first = launcher.launch(*launcher.script(WAITS), "instance_type=h100x2", *ray.on)
    seen = seen_by(ray.shared / first.name, "1-0")
    assert (seen["node"], sorted(seen["gpus"].split(","))) == ("1", ["0", "1"])
    second = launcher.launch(*launcher.script("print('my turn')"), f"after={first}", *ray.on)
    until(lambda: reason(second).startswith("waiting for script-"))

    assert json.loads(launcher.cli("cancel", first, "--json").stdout)["state"] == "cancelled"
    assert not process_tree.command_line(seen["pid"])
    assert "my turn" in launcher.cli("logs", second, "--follow").stdout


@pytest.mark.campaign
def test_cancel_takes_a_last_checkpoint_unless_now_and_resume_goes_on_from_it(launcher, ray):
    run = launcher.launch(*launcher.script(SAVES_WHEN_ASKED), "training_cfg.run.nodes=2", *ray.on)
    victim = Victim(ray.shared / run.name / "training")
    until(victim.steps)
    [stage] = json.loads(launcher.cli("cancel", run, "--json").stdout)["stages"]
    last = victim.steps()[-1]["step"]
    assert (stage["state"], stage["history"][0]["checkpoint"]) == ("cancelled", last)

    launcher.cli("resume", run)
    assert until(lambda: victim.steps(2))[0]["step"] == last + 1
    launcher.cli("cancel", run, "--now")
    assert (victim.saved_steps(), victim.processes()) == ([last], [])


def test_a_failed_stage_runs_again_in_a_new_job_with_its_history(launcher, ray):
    first = "data_preparation.run.workers=1", "data_preparation=generic/tiny"
    chain = "stages=[data_preparation,custom]", *first, *launcher.script(FAILS_UNTIL_ASKED, "custom")
    with submitted(launcher, *ray.on, "max_restarts=0", *chain) as (run, _):
        before = api.wait(run).stages
        after = api.wait(api.resume(run, "env_vars.WANTED=1")).stages
    assert [stage.state for stage in before] == ["succeeded", "failed"]
    assert [(stage.state, stage.attempts) for stage in after] == [("succeeded", 1), ("succeeded", 2)]
    assert [stage.job_id for stage in after] == [before[0].job_id, f"{before[1].job_id}-2"]
    assert sorted(os.listdir(ray.shared / run.folder.name / "custom/output")) == ["1", "2"]


def test_after_a_hardware_fault_a_stage_takes_another_node(launcher, ray):
    run = launcher.launch(
        *launcher.script(FAULTY_GPU), "env_vars.FAULTS=1", "training_cfg.run.nodes=1", *ray.on
    )
    [stage] = api.wait(api.find(run)).stages
    assert (stage.state, stage.attempts) == ("succeeded", 2)
    log = (ray.shared / run.name / "training/logs/node-0.log").read_text().splitlines()
    assert sorted(line for line in log if line.startswith("on node")) == ["on node 0", "on node 1"]


@pytest.mark.campaign
def test_a_capped_sweep_ends_without_the_launcher(launcher, ray, monkeypatch):
    # The states must be right from the listings alone.
    monkeypatch.setattr(listing, "MOST_READ", 0)
    sweeps.go_through_the_verbs(launcher, *ray.on)
    assert "s3cret" not in json.dumps(Dashboard(ray.address).jobs())


@pytest.mark.campaign
def test_a_sweep_can_be_cleaned_up_resumed_and_rerun(launcher, ray):
    sweep = sweeps.go_through_the_verbs(launcher, *ray.on)
    until(lambda: cluster_of(sweep.shared).leftovers(sweep.shared))
    sweeps.clean_up_and_go_on(launcher, sweep)
    sweeps.rerun_the_last_stage(launcher, sweep.points[0].run.folder, ray.shared)


@pytest.mark.campaign
def test_cancelling_a_sweep_stops_its_own_job(launcher, ray, monkeypatch):
    monkeypatch.setenv("PYTHON", sys.executable)
    sweep = sweeps.cancel_a_whole_sweep(launcher, *ray.on)
    assert Dashboard(ray.address).job(sweep.folder.name)["status"] == "STOPPED"


@pytest.mark.campaign
def test_afterok_skips_the_points_of_a_failed_shared_run_and_a_run_that_follows_one(launcher, ray):
    stages = "stages=[custom@first,custom]", *launcher.script(WAITS, "custom"), "first.script_args=same"
    afterok = "dependency=afterok", *ray.on
    sweep = api.submit(sweeps.written_sweep(launcher, *stages, "custom.script_args=a,b", *afterok))
    follower = launcher.launch(*launcher.script(""), f"after={sweep.points[1].run.folder}", *afterok)
    until(lambda: reason(follower).startswith("waiting for"))
    api.cancel(sweep.shared, now=True)
    assert [run.stages[0].state for run in api.wait(sweep).runs] == ["cancelled", "skipped", "skipped"]
    assert api.wait(api.find(follower)).stages[0].state == "skipped"
    cluster_of(sweep.shared).remove_leftovers(sweep.shared)
    assert sweeps.states(sweep) == ["cancelled", "skipped", "skipped"]


@pytest.mark.campaign
def test_two_stages_overlap_and_a_third_waits_for_both(launcher, ray):
    graphs.two_overlap_and_the_third_waits(launcher, ray.shared, *ray.on)


@pytest.mark.campaign
def test_cancel_lets_every_running_stage_save(launcher, ray):
    graphs.cancel_lets_both_save(launcher, ray.shared, *ray.on)


def test_what_the_cluster_cannot_do_is_named(launcher, ray):
    script = launcher.script("print('never')")
    run = launcher.launch(
        *script, "training_cfg.run.nodes=2", *ray.on[:1], f"cluster.results_dir={ray.head_only}"
    )
    assert "Set cluster.results_dir to a folder that all" in launcher.cli("wait", run, expect=1).stdout

    assert "live nodes: 2" in launcher.cli("doctor", *script, "instance_type=h100x2", *ray.on).stdout
    too_many = launcher.cli("doctor", *script, "instance_type=h100x4", *ray.on, expect=3)
    assert "needs 1 with 1 CPU, 4 GPU; there are 0" in too_many.stdout
    assert "RAY_AUTH_TOKEN" in launcher.cli(*script, *ray.on, env={"RAY_AUTH_TOKEN": ""}, expect=3).stderr
    assert "neither a run nor a job" in launcher.cli(*script, *ray.on, "after=nothing", expect=2).stderr


@pytest.mark.campaign
def test_on_nodes_visits_each_node_with_no_shared_disk_and_names_the_one_that_fails(launcher, ray):
    visit = ("on-nodes", "command", "cluster=ray", f"cluster.results_dir={ray.head_only}", "--json")
    step = 'run=echo "on $TESTBED_NODE"; test $TESTBED_NODE = 1'
    done = launcher.cli(*visit, step, expect=1)
    nodes = {node["output"][0]: node for node in json.loads(done.stdout)["nodes"]}
    assert {said: node["state"] for said, node in nodes.items()} == {"on 0": "failed", "on 1": "succeeded"}
    assert f"node {nodes['on 0']['node']} ({os.uname().nodename})" in done.stderr

    [only] = json.loads(launcher.cli(*visit, step, "--gpus-only").stdout)["nodes"]
    assert only["output"][0] == "on 1"


def test_a_rayjobs_entry_point_runs_the_stage_on_the_ray_that_it_finds(launcher, ray):
    """The test stands in for KubeRay: it hands the entry point to Ray, with the pods' variables and files.

    That Ray has no node to spare, so the stage goes on where it is after a hardware fault.
    """
    volume = (f"cluster.volumes=[{{hostPath: '{ray.shared}'}}]", f"cluster.results_dir={ray.shared}")
    script = (*launcher.script(FAULTY_GPU), "env_vars.FAULTS=1")
    kind = ("cluster=k8s", "cluster.kind=RayJob", "container=some/image")
    run = launcher.dry_run(*script, "training_cfg.run.nodes=2", *kind, *volume)
    (run / ARCHIVE).write_bytes(packed(run)[ARCHIVE])
    spec = yaml.safe_load((run / "training/manifest.yaml").read_text())["spec"]
    [container] = spec["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"]
    env = {variable["name"]: variable["value"] for variable in container["env"] if "value" in variable}
    entrypoint = (
        spec["entrypoint"].replace(PAYLOAD_DIR + "/", f"{run}/").replace(f" {PAYLOAD_DIR} ", f" {run} ")
    )

    dashboard = Dashboard(ray.address)
    dashboard.submit(
        {"submission_id": "as-kuberay", "entrypoint": entrypoint, "runtime_env": {"env_vars": env}}
    )
    until(lambda: dashboard.job("as-kuberay")["end_time"])
    assert dashboard.job("as-kuberay")["status"] == "SUCCEEDED", dashboard.job("as-kuberay")["message"]
    logs = "".join(log.read_text() for log in (ray.shared / run.name).glob("training/logs/*"))
    assert "\non node 0\n" in logs and "\non node 1\n" in logs and "attempt 2" in logs


def test_a_gang_spans_the_nodes_and_is_placed_anew_when_one_is_lost(launcher, ray):
    run = launcher.launch(*launcher.script(WAITS), "training_cfg.run.nodes=2", *ray.on)
    folder = ray.shared / run.name
    before = [seen_by(folder, f"1-{rank}") for rank in (0, 1)]
    assert {seen["node"] for seen in before} == {"0", "1"}

    ray.kill_node(1)
    until(lambda: reason(run) == "waiting for 2 nodes with 1 CPU free")
    assert not any(process_tree.command_line(seen["pid"]) for seen in before)
    ray.add_node()
    [stage] = json.loads(launcher.cli("wait", run, "--json").stdout)["stages"]
    assert stage["attempts"] == 2
    assert {seen_by(folder, f"2-{rank}")["node"] for rank in (0, 1)} == {"0", "2"}


def test_the_head_fetches_a_sweeps_model_once_before_any_gpu_is_reserved_and_a_refusal_reserves_none(
    launcher, ray
):
    launcher.write("model/config.json", "{}")
    model = launcher.write("model/model.safetensors", "the weights").parent
    with mirroring({"lab/gated": model}, ("lab/gated",)) as hub:
        cache = (
            f"env_vars.HF_ENDPOINT={hub.url}",
            f"env_vars.HF_HOME={ray.shared}/hub",
            "env_vars.HF_HUB_OFFLINE=0",
        )
        # No node has this resource, so a stage that asks for its nodes waits for good.
        launch = (*FROM_THE_HUB, *ray.on, *cache, "cluster.resources.absent=1")
        refused = launcher.dry_run(*launch)
        control.submit(Run.open(refused), {"HF_TOKEN": "hf_waiting0123456789"})
        until(lambda: reason(refused).startswith(("not started", "waiting for 1 node")))
        [stage] = control.status(Run.open(refused)).stages
        assert stage.state == "failed" and "the token has no access yet" in stage.reason
        sweep = sweeps.written_sweep(launcher, *launch, "peft.model.seed=1,2")
        control.submit(sweep, {"HF_TOKEN": APPROVED})
        until(lambda: all(reason(run.folder).startswith("waiting for 1 node") for run in sweep.runs))
    [weights] = ray.shared.glob("hub/hub/models--lab--gated/snapshots/*/model.safetensors")
    assert weights.read_text() == "the weights"
    assert hub.downloads.count("lab/gated/model.safetensors") == 1
    assert control.cancel(sweep, now=True).state == "cancelled"


@pytest.mark.campaign
def test_a_sweep_keeps_to_its_budget_and_tells_a_webhook(launcher, ray):
    with webhook.listening(launcher.folder / "posts") as hook:
        budgets.take_a_sweep_through_its_budget(
            launcher, ray.shared, hook.url(), lambda: webhook.posts_in(hook.file), *ray.on
        )
