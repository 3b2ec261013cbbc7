"""`node_setup` and `on-nodes`, on this machine and on Slurm."""

import json
import os
import subprocess

import pytest

from launcher.agent import scratch_disk
from launcher.agent.scratch_disk import StepError, prepare_scratch
from launcher.agent.setup_steps import clear_extension_cache
from tests.support.driver import metrics
from tests.support.file_server import serve
from tests.support.testbeds import unavailable


def steps(*listed):
    """The override, in which keys have no quotes."""
    return f"node_setup=[{', '.join(listed)}]"


@pytest.mark.slow
def test_steps_run_once_on_each_node_in_the_jobs_environment_and_not_again_on_a_restart(launcher):
    crashes_once = "import os, sys; sys.exit(os.environ['LAUNCHER_ATTEMPT'] == '1')"
    note = "{step: command, run: 'echo $NODE_RANK $COLOUR $SHAPE >>../../../notes'}"
    run = launcher.launch(
        *launcher.script(crashes_once),
        steps(note),
        "training_cfg.run.nodes=2",
        "env_vars.COLOUR=red",
        "pre_script=export SHAPE=round",
    )
    assert json.loads((run / "training/status.json").read_text())["attempts"][-1]["number"] == 2
    assert sorted((launcher.results / "notes").read_text().splitlines()) == ["0 red round", "1 red round"]


def test_a_failed_step_fails_the_stage_before_it_starts_and_names_the_node(launcher):
    failing = "{step: command, run: 'echo no room; test $NODE_RANK = 0'}"
    run = launcher.launch(
        *launcher.script("print('started')"), steps(failing), "training_cfg.run.nodes=2", expect=1
    )
    record = json.loads((run / "training/status.json").read_text())
    assert record["reason"].startswith(
        f"node 1: node set-up on {os.uname().nodename} failed: node_setup.0 (command)"
    )
    assert record["reason"].endswith("no room") and record["attempts"] == []


def test_a_step_runs_only_before_its_stages_and_what_it_makes_is_not_looked_for_here(launcher):
    fetch = "{step: fetch_model, source: owner/name, path: /scratch/model, stages: [evaluation]}"
    here = launcher.write("data.jsonl", "")
    plan = launcher.plan(
        "pipeline=tiny",
        steps(fetch),
        "evaluation.model.hf_model_name_or_path=/scratch/model",
        f"evaluation.data.train_dir={here}",
    )
    assert ["node_setup.json" in job.files for job in plan.jobs] == [False, False, True]
    assert list(plan.jobs[2].reads.values()) == [(str(here),)]
    assert "huggingface_hub" in plan.jobs[2].packages


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("fetch_modle", "Did you mean fetch_model?"),
        ("{path: /a}", "needs the key `step`"),
        ("{step: nvme, path: /scratch}", "node_setup.0.device: needs a value"),
        ("{step: nvme, device: /dev/x, path: /}", "must be an absolute path on the node"),
        ("{step: fetch_model, path: /a}", "node_setup.0.source = []: there is nothing to download"),
        ("{step: fetch_model, path: /a, source: a/b, revison: c}", "Did you mean revision?"),
        ("{step: fetch_dataset, path: /a, data: {train_dir: a/b}}", "tokenizer.name_or_path"),
        ("{step: command, run: ls, stages: [trainig]}", "Did you mean training?"),
    ],
)
def test_a_wrong_step_is_refused(launcher, step, message):
    assert message in launcher.refused(steps(step))


def test_clearing_the_extension_cache_removes_builds_and_nothing_else(launcher, monkeypatch):
    for name in ("XDG_CACHE_HOME", "TORCH_EXTENSIONS_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(launcher.folder))
    stale = launcher.write(".cache/torch_extensions/py311_cu128/fused_adam/lock", "")
    kept = [
        launcher.write(name, "") for name in (".cache/torch_extensions/notes/a.txt", "project/build.ninja")
    ]
    assert "removed 1 build " in clear_extension_cache()
    assert "removed 0 builds" in clear_extension_cache()
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(launcher.folder))
    with pytest.raises(StepError, match="more than a cache"):
        clear_extension_cache()
    assert not stale.parent.exists() and all(path.exists() for path in kept)


@pytest.mark.slow
def test_a_stage_trains_on_the_model_and_data_that_steps_fetched_and_a_repeat_fetches_nothing(launcher):
    from tests.support.data_stages import jsonl
    from tests.support.finished_models import write_model

    model, data = launcher.folder / "scratch/model", launcher.folder / "scratch/data"
    write_model(launcher.folder / "hub/owner/tiny")
    with serve(launcher.folder / "hub") as server:
        url = server.put(
            "text.jsonl", jsonl(f"Line {n} says that a name is bound to it." for n in range(200))
        )
        hub = (f"env_vars.HF_ENDPOINT={server.url}", f"env_vars.HF_HOME={launcher.folder / 'cache'}")
        run = launcher.online().launch(
            *hub,
            steps(
                f"{{step: fetch_model, source: owner/tiny, path: {model}}}",
                f"{{step: fetch_dataset, data: {{train_dir: '{url}'}}, tokenizer: {{name_or_path: {model}}}, "
                f"sequence_length: 32, path: {data}}}",
            ),
            "stages=[fine_tuning]",
            "fine_tuning=tiny/default",
            "fine_tuning.trainer.max_steps=2",
            "fine_tuning.model.max_context_width=32",
            f"fine_tuning.model.hf_model_name_or_path={model}",
            f"fine_tuning.model.data.train_dir={data}",
        )
        assert metrics(run / "fine_tuning")[-1]["step"] == 2
        transfers = len(server.transfers)
        again = ("on-nodes", "fetch_model", f"path={model}", *hub)
        assert "finished already" in launcher.cli(*again, "source=owner/tiny").stdout
        assert len(server.transfers) == transfers
        assert "holds something else" in launcher.cli(*again, "source=owner/other", expect=1).stderr


