"""A thread writes a checkpoint while training goes on. Each workload here holds that thread at a known step."""

import errno
import hashlib
import json
import os
import signal
import threading
from functools import partial
from unittest import mock

import pytest

from launcher.agent.free_memory import free_bytes
from launcher.settings.training import TrainingSettings
from launcher.workloads.stage_run import run_workload
from tests.support.training_runs import CHECKPOINTS, attempt, stage_config, train

SETTINGS = {
    "trainer.max_steps": 7,
    "trainer.limit_val_batches": 0,
    "trainer.deterministic": True,
    "trainer.devices": 2,
    "model.shard_degree": 2,
    f"{CHECKPOINTS}.every_n_train_steps": 3,
    f"{CHECKPOINTS}.save_top_k": -1,
}


def held_back(then):
    """The write of step 3 begins only at step 5. `then` says what happens to the last rank's."""
    from launcher.workloads.training import tensor_files
    from launcher.workloads.training.__main__ import main
    from launcher.workloads.training.session import Session

    is_later, has_struck = threading.Event(), threading.Event()
    write, begin_step = tensor_files.write, Session.begin_step

    def note_step(session, step):
        if step == 5:
            is_later.set()
            if then != "nothing" and os.environ["RANK"] == "1":
                has_struck.wait()
        begin_step(session, step)

    def write_later(folder, pieces):
        is_later.wait()
        if then != "nothing" and os.environ["RANK"] == "1" and folder.name == "optimizer":
            if then == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            has_struck.set()
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(folder, pieces)

    with (
        mock.patch("launcher.workloads.training.checkpoint_store.LEAST_IN_THE_BACKGROUND", 0),
        mock.patch.object(tensor_files, "write", write_later),
        mock.patch.object(Session, "begin_step", note_step),
    ):
        run_workload(TrainingSettings, main)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return train(tmp_path_factory.mktemp("undisturbed"), SETTINGS)


def tensors_of(run, step):
    folder = run.folder / f"checkpoints/checkpoint-{step}"
    files = json.loads((folder / "manifest.json").read_text())["files"]
    assert {name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in files} == {
        name: entry["sha256"] for name, entry in files.items()
    }
    return {name: entry for name, entry in files.items() if name.endswith(".safetensors")}


@pytest.mark.slow
def test_the_checkpoint_holds_its_own_step_although_training_has_gone_on(tmp_path, undisturbed):
    run = attempt(tmp_path, stage_config(SETTINGS), partial(held_back, "nothing"))
    assert run.checkpoints == ["checkpoint-3", "checkpoint-6", "checkpoint-7"]
    for step in (3, 6, 7):
        assert tensors_of(run, step) == tensors_of(undisturbed, step) != {}


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_a_fault_during_the_write_seals_nothing_and_the_run_resumes_on_the_same_bits(
    tmp_path, undisturbed, fault
):
    train(tmp_path, SETTINGS, warn_at=2)
    struck = attempt(tmp_path, stage_config(SETTINGS), partial(held_back, fault), fails=True)
    assert [name for name in struck.checkpoints if not name.startswith(".")] == ["checkpoint-2"]
    assert fault == "kill" or ("The disk is full" in struck.log and "Traceback" not in struck.log)

    resumed = train(tmp_path, SETTINGS)
    assert "after step 2" in resumed.log
    assert all(value.equal(undisturbed.weights()[name]) for name, value in resumed.weights().items())


@pytest.mark.parametrize(
    ("group", "files", "slurm", "free"),
    [
        ("0::/", {"memory.max": "max", "memory.stat": "anon 5"}, {}, 8 << 30),
        (
            "0::/job/step",
            {"job/memory.max": "1000", "job/memory.stat": "anon 300\nfile 600\nshmem 50"},
            {},
            650,
        ),
        (
            "4:memory:/pod/a",
            {"memory/memory.limit_in_bytes": "900", "memory/memory.stat": "total_rss 200"},
            {},
            700,
        ),
        ("0::/", {}, {"SLURM_MEM_PER_CPU": "2", "SLURM_CPUS_ON_NODE": "4"}, 7 << 20),
    ],
)
def test_free_memory_is_the_least_that_any_limit_leaves(tmp_path, monkeypatch, group, files, slurm, free):
    system = {"proc/meminfo": f"MemAvailable:  {8 << 20} kB\n", "proc/self/cgroup": group}
    for name, text in (system | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for name, value in slurm.items():
        monkeypatch.setenv(name, value)
    assert free_bytes(1 << 20, tmp_path) == free
