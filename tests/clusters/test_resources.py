"""Large jobs ask every back end for what their model needs, and small ones for nothing."""

import json
import re
import subprocess

import pytest
import yaml

from launcher import api
from launcher.agent import cancellation
from launcher.bootstrap.ray.sizing import enlarged
from launcher.clusters import local
from launcher.hardware.instance import Instance
from launcher.plan import Resources
from tests.support.testbeds import slurm_cluster
from validations.errors import ClusterError

GIB = 2**30
LARGE = ("recipes=llama3/70b_finetune", "stages=[training,export]")
K8S = ("cluster=k8s", "cluster.persistent_volume_claims=[{claimName: fsx, mountPath: /data}]")
SAGEMAKER = "cluster.sm_jobs_config"
# 70.6B parameters in fp32 are 263 GiB.
ONNX = "export.formats=[onnx]"
# Two of its blocks, its embeddings and its head are 39 GiB.
HUGE = ("stages=[export]", "export.model.hf_model_name_or_path=meta-llama/Llama-3.1-405B")


def pod(run, stage):
    return list(yaml.safe_load_all((run / stage / "manifest.yaml").read_text()))[-1]["spec"]["template"][
        "spec"
    ]


def asked(run, stage):
    resources = pod(run, stage)["containers"][0].get("resources", {})
    return [
        {k: v for k, v in resources.get(part, {}).items() if "/" not in k} for part in ("requests", "limits")
    ]


def sbatch(run, stage):
    return dict(
        re.findall(r"^#SBATCH --([\w-]+)=(.*)", (run / stage / "job.sbatch").read_text(), re.MULTILINE)
    )


def host(run, stage):
    found = json.loads((run / stage / "request.json").read_text())["ResourceConfig"]
    return found["InstanceType"], found["VolumeSizeInGB"]


@pytest.mark.parametrize("pipeline", ["tiny", "tiny_rlhf"])
def test_small_jobs_ask_for_nothing(launcher, pipeline):
    assert {job.resources for job in launcher.plan(f"pipeline={pipeline}", *K8S).jobs} == {Resources()}


def test_pods_request_without_a_limit_and_get_time_for_their_checkpoint(launcher):
    run = launcher.dry_run(*LARGE, *K8S)
    assert asked(run, "training") == [{"cpu": "32", "memory": "494Gi"}, {}]
    assert asked(run, "export") == [{"cpu": "2", "memory": "16Gi"}, {}]
    assert [pod(run, stage)["terminationGracePeriodSeconds"] for stage in ("training", "export")] == [
        900,
        120,
    ]
    assert {"name": "LAUNCHER_GRACE_SECONDS", "value": "900"} in pod(run, "training")["containers"][0]["env"]


@pytest.mark.parametrize(
    ("typed", "requests"),
    [
        (["cluster.cpu=3", "cluster.memory=9Gi"], {"cpu": "3", "memory": "9Gi"}),
        (["cluster.resources.cpu=0", "cluster.resources.memory=0"], {}),
        (["cluster.queue_name=q"], {}),
        (
            ["cluster.pod_patch={containers: [{name: main, resources: {limits: {memory: 9Gi}}}]}"],
            {"cpu": "32"},
        ),
    ],
)
def test_what_is_typed_wins_and_a_queue_gets_no_new_resource(launcher, typed, requests):
    run = launcher.dry_run(*LARGE, *K8S, *typed, "cluster.grace_period=2m")
    assert asked(run, "training")[0] == requests
    assert pod(run, "training")["terminationGracePeriodSeconds"] == 120


def test_a_request_leaves_room_on_a_small_node_and_for_the_other_gpus_jobs(launcher):
    lora = ("recipes=llama3/8b_lora", *K8S, "skip_checks=memory", "recipes.trainer.devices=1")
    assert asked(launcher.dry_run(*lora, "instance_type=g5.xlarge"), "training")[0] == {
        "cpu": "2",
        "memory": "12Gi",
    }
    assert launcher.plan(*lora, "instance_type=g4dn.metal").jobs[0].resources.memory_gib <= 384 / 8


