"""Finds the processes of one run, by the run's own folder, and breaks them."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from launcher import api
from launcher.agent import process_tree, records
from tests.support.testbeds import TESTBEDS, slurm_cluster, unavailable
from tests.support.waiting import until

PACING = Path(__file__).with_name("pacing")
CHECKPOINT_EVERY = 4

STEPPER = """
import json, os, pathlib, signal, time
from launcher.agent import checkpoints
env, warned = os.environ, []
for number in (signal.SIGUSR1, signal.SIGTERM):
    signal.signal(number, lambda *_: warned.append(True))
step = checkpoints.step_of(pathlib.Path(env["LAUNCHER_RESUME_FROM"])) or 0
while not os.path.exists(env["LAUNCHER_RUN_DIR"] + "/finish"):
    time.sleep(0.1)
    step, stopping = step + 1, bool(warned)
    pathlib.Path(env["LAUNCHER_HEARTBEAT_FILE"]).touch()
    if env["RANK"] == "0":
        with open(env["LAUNCHER_METRICS_FILE"], "a") as file:
            print(json.dumps({"step": step, "attempt": int(env["LAUNCHER_ATTEMPT"])}), file=file)
    if env["RANK"] == "0" and (stopping or step % 4 == 0):
        folder = checkpoints.folder_for(pathlib.Path(env["LAUNCHER_CHECKPOINT_DIR"]), step)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "work").write_text(str(step))
        checkpoints.seal(folder, step)
    if stopping:
        pathlib.Path(env["LAUNCHER_PAUSED_FILE"]).touch()
        break
"""
"""Keeps the contract for scripts, and imports no torch. It works until the file `finish` is in its run's folder."""

FAULTY_GPU = """
import os, sys, time
env = os.environ
print("on node", env.get("TESTBED_NODE"), flush=True)
if int(env["LAUNCHER_ATTEMPT"]) <= int(env["FAULTS"]):
    if int(env["NODE_RANK"]) == int(env["NNODES"]) - 1:
        sys.exit("RuntimeError: CUDA error: uncorrectable ECC error encountered")
    time.sleep(600)
"""
"""The last node's GPU fails in the first FAULTS attempts."""

SAVES_WHEN_ASKED = """
import json, os, pathlib, time
from launcher.agent import checkpoints
env = os.environ
step = checkpoints.step_of(pathlib.Path(env["LAUNCHER_RESUME_FROM"])) or 0
while not os.path.exists(env["LAUNCHER_STOP_FILE"]):
    step += 1
    pathlib.Path(env["LAUNCHER_HEARTBEAT_FILE"]).touch()
    if env["NODE_RANK"] == "0":
        with open(env["LAUNCHER_METRICS_FILE"], "a") as file:
            print(json.dumps({"step": step, "attempt": int(env["LAUNCHER_ATTEMPT"])}), file=file)
    time.sleep(0.1)
while os.path.exists(env["LAUNCHER_RUN_DIR"] + "/slow-disk"):
    time.sleep(0.05)
if env["NODE_RANK"] == "0":
    folder = checkpoints.folder_for(pathlib.Path(env["LAUNCHER_CHECKPOINT_DIR"]), step)
    folder.mkdir(parents=True)
    (folder / "work").write_text(str(step))
    checkpoints.seal(folder, step)
pathlib.Path(env["LAUNCHER_PAUSED_FILE"]).touch()
"""
"""Saves only when the stop file appears, and not while `slow-disk` is in its run's folder. SIGTERM kills it."""


def recipe(steps, nodes):
    """Real deterministic training of the tiny Llama, on two ranks."""
    return [
        *(
            "recipes=tiny/pretrain",
            "recipes.trainer.deterministic=true",
            f"recipes.trainer.max_steps={steps}",
        ),
        *(f"recipes.trainer.num_nodes={nodes}", f"recipes.trainer.devices={2 // nodes}"),
        *("recipes.trainer.log_every_n_steps=1", "recipes.trainer.limit_val_batches=0"),
        *("recipes.model.train_batch_size=2", "recipes.model.config_overrides.attention_dropout=0.1"),
        f"recipes.exp_manager.checkpoint_callback_params.every_n_train_steps={CHECKPOINT_EVERY}",
        "env_vars.OMP_NUM_THREADS=1",
    ]


def paced_by(folder):
    """`folder` is what `pacing_folder` made, as the job sees it."""
    return [f"env_vars.PYTHONPATH={folder}", f"env_vars.PACING={folder}"]


def pacing_folder(folder, *gates):
    """See pacing/sitecustomize.py."""
    folder.mkdir(parents=True)
    folder.chmod(0o777)
    shutil.copy(PACING / "sitecustomize.py", folder)
    for gate in gates:
        (folder / gate).touch()
    return folder


def digest(output):
    """Of the weights: a model's, an adapter's, or the bare script's."""
    (file,) = (*output.glob("*model.safetensors"), *output.glob("weights.json"))
    return hashlib.sha256(file.read_bytes()).hexdigest()


