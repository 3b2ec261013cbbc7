"""What a dry run writes for Kubernetes, and what it refuses."""

import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from launcher.clusters.image import DEFAULT_IMAGE
from launcher.clusters.k8s import payload
from launcher.clusters.k8s.names import stage_label
from tests.support import awkward
from tests.support.driver import ROOT
from tests.support.hub_mirror import FROM_THE_HUB
from tests.support.sweeps import with_shared_stage, written_sweep

CHECK = ("training_cfg.run.name=x", "cluster=k8s")
CLAIM = "cluster.persistent_volume_claims=[{claimName: fsx, mountPath: /data}]"
TINY = ("pipeline=tiny", "cluster=k8s", CLAIM)


def objects(run, name="training/manifest.yaml"):
    return {item["kind"]: item for item in yaml.safe_load_all((run / name).read_text())}


def pod(run, name="training/manifest.yaml"):
    return objects(run, name)["Job"]["spec"]["template"]["spec"]


@pytest.mark.slow
def test_a_bare_launch_renders_without_the_client_and_warns_that_nothing_lasts(launcher):
    done = launcher.cli(*CHECK, "dry_run=true", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert not re.search(r"\| +(kubernetes|urllib3|torch)$", done.stderr, re.MULTILINE)
    assert "warning: no volume holds the results" in done.stderr
    (run,) = launcher.results.iterdir()
    job = objects(run)["Job"]["spec"]
    assert (job["completionMode"], job["completions"], job.get("suspend")) == ("Indexed", 2, None)
    assert pod(run)["containers"][0]["image"] == DEFAULT_IMAGE
    assert sorted(file.name for file in run.glob("k8s/*.yaml")) == [
        "files.yaml",
        "runtime.yaml",
        "secrets.yaml",
    ]


def test_the_default_and_the_baked_image_have_the_tested_torch():
    version = re.search(r"^torch==(.+)$", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[1]
    assert DEFAULT_IMAGE.startswith(f"pytorch/pytorch:{version}-")
    assert (
        f"ARG BASE={DEFAULT_IMAGE.replace('runtime', 'devel')}\n" in (ROOT / "docker/Dockerfile").read_text()
    )
    command = [sys.executable, ROOT / "docker/requirements.py", ROOT / "pyproject.toml", "all"]
    listed = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert {"transformers", "deepspeed"} <= set(listed)
    assert not [name for name in listed if name.startswith("recipe-launcher")]


def test_a_chain_is_suspended_and_its_role_names_only_its_stages(launcher):
    run = launcher.dry_run(*TINY, "env_vars.MY_TOKEN=very-secret-value")
    jobs = [objects(run, file)["Job"] for file in run.glob("*/manifest.yaml")]
    assert [job["spec"]["suspend"] for job in jobs] == [True] * 3
    rule, secret = objects(run, "k8s/role.yaml")["Role"]["rules"]
    assert (secret["resourceNames"], secret["verbs"]) == ([f"{run.name}-secrets"], ["delete"])
    assert sorted(rule["resourceNames"]) == sorted(job["metadata"]["name"] for job in jobs)
    assert rule["verbs"] == ["get", "patch"]
    assert "persistentVolumeClaim" not in str(pod(run, "k8s/sequencer.yaml"))
    assert not [f for f in run.rglob("*") if f.is_file() and b"very-secret-value" in f.read_bytes()]
    subprocess.run([Path(sys.executable).with_name("shellcheck"), run / "submit.sh"], check=True)


@pytest.mark.parametrize(
    ("overrides", "limits"),
    [
        (["instance_type=p5.48xlarge"], {"nvidia.com/gpu": "8", "vpc.amazonaws.com/efa": "32"}),
        (["instance_type=p5.48xlarge", "training_cfg.run.nodes=1"], {"nvidia.com/gpu": "8"}),
        (["instance_type=trn1.32xlarge"], {"aws.amazon.com/neuron": "16", "vpc.amazonaws.com/efa": "8"}),
        (
            [
                "instance_type=p5.48xlarge",
                "cluster.resources={vpc.amazonaws.com/efa: 0}",
                "cluster.memory=1Ti",
            ],
            {"nvidia.com/gpu": "8", "memory": "1Ti"},
        ),
    ],
)
def test_resources_follow_from_the_instance(launcher, overrides, limits):
    assert pod(launcher.dry_run(*CHECK, *overrides))["containers"][0]["resources"]["limits"] == limits


def test_lists_can_be_set_by_index_and_labels_by_their_dotted_names(launcher):
    run = launcher.dry_run(
        *CHECK,
        "+cluster.persistent_volume_claims.0.claimName=fsx",
        "+cluster.persistent_volume_claims.0.mountPath=data",
        "cluster.custom_labels.example.com/version=1.10",
        "cluster.label_selector.required.topology.kubernetes.io/zone=[a]",
    )
    spec = pod(run)
    assert {"claimName": "fsx"} in [volume.get("persistentVolumeClaim") for volume in spec["volumes"]]
    assert objects(run)["Job"]["metadata"]["labels"]["example.com/version"] == "1.10"
    assert "topology.kubernetes.io/zone" in str(spec["affinity"])


def test_settings_reach_the_pod(launcher):
    run = launcher.dry_run(
        *CHECK,
        "cluster.custom_labels={team: '1e5', flag: 'y'}",
        "cluster.queue_name=q",
        "cluster.priority_class_name=high",
        "cluster.label_selector={required: {zone: [a, b]}, preferred: {disk: ssd}, weights: [7]}",
        "cluster.persistent_volume_claims=[null]",
        "cluster.volumes=[{volumeName: nvme, hostPath: /opt/nvme, mountPath: /scratch}]",
        "cluster.results_dir=/scratch/runs/",
        "container_mounts=[null]",
        "cluster.tolerations=[{key: spot}]",
        "cluster.image_pull_secrets=registry",
        "cluster.cleanPodPolicy=All",
        "cluster.pod_patch={hostIPC: true, containers: [{name: main, env: [{name: A, value: b}]}]}",
    )
    job, spec = objects(run)["Job"], pod(run)
    assert (job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"], job["spec"]["suspend"]) == ("q", True)
    assert job["spec"]["ttlSecondsAfterFinished"] == 300
    assert 'team: "1e5"' in (text := (run / "training/manifest.yaml").read_text())
    assert 'flag: "y"' in text
    affinity = spec["affinity"]["nodeAffinity"]
    (term,) = affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    assert term["matchExpressions"] == [{"key": "zone", "operator": "In", "values": ["a", "b"]}]
    assert affinity["preferredDuringSchedulingIgnoredDuringExecution"][0]["weight"] == 7
    assert (spec["priorityClassName"], spec["hostIPC"]) == ("high", True)
    assert spec["tolerations"] == [{"key": "spot", "operator": "Exists"}]
    assert spec["imagePullSecrets"] == [{"name": "registry"}]
    assert {"name": "nvme", "hostPath": {"path": "/opt/nvme"}} in spec["volumes"]
    (container,) = spec["containers"]
    assert container["command"][-1] == f"/scratch/runs/{run.name}/training"
    assert {"A", "NNODES"} <= {variable["name"] for variable in container["env"]}


@pytest.mark.parametrize("kind", ["JobSet", "TrainJob", "PyTorchJob", "RayJob"])
def test_whatever_an_operator_makes_names_the_queue(launcher, kind):
    def templates(part):
        for key, child in part.items() if isinstance(part, dict) else enumerate(part):
            yield from [child] if key == "template" else ()
            yield from templates(child) if isinstance(child, dict | list) else ()

    run = launcher.dry_run(*CHECK, CLAIM, f"cluster.kind={kind}", "container=ray", "cluster.queue_name=q")
    queues = {
        each["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] for each in templates(objects(run)[kind])
    }
    assert queues == {"q"}


def test_the_sequencer_takes_nothing_of_a_queues_quota_and_none_of_its_limits(launcher):
    limit = "cluster.custom_labels={kueue.x-k8s.io/max-exec-time-seconds: 60}"
    run = launcher.dry_run(*TINY, "cluster.queue_name=q", "cluster.cpu=96", limit)
    resources = pod(run, "k8s/sequencer.yaml")["containers"][0]["resources"]
    assert resources == {"requests": {"cpu": "0"}, "limits": {"cpu": "1"}}
    assert "max-exec-time" not in (run / "k8s/sequencer.yaml").read_text()


@pytest.mark.parametrize("name", ["My_Run.v1", "x" * 200, "2024", "学習"])
def test_any_run_name_leaves_room_for_the_longest_pod_name(launcher, name):
    run = launcher.dry_run(*TINY, f"recipes.run.name={name}")
    job = objects(run, "data_preparation/manifest.yaml")["Job"]["metadata"]["name"]
    assert re.fullmatch(r"[a-z][a-z0-9-]{0,62}", f"{job}-node-0-9999-abcde")
    assert run.name[-5:] in job


def test_stages_whose_names_are_alike_get_objects_of_their_own():
    names = [
        "a_b",
        "a__b",
        "a_b_",
        "ab",
        "sequencer",
        "reader",
        "x" * 30,
        "x" * 29 + "y",
        "x" * 15 + "_" + "y" * 14,
    ]
    labels = [stage_label(name) for name in names]
    assert len({*labels, "sequencer", "reader"}) == len(names) + 2
    assert all(re.fullmatch(r"[a-z][a-z0-9-]{0,18}[a-z0-9]", label) for label in labels)
    assert stage_label("data_preparation") == "data-preparation"


def test_the_role_of_a_sweeps_sequencer_names_the_stages_of_its_runs(launcher):
    sweep = written_sweep(launcher, *with_shared_stage(launcher, "a,b"), "cluster=k8s", CLAIM)
    jobs = [objects(file.parent, file.name)["Job"] for file in launcher.results.glob("*/[cd]*/manifest.yaml")]
    rule, _ = objects(sweep.folder, "k8s/role.yaml")["Role"]["rules"]
    assert sorted(rule["resourceNames"]) == sorted(job["metadata"]["name"] for job in jobs)
    awkward.shellcheck(sweep.folder, sweep.shared.folder)


def test_a_small_local_input_travels_and_appears_at_its_own_path(launcher):
    data = launcher.write("data/train.jsonl", b'{"text": "\xff"}\r\n')
    run = launcher.dry_run("cluster=k8s", f"recipes.model.data.train_dir={data.parent}")
    data.unlink()
    (mount,) = [mount for mount in pod(run)["containers"][0]["volumeMounts"] if "subPath" in mount]
    assert mount["mountPath"] == str(data)
    assert payload.packed(run)[mount["subPath"]] == b'{"text": "\xff"}\r\n'


@pytest.mark.slow
def test_a_trainjobs_mounts_differ_in_name(launcher):
    data = launcher.write("data/train.jsonl", '{"text": "a"}\n')
    run = launcher.dry_run("cluster=k8s", "cluster.kind=TrainJob", f"recipes.model.data.train_dir={data}")
    (patch,) = objects(run)["TrainJob"]["spec"]["runtimePatches"]
    (job,) = patch["trainingRuntimeSpec"]["template"]["spec"]["replicatedJobs"]
    spec = job["template"]["spec"]["template"]["spec"]
    mounts = spec["containers"][0]["volumeMounts"]
    assert sorted(mount["name"] for mount in mounts) == sorted({volume["name"] for volume in spec["volumes"]})
    assert str(data) in [mount["mountPath"] for mount in mounts]


def test_a_variable_in_pod_patch_is_text_as_typed(launcher):
    patch = (
        "cluster.pod_patch={containers: [{name: main, env: [{name: A, value: 5}, {name: B, value: 1.10}]}]}"
    )
    found = pod(launcher.dry_run(*CHECK, patch))["containers"][0]["env"]
    assert [one["value"] for one in found if one["name"] in "AB"] == ["5", "1.10"]


def test_what_is_too_large_to_travel_is_refused_with_the_ways_out(launcher):
    noise = random.Random(0).randbytes(1_100_000)
    data = launcher.write("data/train.jsonl", noise)
    message = launcher.refused("cluster=k8s", f"recipes.model.data.train_dir={data}")
    assert re.search("train_dir.*only on this machine.*persistent_volume_claims", message)

    script = launcher.script("print(1)")
    launcher.write("training_cfg/table.txt", "compresses well\n" * 100_000)
    assert payload.packed(launcher.dry_run("cluster=k8s", *script))
    launcher.write("training_cfg/weights.bin", noise)
    assert re.search(r"ConfigMap.*weights\.bin.*git\.\*", launcher.refused("cluster=k8s", *script))


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["pipeline=tiny"], "cluster.persistent_volume_claims: stages hand their outputs on"),
        (["pipeline=tiny", CLAIM, "cluster.results_dir=/elsewhere"], "cluster.results_dir: stages"),
        ([CLAIM, "recipes.exp_manager.exp_dir=/home/me"], "lies on no writable volume"),
        ([CLAIM, "recipes.model.data.train_dir=/dta/train"], "neither on a volume nor on this machine"),
        ([CLAIM, "container=mine", "recipes.model.data.train_dir=data/chat.jsonl"], "nor on this machine"),
        ([CLAIM, "container_mounts=[/x:/data]"], "two volumes are mounted at /data"),
        (["cluster.persistentVolumeClaims=[]"], "Did you mean persistent_volume_claims"),
        (["cluster.namespace=My_Team"], "lower-case"),
        (["cluster.custom_labels.owner=a b"], "Put free text in annotations"),
        (["cluster.memory=64"], "needs a unit"),
        (["cluster.label_selector.weights=[1]"], "1 weights for 0 preferred"),
        (["cluster.pod_patch={containers: [{image: x}]}"], "items have a name"),
        (
            ["cluster.pod_patch={containers: [{name: main, env: [{name: API_KEY, value: x}]}]}"],
            "Set it in env_vars",
        ),
        (["cluster.kind=TrainJob", "cluster.priority_class_name=high"], "a TrainJob cannot set this"),
        (["after=Not_A_Job"], "neither a run nor the name of a Job"),
    ],
)
def test_mistakes_are_refused(launcher, overrides, words):
    assert words in launcher.refused("cluster=k8s", *overrides)


def test_an_absolute_path_that_only_the_image_can_have_gets_a_warning(launcher):
    absent = "container=mine", "recipes.model.data.train_dir=/corpus/chats.jsonl"
    shown = launcher.cli("cluster=k8s", CLAIM, *absent, "dry_run=true")
    assert "/corpus/chats.jsonl is neither on this machine nor under a mount" in shown.stdout + shown.stderr


def test_a_rayjob_names_a_release_that_kuberay_probes_without_wget(launcher):
    run = launcher.dry_run(
        *launcher.script("")[:1],
        "training_cfg.launcher=ray",
        "cluster=k8s",
        "cluster.kind=RayJob",
        "container=img",
        "cluster.persistent_volume_claims=[{claimName: a, mountPath: /data}]",
    )
    version = objects(run)["RayJob"]["spec"]["rayClusterSpec"]["rayVersion"]
    assert tuple(map(int, version.split("."))) >= (2, 53)


def test_the_prefetch_pod_reaches_the_hub_and_the_nodes_as_the_stages_do(launcher):
    containers = "[{name: main, envFrom: [{secretRef: {name: hub}}]}]"
    patch = f"cluster.pod_patch={{nodeSelector: {{pool: gpu}}, containers: {containers}}}"
    run = launcher.dry_run(*FROM_THE_HUB, "cluster=k8s", CLAIM, patch, "env_vars.WANDB_API_KEY=s3cret")
    [main] = pod(run, "k8s/prefetch.yaml")["containers"]
    assert main["envFrom"] == [{"secretRef": {"name": "hub"}}]
    assert [variable["name"] for variable in main["env"]] == ["HF_TOKEN"]
    for part in ("prefetch", "sequencer"):
        assert pod(run, f"k8s/{part}.yaml")["tolerations"] == [
            {"key": "nvidia.com/gpu", "operator": "Exists"}
        ]


@pytest.mark.parametrize(
    "override",
    [
        "cluster.prefetch=false",
        "instance_type=cpu",
        "env_vars.HF_HOME=/tmp/cache",
        "cluster.persistent_volume_claims=[]",
    ],
)
def test_nothing_is_fetched_ahead_where_that_would_spare_no_gpu(launcher, override):
    run = launcher.dry_run(*FROM_THE_HUB, "cluster=k8s", CLAIM, override)
    assert not (run / "k8s/prefetch.yaml").exists()
