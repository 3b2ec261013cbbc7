import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from launcher.hardware.instance import CPU, Instance
from launcher.plan import Job, Variable
from launcher.settings.kinds import Device
from launcher.settings.launchers import LauncherSettings
from launcher.settings.script import ScriptSettings
from launcher.stages import commands
from launcher.stages.launchers.choice import check_launcher, with_launcher

ROOT = Path(__file__).parents[2]
GPUS = Instance("h100x8", Device.GPU, 8)
AWKWARD = [
    "--",
    "--n",
    "--module",
    "-m",
    "-h",
    "a b",
    "",
    "$local_rank",
    "${local_rank}",
    "$$",
    "$(x)",
    "`x`",
]
AWKWARD += ["'\"", "%s #", "007", "two\nlines", "模型", "--num_processes=9", "--"]
REPORT = """
import json, os, sys, torch
torch.distributed.init_process_group("gloo")
total = torch.tensor(int(os.environ["RANK"]) + 1)
torch.distributed.all_reduce(total)
with open(f"rank-{os.environ['RANK']}.json", "w") as file:
    json.dump({"arguments": sys.argv[1:], "total": int(total), "env": dict(os.environ)}, file)
torch.distributed.destroy_process_group()
"""


def job_for(launcher, flags=None, *, instance=CPU, nodes=1, processes=None, program=("train.py",)):
    settings = ScriptSettings(launcher=launcher, accelerate_launch_args=flags or {})
    assert not list(check_launcher(settings, "training_cfg", processes))
    base = Job("training", "X", instance, nodes=nodes, processes_per_node=processes or instance.processes)
    return with_launcher(base, settings, program)


def faults(flags, launcher="accelerate", key="training_cfg", processes=None):
    model = LauncherSettings if key == "recipes" else ScriptSettings
    settings = model(launcher=launcher, accelerate_launch_args=flags)
    return " ".join(map(str, check_launcher(settings, key, processes)))


def config_of(job):
    return yaml.safe_load(job.files["accelerate.yaml"])


def on_node(job, folder, node=0, port=1):
    """The command and environment of one node."""
    for name, text in job.files.items():
        (folder / name).write_text(text)
    env = {"NNODES": job.nodes, "NODE_RANK": node, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    env |= {"LAUNCHER_STAGE_DIR": folder, "PYTHONPATH": ROOT, "OMP_NUM_THREADS": 1, **job.env}
    env = {name: str(value) for name, value in env.items()}
    _, *words = (env[w.name] + w.suffix if isinstance(w, Variable) else w for w in job.command)
    return [sys.executable, *words], env


@pytest.mark.slow
def test_accelerate_reads_the_flags_and_the_default_config_as_meant(tmp_path):
    from accelerate.commands.launch import _validate_launch_command, launch_command_parser
    from accelerate.utils import prepare_multi_gpu_env

    flags = {"--dynamo-use-fullgraph": True, "debug": False, "env": ["A=1", "B=2"], "gpu_ids": [2, 3]}
    flags |= {"mixed_precision": False, "megatron_lm_no_save_optim": False, "role": "-x", "tee": None}
    flags |= {"fsdp_reshard_after_forward": False}
    command, _ = on_node(job_for("accelerate", flags, instance=GPUS, nodes=2), tmp_path, node=1)
    read, *_ = _validate_launch_command(launch_command_parser().parse_args(command[4:]))
    assert (read.dynamo_use_fullgraph, read.debug, read.env) == (True, False, ["A=1", "B=2"])
    assert (read.mixed_precision, read.megatron_lm_no_save_optim, read.role) == ("no", False, "-x")
    env = prepare_multi_gpu_env(read)
    assert (read.nnodes, read.nproc_per_node, read.node_rank, read.gpu_ids) == ("2", "8", 1, "2,3")
    assert (env["ACCELERATE_USE_FSDP"], env["FSDP_VERSION"]) == ("true", "2")
    assert env["FSDP_RESHARD_AFTER_FORWARD"] == "false"


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ({"mixed_precison": "bf16"}, "Did you mean mixed_precision?"),
        ({"mixed_precision": "bfloat16"}, "Known: bf16, fp16, fp8, no"),
        ({"use_fsdp": "perhaps"}, "is a switch"),
        ({"use_fsdp": True, "use_deepspeed": True}, "Keep one"),
        ({"num_processes": 2}, "run.ntasks_per_node"),
        ({"role": {"a": 1}}, "takes a value"),
        ({"config_file": "no/such.yaml"}, "No such file"),
    ],
)
def test_a_wrong_accelerate_flag_is_refused_with_its_cure(flags, said):
    assert said in faults(flags)
    assert faults(flags).startswith("training_cfg.accelerate_launch_args")


def test_settings_that_would_be_ignored_are_refused():
    assert "Set training_cfg.launcher=accelerate" in faults({"debug": True}, launcher="torchrun")
    assert "one process a node, but 2" in faults({}, launcher="python", processes=2)
    assert "a recipe shards itself" in faults({"use_fsdp": True}, key="recipes")


def test_several_gpus_get_fsdp_unless_something_else_decides():
    def kind(flags=None, **shape):
        return config_of(job_for("accelerate", flags, **{"instance": GPUS, **shape}))["distributed_type"]

    assert kind() == kind(processes=1, nodes=2) == "FSDP"
    assert kind(processes=1) == kind(instance=CPU, processes=2) == "MULTI_GPU"
    assert kind({"multi_gpu": True}) == kind({"use_fsdp": False}) == "MULTI_GPU"
    assert kind(program=commands.workload("training")) == "MULTI_GPU"


def test_the_users_config_file_travels_with_the_job_and_needs_no_ssh(tmp_path):
    theirs = {"distributed_type": "DEEPSPEED", "deepspeed_config": {"zero_stage": 3}}
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(theirs))
    job = job_for("accelerate", {"config_file": str(tmp_path / "mine.yaml")}, instance=GPUS, nodes=2)
    assert config_of(job) == theirs
    assert "--deepspeed_multinode_launcher=standard" in job.command


def test_one_python_process_is_given_all_the_gpus():
    assert job_for("python", instance=GPUS).devices_per_node == 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "nodes", "program"),
    [
        ("accelerate", 1, ["report.py"]),
        ("accelerate", 2, ["-m", "report"]),
        ("deepspeed", 1, ["report.py"]),
        ("deepspeed", 2, ["-m", "report"]),
        ("python", 2, ["report.py"]),
    ],
)
def test_two_ranks_join_and_get_their_arguments_byte_for_byte(tmp_path, launcher, nodes, program):
    (tmp_path / "report.py").write_text(REPORT)
    job = job_for(launcher, nodes=nodes, processes=2 // nodes, program=[*program, *AWKWARD])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    inherited = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": "5,7"}
    started = [
        subprocess.Popen(command, env=inherited | env, cwd=tmp_path)
        for command, env in (on_node(job, tmp_path, node, port) for node in range(nodes))
    ]
    try:
        assert [process.wait(timeout=300) for process in started] == [0] * nodes
    finally:
        for process in started:
            process.terminate()
    for rank in range(2):
        seen = json.loads((tmp_path / f"rank-{rank}.json").read_text())
        assert (seen["arguments"], seen["total"]) == (AWKWARD, 3)
        place = [seen["env"][name] for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_RANK")]
        assert place == ["2", str(2 // nodes), str(rank // nodes)]
        assert seen["env"]["CUDA_VISIBLE_DEVICES"].startswith("5")