def test_slurm_gets_memory_cpus_and_a_warning_within_the_time_limit(launcher):
    run = launcher.dry_run(*LARGE, "cluster=slurm")
    assert sbatch(run, "training").items() >= {"mem": "0", "signal": "B:USR1@900"}.items()
    assert sbatch(run, "export").items() >= {"mem": "21G", "cpus-per-task": "8"}.items()

    typed = ("cluster.cpus_per_task=3", "cluster.sbatch_options.mem-per-cpu=9G", "recipes.run.time_limit=20m")
    run = launcher.dry_run(*LARGE, "cluster=slurm", *typed)
    assert sbatch(run, "training")["signal"] == "B:USR1@300"
    assert (sbatch(run, "export").get("mem"), sbatch(run, "export")["cpus-per-task"]) == (None, "3")


@pytest.mark.cluster
def test_slurm_takes_the_job_at_any_site_and_gives_no_less_than_unasked(launcher):
    def submitted(*overrides):
        model = "export.model.hf_model_name_or_path=meta-llama/Llama-3.1-70B"
        run = launcher.dry_run(
            "stages=[export]", model, "cluster=slurm", "cluster.sbatch_options.begin=now+1day", *overrides
        )
        done = subprocess.run(["bash", run / "submit.sh"], capture_output=True, text=True, check=True)
        job = slurm.job((run / "export/job_id").read_text().strip())
        return *re.search(r"MinCPUsNode=(\d+) MinMemoryNode=(\S+)", job).groups(), "refuses" in done.stderr

    def site(*settings):
        subprocess.run(["scontrol", "update", "PartitionName=gpu", *settings], check=True)

    with slurm_cluster("SelectTypeParameters=CR_Core_Memory") as slurm:
        assert submitted() == ("8", "21G", False)
        # The nodes have 500 GiB, which is less than it would like.
        assert submitted(HUGE[1], ONNX) == ("8", "0", True)
        site("DefMemPerCPU=4096")
        assert submitted() == ("8", "32G", False)
        site("DefMemPerCPU=1024", "MaxCPUsPerNode=4")
        assert submitted() == ("2", "21G", True)


def test_sagemaker_gets_a_disk_and_a_host_for_the_model(launcher):
    run = launcher.dry_run(*LARGE, "cluster=sm_jobs")
    assert (host(run, "training"), host(run, "export")) == (("ml.p5.48xlarge", 100), ("ml.m5.2xlarge", 679))
    run = launcher.dry_run(*HUGE, "cluster=sm_jobs", f"{SAGEMAKER}.volume_size=77")
    assert host(run, "export") == ("ml.m5.4xlarge", 77)

    small = (*HUGE, "cluster=sm_jobs", f"{SAGEMAKER}.cpu_instance_type=m5.2xlarge")
    assert "export needs 41 GiB of memory, and ml.m5.2xlarge has 32 GiB" in launcher.refused(*small)
    assert host(launcher.dry_run(*small, "skip_checks=memory"), "export")[0] == "ml.m5.2xlarge"


def test_ray_reserves_what_its_nodes_can_give(launcher):
    chain = json.loads((launcher.dry_run(*LARGE, "cluster=ray") / "chain.json").read_text())
    export = chain["stages"][-1]

    def bundle(*nodes):
        listed = [{"Alive": True, "Resources": {"CPU": cpus, "memory": gib * GIB}} for cpus, gib in nodes]
        return enlarged(export["bundle"], export["wanted"], 1, listed)

    assert chain["grace_period"] == 900
    assert bundle((2, 10), (64, 500)) == {"CPU": 8, "memory": 21 * GIB}
    assert bundle((2, 10)) == {"CPU": 1, "memory": 9 * GIB}
    assert bundle((0, 500)) == {"CPU": 1}
    typed = launcher.dry_run(*LARGE, "cluster=ray", "cluster.cpus_per_node=1", "cluster.resources.memory=5")
    assert json.loads((typed / "chain.json").read_text())["stages"][-1]["wanted"] == {}


