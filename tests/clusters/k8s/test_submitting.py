"""Getting a run into a real cluster: refusals, permissions, queues, the operators' kinds and `on-nodes`."""

import json
import re
import subprocess

import pytest
import yaml

from launcher.clusters.k8s.api import Api
from launcher.clusters.k8s.kinds import KINDS
from launcher.clusters.k8s.names import PREFETCH, SEQUENCER
from launcher.runs.run import Run
from launcher.verbs import control
from launcher.verbs.logs import LogReader
from tests.support import kueue
from tests.support.hub_mirror import APPROVED, BOTH_MODELS, COMMIT, FROM_THE_HUB
from tests.support.kubernetes import CHAIN, ended, selector, stages, submit
from tests.support.sweeps import states, written_sweep
from tests.support.waiting import until
from validations.errors import ClusterError, UsageError

pytestmark = pytest.mark.cluster


class Killed(BaseException):
    pass


def stop_at(patch, count, error):
    """The submission gets `count` objects in."""
    create, made = Api.create, []

    def create_some(self, item, *, dry_run=False):
        if not dry_run and len(made) == count:
            raise error
        made.extend([item] * (not dry_run))
        return create(self, item, dry_run=dry_run)

    patch.setattr(Api, "create", create_some)


def test_a_submission_cut_short_is_finished_or_undone_and_a_refused_one_leaves_nothing(
    k8s, write, monkeypatch
):
    held = ("container=localhost/absent:1", "cluster.pullPolicy=Never", *CHAIN)
    for count, finish in ((7, None), (9, submit), (7, "script"), (3, submit)):
        run = write("", *held, key="custom")
        with monkeypatch.context() as patch, pytest.raises(Killed):
            stop_at(patch, count, Killed())
            submit(run)
        assert len(k8s.objects(run)) == count
        assert {stage.state for stage in stages(run).values()} == {"pending"}
        if finish == "script":
            subprocess.run(["bash", run / "submit.sh"], check=True)
        elif finish:
            finish(run)
        if finish:
            assert len(k8s.objects(run, "jobs")) == 3
            assert len(Run.open(run).job_ids()) == 2
        control.cancel(Run.open(run))
        assert k8s.objects(run) == []

    # A dry run judges each object by itself, so this shows only on the third Job.
    run = write("", *held, k8s.site("small", quota="count/jobs.batch=2"), key="custom")
    with pytest.raises(ClusterError, match="exceeded quota"):
        submit(run)
    assert (k8s.objects(run), Run.open(run).job_ids()) == ([], {})
    script = subprocess.run(["bash", run / "submit.sh"], capture_output=True, text=True)
    assert (script.returncode, "exceeded quota" in script.stderr) == (3, True)
    assert (k8s.objects(run), Run.open(run).job_ids()) == ([], {})


def test_a_sweep_cut_short_is_finished_or_undone_and_a_refused_one_leaves_nothing(k8s, launcher, monkeypatch):
    def written(*overrides):
        points = (*launcher.script(""), "training_cfg.script_args=a,b", "training_cfg.run.nodes=1")
        return written_sweep(launcher, *k8s.overrides(), *points, "sweep.max_parallel=1", *overrides)

    def objects(sweep):
        found = k8s.objects(sweep.folder) + [item for run in sweep.runs for item in k8s.objects(run.folder)]
        return [item for item in found if item["kind"] != "Pod"]

    # The last of its 12 objects is the sequencer. Its queue admits nothing.
    for count, is_finished in ((5, False), (5, True), (11, True)):
        sweep = written("cluster.queue_name=q")
        with monkeypatch.context() as patch, pytest.raises(Killed):
            stop_at(patch, count, Killed())
            control.submit(sweep)
        assert (len(objects(sweep)), states(sweep)) == (count, ["pending"] * 2)
        if count == 11:
            with pytest.raises(UsageError, match="partly in with its sweep"):
                control.submit(sweep.runs[0])
        if is_finished:
            control.submit(sweep)
            assert len(objects(sweep)) == 12
        if count == 11:
            assert "the sequencer waits in the queue q" in stages(sweep.runs[1].folder)["training"].reason
        assert control.cancel(sweep, now=True).state == "cancelled"
        assert objects(sweep) == []

    sweep = written(k8s.site("tight", quota="count/jobs.batch=2"))
    script = subprocess.run(["bash", sweep.folder / "submit.sh"], capture_output=True, text=True)
    assert script.returncode == 3
    assert re.search("exceeded quota.*`submit` sends its runs one by one", script.stderr)
    assert (objects(sweep), [run.job_ids() for run in sweep.runs]) == ([], [{}, {}])


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("cluster.namespace=nowhere", "Set cluster.namespace"),
        ("container_mounts=[/opt]", "violates PodSecurity"),
        ("cluster.queue_name=null", "Set cluster.queue_name"),
        ("cluster.queue_name=taem", "has no LocalQueue taem.*team"),
        ("cluster.service_account_name=nobody", 'serviceaccount "nobody" not found'),
        ("cluster.pod_patch={hostNetwrk: true}", "unknown field"),
        ("cluster.context=elsewhere", "has no context elsewhere"),
        ("after=no-such-job", "neither a run nor a Job"),
    ],
)
def test_what_the_server_would_refuse_is_found_before_anything_is_made(k8s, write, override, words):
    run = write("", override)
    with pytest.raises((ClusterError, UsageError), match=words):
        submit(run)
    assert k8s.objects(run) == []