@pytest.fixture
def loop_device(tmp_path):
    with (tmp_path / "disk.img").open("wb") as image:
        image.truncate(32 * 2**20)
    made = subprocess.run(["losetup", "--find", "--show", image.name], capture_output=True, text=True)
    if made.returncode:
        unavailable(f"no loop device can be made: {made.stderr}")
    device = made.stdout.strip()
    yield device
    subprocess.run(["umount", "--quiet", "--all-targets", device])
    subprocess.run(["losetup", "--detach", device], check=True)


@pytest.mark.slow
def test_a_blank_disk_is_formatted_once_and_keeps_its_files_through_repeats(launcher, loop_device):
    scratch = launcher.folder / "local scratch"
    done = launcher.cli("on-nodes", "nvme", f"device={loop_device}", f"path={scratch}")
    assert "formatted and mounted" in done.stdout and scratch.is_mount()
    (scratch / "file").write_text("kept")
    assert "already" in prepare_scratch(loop_device, str(scratch), sudo=False)
    with pytest.raises(StepError, match="is mounted at"):
        prepare_scratch(loop_device, str(launcher.folder / "elsewhere"), sudo=False)
    subprocess.run(["umount", scratch], check=True)
    prepare_scratch(loop_device, str(scratch), sudo=False)
    assert (scratch / "file").read_text() == "kept"


@pytest.mark.slow
@pytest.mark.parametrize("holds", ["ext4", "swap", "dos", "nothing"])
def test_a_disk_that_holds_something_or_would_hide_files_is_left_as_it_is(tmp_path, loop_device, holds):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    if holds == "nothing":
        (scratch / "file").touch()
    elif holds == "dos":
        one_partition = bytes([0, 0, 0, 0, 0x83, 0, 0, 0, 0, 8, 0, 0, 0, 8, 0, 0])
        with open(loop_device, "r+b") as disk:
            disk.write(bytes(446) + one_partition + bytes(48) + b"\x55\xaa")
    else:
        subprocess.run([{"ext4": "mkfs.ext4", "swap": "mkswap"}[holds], "-q", loop_device], check=True)
    before = (tmp_path / "disk.img").read_bytes()
    with pytest.raises(
        StepError, match="would hide" if holds == "nothing" else f"not blank: it holds {holds}"
    ):
        prepare_scratch(loop_device, str(scratch), sudo=False)
    assert (tmp_path / "disk.img").read_bytes() == before and not scratch.is_mount()


@pytest.mark.slow
def test_raw_data_without_a_signature_is_formatted_only_if_the_step_says_so(launcher, loop_device):
    with open(loop_device, "r+b") as disk:
        disk.seek(19 * 2**20)
        disk.write(b"a database's raw pages")
    step = "on-nodes", "nvme", f"device={loop_device}", f"path={launcher.folder}/scratch"
    refused = launcher.cli(*step, expect=1)
    assert "erase=true" in refused.stdout + refused.stderr
    assert b"a database's raw pages" in (launcher.folder / "disk.img").read_bytes()
    assert "formatted and mounted" in launcher.cli(*step, "erase=true").stdout


def test_an_array_is_an_instance_store_only_if_all_its_disks_are():
    local, network = {"model": "Amazon EC2 NVMe Instance Storage  "}, {"model": "Amazon Elastic Block Store"}
    arrays = [{"model": None, "children": disks} for disks in ([local, local], [local, network])]
    assert list(map(scratch_disk.is_instance_store, [local, network, *arrays])) == [True, False, True, False]


@pytest.mark.cluster
def test_on_nodes_reaches_each_slurm_node_that_takes_jobs_and_names_the_one_that_fails(launcher, slurm):
    slurm.run("scontrol", "update", "NodeName=n3", "State=DRAIN", "Reason=test")
    step = "run=echo $SLURMD_NODENAME; test $SLURMD_NODENAME != n4"
    done = launcher.cli("on-nodes", "command", step, "cluster=slurm", "--json", expect=1)
    states = {node["output"][0]: node["state"] for node in json.loads(done.stdout)["nodes"]}
    assert states == {"n1": "succeeded", "n2": "succeeded", "n4": "failed"}
    assert "failed on\n  node 2 (" in done.stderr
    passing = launcher.cli(
        "on-nodes", "command", step, "cluster=slurm", "cluster.exclude=[n4]", "--gpus-only"
    )
    assert passing.stdout.count(": succeeded") == 2