@contextmanager
def submitted(launcher, *overrides, stage="training"):
    """A run and its stage, launched from this process and cancelled at the end."""
    run = api.submit(api.find(launcher.dry_run(*overrides)))
    try:
        yield run, Victim(run.folder / stage)
    finally:
        api.cancel(run, now=True)


def outcome(launcher, *overrides):
    """The status of the first stage, once the run is over."""
    with submitted(launcher, *overrides) as (run, _):
        return api.wait(run).stages[0]


@dataclass
class Victim:
    """A stage, by its folder as this machine sees it."""

    folder: Path

    @property
    def attempts(self):
        return (records.read_record(self.folder) or {}).get("attempts", [])

    @property
    def outcomes(self):
        return [attempt.get("outcome") for attempt in self.attempts]

    @property
    def is_over(self):
        return records.is_final(records.read_record(self.folder))

    def log(self, node=0):
        file = records.log_file(self.folder, node)
        return file.read_text(errors="replace") if file.exists() else ""

    def steps(self, attempt=None):
        """The lines of metrics.jsonl."""
        file = self.folder / "metrics.jsonl"
        # A full disk leaves half a line, to which the next attempt adds its first.
        texts = file.read_text().split("\n")[:-1] if file.exists() else ()
        lines = (json.loads(text[text.rindex("{") :]) for text in texts if text.rstrip().endswith("}"))
        return [line for line in lines if attempt in (None, line["attempt"])]

    def until(self, condition, timeout=600):
        """Gives up at once if the stage ends first."""
        until(lambda: condition() or self.is_over, timeout, what=self.folder)
        result = condition()
        assert result, self.log()[-3000:]
        return result

    def at_work(self, attempt):
        """Waits until that attempt has made some steps, and a checkpoint."""
        return self.until(lambda: len(self.steps(attempt)) > CHECKPOINT_EVERY)

    def finish(self):
        (self.folder.parent / "finish").touch()

    def saved_steps(self):
        manifests = self.folder.glob("checkpoints/checkpoint-*/manifest.json")
        return sorted(json.loads(file.read_text())["step"] for file in manifests)

    def steps_redone(self):
        steps = [line["step"] for line in self.steps()]
        return len(steps) - len(set(steps))

    def processes(self, attempt=None):
        """In a container the folder has another path, but the same end."""
        marks = process_tree.with_variable("LAUNCHER_ATTEMPT_MARK")
        ending = f"/{self.folder.parent.name}/{self.folder.name}"
        return [
            pid
            for pid, mark in marks.items()
            if mark.endswith(ending) and attempt in (None, int(mark.partition(":")[0]))
        ]

    def ranks(self):
        """Of the newest attempt: process ids by rank."""
        pids = sorted(self.processes(len(self.attempts)), reverse=True)
        return {int(rank): pid for pid in pids if (rank := process_tree.variable(pid, "RANK"))}

    def launcher_of(self, rank):
        """The parent of a rank, such as torchrun."""
        return _parent(self.ranks()[rank])

    def agent_of(self, rank):
        pid, own = self.ranks()[rank], self.processes()
        while pid in own:
            pid = _parent(pid)
        assert f"/{self.folder.parent.name}/" in process_tree.command_line(pid)
        return pid

    def kill(self, rank, number=signal.SIGKILL):
        os.kill(self.ranks()[rank], number)


def _parent(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


@contextmanager
def small_disk():
    """Mounts a disk that a fault can fill. A pod sees it only if it is older than the cluster."""
    with tempfile.TemporaryDirectory(prefix="disk-") as folder:
        if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m,mode=777", "small", folder]).returncode:
            unavailable("this user cannot mount a small disk")
        try:
            yield Path(folder)
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def filled(disk):
    """Takes every free byte of a small disk until the block ends. It yields a function that takes any freed since."""
    with tempfile.TemporaryFile(dir=disk, buffering=0) as hog:

        def fill():
            with suppress(OSError):
                while True:
                    hog.write(bytes(1 << 20))

        fill()
        yield fill


@contextmanager
def preempting_slurm(extra=""):
    """Jobs in the partition `low` give way to those in `high`, after a warning. `short` allows one minute."""
    with slurm_cluster(f"PreemptType=preempt/partition_prio\nPreemptMode=REQUEUE\n{extra}") as slurm:
        for name, *settings in (("low", "GraceTime=120"), ("high", "PriorityTier=9"), ("short", "MaxTime=1")):
            slurm.run("scontrol", "create", f"PartitionName={name}", "Nodes=ALL", *settings)
        yield slurm


def preempt(slurm):
    slurm.run("sbatch", "--partition=high", "--nodes=4", "--exclusive", "--output=/dev/null", "--wrap=true")


@contextmanager
def without_slurmd(slurm, job_id, index):
    """Kills the daemon on one of the job's nodes, and brings it back afterwards."""
    nodes = slurm.run("squeue", "--noheader", f"--jobs={job_id}", "--format=%N")
    node = slurm.run("scontrol", "show", "hostnames", nodes).split()[index]
    os.kill(int((slurm.folder / f"{node}.pid").read_text()), signal.SIGKILL)
    try:
        yield
    finally:
        slurm.run(TESTBEDS / "slurm.sh", "revive", slurm.folder, node)