def test_each_stage_joins_the_queue_in_its_turn_and_status_says_why_kueue_holds_it(k8s, write):
    run = submit(write("", *CHAIN, "cluster.queue_name=busy", key="custom"))

    def job(**labels):
        (found,) = k8s.objects(run, "jobs", **labels)
        return found

    def queue_of(stage):
        assert job(stage=stage)["spec"]["suspend"]
        return job(stage=stage)["metadata"]["labels"][kueue.LABEL]

    def admit(**labels):
        k8s.kubectl("patch", "job", job(**labels)["metadata"]["name"], "-p", '{"spec": {"suspend": false}}')

    k8s.create(kueue.pending_workload(job(part=SEQUENCER), "ClusterQueue all is inactive"))
    assert (
        stages(run)["custom"].reason == "the sequencer waits in the queue busy: ClusterQueue all is inactive"
    )
    admit(part=SEQUENCER)
    until(lambda: queue_of("custom") == "busy")
    assert "has no Workload yet" in stages(run)["custom"].reason
    k8s.create(kueue.pending_workload(job(stage="custom"), "insufficient unused quota for nvidia.com/gpu"))
    assert [stage.reason for stage in stages(run).values()] == [
        "waits in the queue busy: insufficient unused quota for nvidia.com/gpu",
        "waits for its turn",
    ]
    assert queue_of("conversion") == "waiting-for-its-turn"
    admit(stage="custom")
    until(lambda: queue_of("conversion") == "busy")
    control.cancel(Run.open(run))


def test_one_cpu_job_fetches_for_a_whole_sweep_before_any_gpu_is_held_and_a_refusal_holds_none(
    k8s, shared_launcher, hub
):
    launch = (*k8s.overrides(), *FROM_THE_HUB, f"env_vars.HF_ENDPOINT={hub.url}")
    sweep = written_sweep(shared_launcher, *launch, BOTH_MODELS, "sweep.max_parallel=1")
    control.submit(sweep, {"HF_TOKEN": APPROVED})
    run, second = (point.folder for point in sweep.runs)
    refused = submit(shared_launcher.dry_run(*launch), HF_TOKEN="hf_waiting0123456789")

    [(name, seen)] = ended(refused).items()
    assert (name, seen.state, seen.attempts) == ("peft", "failed", 0)
    assert "lab/gated is gated, and the token has no access yet" in seen.reason
    [fetching] = until(lambda: k8s.objects(sweep.folder, "pods", part=PREFETCH))
    assert "nvidia.com/gpu" not in json.dumps(fetching["spec"]["containers"])
    assert re.fullmatch(r"waits for the Job \S+-prefetch to fetch from the hub", stages(run)["peft"].reason)
    assert k8s.objects(run, "pods", stage="peft") == k8s.objects(refused, "pods", stage="peft") == []

    hub.let_go()
    until(lambda: k8s.objects(run, "pods", stage="peft"))
    results = k8s.volume / "results"
    for point, model in ((run, "gated"), (second, "open")):
        cached = results / f".cache/huggingface/hub/models--lab--{model}/snapshots" / COMMIT
        assert (cached / "model.safetensors").read_text() == "the weights"
        assert [note.read_text().strip() for note in (results / point.name).glob("hub_commits/*")] == [COMMIT]
        assert k8s.objects(point, "jobs", part=PREFETCH) == []
    assert k8s.objects(sweep.folder, "secrets") == []
    control.cancel(sweep, now=True)
    assert until(lambda: k8s.objects(run) == k8s.objects(sweep.folder) == [])