@pytest.mark.parametrize(("typed", "seconds"), [((), 900), (("cluster.grace_period=1m",), 60)])
def test_cancel_waits_as_long_as_the_checkpoint_takes(launcher, typed, seconds):
    run = launcher.dry_run(*LARGE, "cluster=slurm", *typed)
    api.cancel(api.find(run))
    assert cancellation.grace_of(run) == seconds


def test_this_machine_refuses_what_it_cannot_hold(launcher, monkeypatch):
    monkeypatch.setattr(local, "detect_instance", lambda: Instance("cpu", vcpus=2, memory_mib=16384))
    run = api.find(launcher.dry_run(*HUGE))
    with pytest.raises(
        ClusterError, match=r"needs at least 41 GiB of memory, and this machine has 16\.0 GiB"
    ):
        local.LocalCluster(local.LocalSettings()).submit(run, {})


def test_fit_counts_host_memory_and_a_launch_refuses_with_the_arithmetic(launcher):
    launch = (*LARGE, HUGE[1], "cluster=slurm", "export.run.instance_type=g5.2xlarge")
    found = json.loads(launcher.cli("fit", *launch, "--json").stdout)
    training = found["stages"][0]

    assert (found["stage"], found["fits"], found["verdict"]) == ("export", False, "overflow")
    assert training["host_bytes"] == sum(training["host_breakdown"].values())
    assert training["host_breakdown"]["checkpoint copy"] == pytest.approx(training["checkpoint_bytes"] / 4)
    assert training["host_breakdown"]["tensors in transit"] == 8 * 2 * 4 * 128256 * 8192
    arithmetic = (
        "512.0 MiB for processes + 40.4 GiB for tensors in transit = 40.9 GiB, and g5.2xlarge has 32.0 GiB"
    )
    assert arithmetic in launcher.refused(*launch)
    assert launcher.plan(*launch, "skip_checks=memory").jobs


@pytest.mark.parametrize(
    ("overrides", "part", "bytes_a_parameter"),
    [
        (["recipes.model.strategy=ddp"], "whole models", 8 * 4),
        (["recipes.model.strategy=zero3"], "gathered state", 12),
        (["recipes.trainer.accelerator=cpu", "recipes.trainer.devices=8"], "model states", 16),
    ],
)
def test_each_strategy_holds_its_own_share_on_the_host(launcher, capsys, overrides, part, bytes_a_parameter):
    from launcher.cli.fit import fit

    fit(
        [
            "recipes=llama3/8b_finetune",
            "instance_type=p5.48xlarge",
            "recipes.trainer.num_nodes=1",
            *overrides,
            "--json",
        ]
    )
    found = json.loads(capsys.readouterr().out)
    assert found["host_breakdown"][part] == pytest.approx(bytes_a_parameter * found["parameters"])


def test_sharded_qlora_asks_for_the_packed_weights_that_wait_on_the_host(launcher):
    keys = ("recipes.trainer.devices=2", "recipes.model.strategy=fsdp", "instance_type=g6e.12xlarge")
    (job,) = launcher.plan("recipes=llama3/70b_qlora", "cluster=slurm", *keys).jobs
    # The blocks' 68.5B weights take 32 GiB at four bits, beside two processes and their tensors in transit.
    assert job.resources.least_memory_gib == 32 + 4 + 16


def test_onnx_needs_no_more_than_another_format_and_asks_for_room_for_its_check(launcher):
    plain, onnx = (launcher.plan(*LARGE, "cluster=slurm", *more).jobs[-1].resources for more in ([], [ONNX]))
    assert onnx.least_memory_gib == plain.least_memory_gib
    assert onnx.memory_gib > plain.memory_gib + 263
