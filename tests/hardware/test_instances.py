import os

import pytest

from launcher.hardware.detection import detect_instance


def job_on(launcher, instance_type, *more):
    return launcher.plan(
        "training_cfg.run.name=x", "cluster=slurm", f"instance_type={instance_type}", *more
    ).jobs[0]


@pytest.mark.parametrize(
    ("instance_type", "stage_class", "processes"),
    [
        ("p5.48xlarge", "ScriptGpu", 8),
        ("ml.P5.48xlarge", "ScriptGpu", 8),
        ("g5.12xlarge", "ScriptGpu", 4),
        ("g5.16xlarge", "ScriptGpu", 1),
        ("g6f.large", "ScriptGpu", 1),
        ("p6-b200.48xlarge", "ScriptGpu", 8),
        ("h100x8", "ScriptGpu", 8),
        ("a100-80gx4", "ScriptGpu", 4),
        ("mi300xx8", "ScriptGpu", 8),
        ("trn1.32xlarge", "ScriptTrainium", 32),
        ("trn2.48xlarge", "ScriptTrainium", 64),
        ("m5.xlarge", "ScriptCpu", 1),
        ("inf2.48xlarge", "ScriptCpu", 1),
        ("cpu", "ScriptCpu", 1),
    ],
)
def test_class_and_processes_follow_the_instance(launcher, instance_type, stage_class, processes):
    job = job_on(launcher, instance_type)
    assert (job.stage_class, job.processes_per_node) == (stage_class, processes)


@pytest.mark.parametrize(
    ("instance_type", "device", "processes"),
    [
        ("p9.48xlarge", "gpu", 6),
        ("g9.xlarge", "gpu", 6),
        ("trn9.48xlarge", "trainium", 6),
        ("q9.large", "cpu", 1),
    ],
)
def test_a_described_type_follows_the_family_rule(launcher, instance_type, device, processes):
    job = job_on(launcher, instance_type, "instance.devices=6")
    assert (job.device, job.processes_per_node) == (device, processes)


def test_the_plan_says_when_accelerators_go_unused(launcher):
    assert "Inferentia2" in job_on(launcher, "inf2.xlarge").notes[0]


def test_unpaired_neuron_cores_double_the_processes(launcher):
    assert job_on(launcher, "trn2.48xlarge", "env_vars.NEURON_LOGICAL_NC_CONFIG=1").processes_per_node == 128


def test_fabric_variables_follow_the_instance_and_the_users_win(launcher):
    gpu = job_on(launcher, "p5.48xlarge", "env_vars.NCCL_DEBUG=INFO")
    assert gpu.default_env == {
        "FI_PROVIDER": "efa",
        "FI_EFA_FORK_SAFE": "1",
        "NCCL_SOCKET_IFNAME": "^docker,lo,veth",
    }
    assert gpu.env["NCCL_DEBUG"] == "INFO"
    assert "FI_PROVIDER" not in job_on(launcher, "g5.4xlarge").default_env
    assert "FI_PROVIDER" not in job_on(launcher, "h100x8").default_env
    assert {"FI_EFA_USE_DEVICE_RDMA", "NEURON_RT_ROOT_COMM_ID"} < set(
        job_on(launcher, "trn1.32xlarge").default_env
    )


def test_this_machines_gpus_are_detected(launcher, monkeypatch):
    rows = "".join(f"echo '{n}, GPU-{n}abc, NVIDIA H100, 81559'\n" for n in range(4))
    launcher.write("bin/nvidia-smi", f"#!/bin/sh\n{rows}").chmod(0o755)
    monkeypatch.setenv("PATH", f"{launcher.folder / 'bin'}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    job = launcher.plan("training_cfg.run.name=x").jobs[0]
    assert (job.device, job.processes_per_node, job.instance.device_memory_mib) == ("gpu", 4, 81559)
    assert detect_instance({"CUDA_VISIBLE_DEVICES": "1,GPU-3"}).device_count == 2
    assert detect_instance({"CUDA_VISIBLE_DEVICES": ""}).device == "cpu"