@pytest.mark.parametrize("quota", ["pods=1", "count/jobs.batch=1"])
def test_a_stage_goes_in_alone_where_the_quota_has_no_room_to_fetch_ahead(
    k8s, shared_launcher, capsys, quota
):
    site = k8s.site(re.sub(r"\W", "-", quota), quota)
    run = submit(shared_launcher.dry_run(*k8s.overrides(), site, *FROM_THE_HUB, "cluster.queue_name=busy"))
    assert re.search("nothing is fetched ahead.*quota", capsys.readouterr().err)
    assert len(k8s.objects(run, "jobs")) == 1
    assert stages(run)["peft"].reason.startswith("waits in the queue busy")
    control.cancel(Run.open(run))


def test_a_user_who_may_not_create_roles_names_an_account(k8s, write, shared_launcher, monkeypatch, tmp_path):
    k8s.kubectl("create", "serviceaccount", "editor")
    k8s.kubectl("create", "rolebinding", "editor", "--clusterrole=edit", "--serviceaccount=default:editor")
    config = yaml.safe_load(k8s.kubectl("config", "view", "--raw"))
    config["users"][0]["user"] = {"token": k8s.kubectl("create", "token", "editor").strip()}
    (tmp_path / "config").write_text(yaml.safe_dump(config))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))

    with pytest.raises(ClusterError, match=r"cluster\.sequencer_service_account"):
        submit(write("", *CHAIN, key="custom"))
    lone = submit(shared_launcher.dry_run(*k8s.overrides(), *FROM_THE_HUB, "cluster.queue_name=busy"))
    assert stages(lone)["peft"].reason.startswith("waits in the queue busy")
    control.cancel(Run.open(lone))
    doctor = shared_launcher.cli("doctor", *k8s.overrides(), "pipeline=tiny", expect=3).stdout
    assert "MISS  permissions: you may not create roles" in doctor
    run = submit(write("", *CHAIN, "cluster.sequencer_service_account=editor", key="custom"))
    points = *shared_launcher.script(""), "training_cfg.script_args=a,b", "training_cfg.run.nodes=1"
    sweep = written_sweep(shared_launcher, *k8s.overrides(), *points, "env_vars.MY_TOKEN=x")
    control.submit(sweep, {"MY_TOKEN": "x"})
    assert [stage.state for stage in ended(run).values()] == ["succeeded", "skipped"]
    control.cancel(Run.open(run))

    # Lone stages need no sequencer. Without one, the launcher deletes their Secrets.
    assert control.wait(sweep).state == "succeeded"
    assert not k8s.kubectl("get", "secrets", "-l", selector(sweep.runs[0].folder), "-o", "name")
    assert control.cancel(sweep).state == "succeeded"


def test_doctor_finds_what_is_missing(k8s, shared_launcher):
    shared_launcher.cli("doctor", *k8s.overrides(), "instance_type=h100x8")
    wrong = [
        "cluster.persistent_volume_claims=[{claimName: absent, mountPath: /data}]",
        "instance_type=p5.48xlarge",
        "recipes.trainer.num_nodes=2",
    ]
    answer = shared_launcher.cli("doctor", *k8s.overrides(False), *wrong, "--json", expect=3).stdout
    misses = [finding["subject"] for finding in json.loads(answer)["findings"] if not finding["ok"]]
    assert misses == ["2 x p5.48xlarge for training", "the claim absent"]


def start_workers(k8s, job):
    """Makes a pod and a Service for each, as the Training Operator does. It adds no init container without a master."""
    [(role, workers)] = job["spec"]["pytorchReplicaSpecs"].items()
    assert role == "Worker"
    for index in range(workers["replicas"]):
        labels = workers["template"]["metadata"]["labels"] | {
            "training.kubeflow.org/replica-index": str(index)
        }
        metadata = {"name": f"{job['metadata']['name']}-worker-{index}", "labels": labels}
        service = {"clusterIP": "None", "selector": labels}
        k8s.create(
            {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": workers["template"]["spec"]},
            {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service},
        )


@pytest.mark.parametrize("kind", ["PyTorchJob", "TrainJob", "JobSet"])
def test_an_operators_kind_passes_its_crd_is_released_and_its_pod_runs(k8s, write, kind):
    with pytest.raises(ClusterError, match="Install its operator"):
        submit(write("", f"cluster.kind={kind}"))
    k8s.install_crd(f"{kind.lower()}s")
    large = ["instance_type=p5.48xlarge", "training_cfg.run.nodes=4", "training_cfg.run.time_limit=4h"]
    large += [
        "cluster.queue_name=q",
        "cluster.label_selector.required={zone: [a]}",
        f"training_cfg.run.name={'x' * 99}",
    ]
    run = submit(write("", f"cluster.kind={kind}", *large))
    assert len(k8s.objects(run, kind)) == 1
    control.cancel(Run.open(run))

    # No operator runs here, so the test does its part: it starts the pods, and marks the object as finished.
    nodes = 2 if kind == "PyTorchJob" else 1
    run = submit(write("", f"cluster.kind={kind}", *CHAIN, f"custom.run.nodes={nodes}", key="custom"))

    def once_released(stage):
        (item,) = k8s.objects(run, kind, stage=stage)
        return item["metadata"]["labels"][kueue.LABEL] == kueue.QUEUE and item

    item = until(lambda: once_released("custom"))
    if kind == "PyTorchJob":
        start_workers(k8s, item)
    else:
        template = KINDS[kind].pod_template(item)
        index = {"batch.kubernetes.io/job-completion-index": "0"}
        template["metadata"] |= {"generateName": "pod-", "annotations": index}
        k8s.create({"apiVersion": "v1", "kind": "Pod", **template})
    until(lambda: stages(run)["custom"].state == "succeeded")
    assert not once_released("conversion")
    done = {"PyTorchJob": "Succeeded", "TrainJob": "Complete", "JobSet": "Completed"}[kind]
    condition = {"type": done, "status": "True", "reason": "Done", "message": ""}
    status = {"conditions": [condition | {"lastTransitionTime": "2026-01-01T00:00:00Z"}]}
    patch = ("--subresource=status", "--type=merge", "-p", json.dumps({"status": status}))
    k8s.kubectl("patch", Run.open(run).job_id("custom"), *patch)
    until(lambda: once_released("conversion"))
    control.cancel(Run.open(run))
    assert k8s.objects(run) == k8s.objects(run, kind) == []


def test_a_rayjob_passes_its_crd_and_can_be_submitted_and_cancelled(launcher, k8s):
    k8s.install_crd("rayjobs")
    shape = ("instance_type=h100x8", "recipes.trainer.num_nodes=3", "env_vars.A_TOKEN=t0ps3cret")
    run = launcher.launch("pipeline=tiny", *k8s.overrides(), "cluster.kind=RayJob", *shape)
    specs = {
        item["metadata"]["name"].rpartition("-")[2]: item["spec"] for item in k8s.objects(run, "rayjobs")
    }
    assert len(specs) == 3
    cluster = specs["training"]["rayClusterSpec"]
    assert (cluster["authOptions"]["mode"], cluster["workerGroupSpecs"][0]["replicas"]) == ("token", 2)
    assert launcher.status(run)["state"] == "pending"
    launcher.cli("cancel", run)
    assert k8s.objects(run, "rayjobs") == []

    manifest = (run / "training/manifest.yaml").read_text()
    strict = ("create", "--dry-run=server", "--validate=strict", "-f", "-")
    assert k8s.kubectl(*strict, stdin=manifest)
    assert not k8s.kubectl(*strict, stdin=manifest.replace("minReplicas", "leastReplicas"), check=False)


def test_on_nodes_puts_a_pod_on_each_node_that_is_wanted(launcher, k8s):
    visit = ("on-nodes", "command", *k8s.overrides(volume=False))
    [node] = json.loads(launcher.cli(*visit, "run=echo hello", "--gpus-only", "--json").stdout)["nodes"]
    assert (node["state"], node["output"][0]) == ("succeeded", "hello")
    assert "node 0 (on-nodes-" in launcher.cli(*visit, "run=false", expect=1).stderr
    assert (
        "no live node"
        in launcher.cli(*visit, "run=true", "cluster.label_selector.required.a=b", expect=3).stderr
    )


def test_a_short_pod_whose_phase_is_still_pending_gives_its_log(launcher, k8s, monkeypatch):
    """Kubernetes shows this for a second or so. The test holds a finished run in that moment."""
    once = (*launcher.script("print('hello')"), "training_cfg.run.nodes=1")
    run = launcher.launch(*once, *k8s.overrides(volume=False))
    launcher.cli("wait", run)
    until(lambda: k8s.objects(run, "pods")[0]["status"]["phase"] == "Succeeded")
    call = Api.call

    def a_moment_earlier(*arguments, **query):
        answer = call(*arguments, **query)
        if answer["kind"] == "Job":
            answer["status"] = {"active": 1}
        for pod in answer["items"] if answer["kind"] == "PodList" else ():
            pod["status"]["phase"] = "Pending"
        return answer

    monkeypatch.setattr(Api, "call", a_moment_earlier)
    assert "hello" in LogReader(Run.open(run), ["training"]).new_lines()
