"""Puts one run through a list of faults, and then reads from the run's own records what each has done."""

import json
import os
import random
import shutil
import signal
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from launcher import api
from launcher.agent import checkpoints, process_tree, records
from tests.support import faults
from tests.support.faults import CHECKPOINT_EVERY, Victim
from tests.support.waiting import until

STARTING, SAVING, BACKGROUND = "killed while starting", "killed while saving", "killed in a background write"
WARNED = ("warned", "pre-empted", "pod deleted", "pod evicted")
"""These must lose no step."""
_MOST_IN_A_ROW = 2
"""So many faults may come between two checkpoints. A stage takes a third like them for a bug, and stops."""
_PATIENCE = 900


class _Missed(Exception):
    """The attempt has ended by itself, before the fault could strike it."""


class Trial:
    """`bed` is the test bed of `back_end`. A Slurm bed must be this trial's alone."""

    def __init__(self, program, back_end, bed, disk, models, seed):
        self.program, self.back_end, self.bed, self.disk = program, back_end, bed, disk
        self.random, self.dealt = random.Random(seed), []
        self._attempt = self._best = self._in_a_row = 0
        self.pacing = faults.pacing_folder(disk / "pacing")
        self._leash(0)
        for name in ("policy", "reward") if program.is_real else ():
            if (models / name).exists():
                shutil.copytree(models / name, disk / name)
        subprocess.run(["chmod", "-R", "a+rX", disk], check=True)
        seen = "/data" if back_end == "k8s" else disk
        self.run = api.launch(
            *program.overrides(seen),
            *faults.paced_by(f"{seen}/pacing"),
            *self._where(),
            f"base_results_dir={self._results}",
            *("max_restarts=1000", f"hang_timeout={120 if program.is_real else 20}s"),
        )
        self.victim = Victim(disk / "results" / self.run.folder.name / program.stage)

    @property
    def _results(self):
        return self.bed.folder / "launched" if self.back_end == "k8s" else self.disk / "results"

    def _where(self):
        if self.back_end != "k8s":
            return ["cluster=slurm", "cluster.partition=low"] if self.back_end == "slurm" else []
        claim = self.disk.name.replace("_", "x")
        self.bed._provide("default", {claim: self.disk})
        return [word.replace("claimName: results", f"claimName: {claim}") for word in self.bed.overrides()]

    def _leash(self, step, file="nothing", writer="foreground"):
        """See pacing/sitecustomize.py. A short link takes no room on a full disk."""
        self._orders = step, file, writer
        (self.pacing / "draft").symlink_to(f"{self._attempt} {step} {file} {writer}")
        (self.pacing / "draft").replace(self.pacing / "leash")

    def _loosen(self, steps):
        self._leash(self._orders[0] + steps, *self._orders[1:])

    def _until(self, condition):
        """Waits for something that the present attempt is to do."""

        def check():
            if len(attempts := self.victim.attempts) > self._attempt or "outcome" in attempts[-1]:
                raise _Missed
            return condition()

        return until(check, _PATIENCE, what=f"attempt {self._attempt} of {self.victim.folder}")

    def _step(self):
        return max((line["step"] for line in self.victim.steps(self._attempt)), default=0)

    def _saved(self):
        with suppress(OSError):
            return max(self.victim.saved_steps(), default=0)
        return 0

    def _await_attempt(self):
        self.victim.until(lambda: len(self.victim.attempts) > self._attempt, _PATIENCE)
        self._attempt = len(self.victim.attempts)

    def suffer(self, kinds):
        """Deals these faults, one to an attempt, for as long as the run has steps left."""
        waiting = list(kinds)
        self._await_attempt()
        while waiting and self._best + 5 * CHECKPOINT_EVERY < self.program.steps:
            may_start = self._in_a_row < _MOST_IN_A_ROW
            kind = next((kind for kind in waiting if may_start or kind != STARTING), "rank killed")
            with ExitStack() as repairs:
                with suppress(_Missed):
                    (self.pacing / "held").unlink(missing_ok=True)
                    rank = self.random.randrange(self.program.ranks)
                    self._until(lambda: len(self.victim.ranks()) == self.program.ranks)
                    self._await_start(rank) if kind == STARTING else self._await_moment(kind)
                    fault = {"fault": kind, "attempt": self._attempt, "time": time.time()}
                    saved = self._saved()
                    self._strike(kind, rank, repairs, fault)
                    self.dealt.append(fault)
                    self._in_a_row = 1 if saved > self._best else self._in_a_row + 1
                    self._best = max(self._best, saved)
                    with suppress(ValueError):
                        waiting.remove(kind)
                self._await_attempt()
                self._best = max(self._best, self._saved())

    def _await_start(self, rank):
        """Waits for a random part of a start's CPU time, or until the first step is ready to be logged."""
        pid, seconds = self._pid(rank), self.random.uniform(0, 6 if self.program.is_real else 0)
        beats = Path(f"/proc/{pid}/root{process_tree.variable(pid, 'LAUNCHER_HEARTBEAT_FILE')}")
        self._until(lambda: process_tree.activity(pid)[1] >= seconds or beats.exists())

    def _await_moment(self, kind):
        coin = self.random.choice(["foreground", "background"])
        writer = {SAVING: "foreground", BACKGROUND: "background"}.get(kind, coin)
        self._leash(1, writer=writer)
        step, wanted = self._until(self._step) + self.random.randrange(CHECKPOINT_EVERY), 0
        if kind == "checkpoint damaged":
            wanted = _next_checkpoint(max(self._best, self._step())) + CHECKPOINT_EVERY
        elif self._in_a_row >= _MOST_IN_A_ROW or (kind == "disk full" and not self._best):
            wanted = _next_checkpoint(self._best)
        elif kind in WARNED:
            step = max(step, self._best + 1)  # a job that ends where the last one did is not requeued
        step = max(step, wanted)
        self._leash(step + 1, writer=writer)
        self._until(lambda: self._step() >= step and self._saved() >= wanted)
        if kind in (SAVING, BACKGROUND):
            self._leash(
                step + 2 * CHECKPOINT_EVERY, self.random.choice(["weights", "optimizer", "manifest"]), writer
            )
            self._until((self.pacing / "held").is_symlink)
            held = int(
                os.readlink(self.pacing / "held").partition("/checkpoints/")[2].split("/")[0].split("-")[1]
            )
            # Training has gone on, which proves that the write is in the background.
            self._until(lambda: kind == SAVING or self._step() > held)
        else:
            time.sleep(self.random.uniform(0, 0.2))

    def _pid(self, rank):
        return self._until(lambda: self.victim.ranks().get(rank))

    def _strike(self, kind, rank, repairs, fault):
        job, pid = self.run.job_id(self.program.stage), self._pid(rank)
        if kind == "disk full":
            return self._fill_the_disk()
        if kind == "checkpoint damaged":
            fault["file"] = self._damage_a_checkpoint()
        fault["time"] = time.time()
        if kind == "torchrun killed":
            os.kill(self.victim.launcher_of(rank), signal.SIGKILL)
        elif kind == "agent killed":
            os.kill(self.victim.agent_of(rank), signal.SIGKILL)
        elif kind == "warned" and self.back_end == "local":
            os.kill(self.victim.agent_of(rank), signal.SIGUSR1)
        elif kind == "warned":
            self.bed.run("scancel", "--batch", "--signal=USR1", job)
        elif kind == "requeued":
            self.bed.run("scontrol", "requeue", job)
        elif kind == "pre-empted":
            faults.preempt(self.bed)
        elif kind == "slurmd killed":
            repairs.enter_context(faults.without_slurmd(self.bed, job, rank // self.program.devices))
        elif kind.startswith("pod "):
            self._remove_pod(rank, evict=kind == "pod evicted")
        elif kind == "checkpoint damaged":
            self.victim.kill(0)
        else:
            os.kill(pid, signal.SIGSTOP if kind == "rank stopped" else signal.SIGKILL)
        # Rank 0 must go on, to miss the other.
        return self._loosen(0 if kind == STARTING else 2)

    def _damage_a_checkpoint(self):
        os.kill(self._pid(0), signal.SIGSTOP)
        root = self.victim.folder / "checkpoints"
        newest = checkpoints.complete(root)[-1]
        file = newest / self.random.choice(sorted(checkpoints.read_manifest(newest)))
        content = bytearray(file.read_bytes())
        content[self.random.randrange(len(content))] ^= 1
        file.write_bytes(content)
        return str(file.relative_to(root))

    def _fill_the_disk(self):
        """Takes every byte that is or becomes free, until the attempt has ended, and for some seconds more."""
        first = self._pid(0)
        with faults.filled(self.disk) as fill:

            def has_ended():
                fill()
                self._leash(self._step() + CHECKPOINT_EVERY, *self._orders[1:])
                return not process_tree.command_line(first)

            until(has_ended, _PATIENCE)
            time.sleep(self.random.uniform(1, 4))

    def _pods(self):
        pods = self.bed.objects(self.run.folder, "pods", stage=self.program.stage)
        return sorted(pod["metadata"]["name"] for pod in pods if pod["status"]["phase"] == "Running")

    def _remove_pod(self, rank, evict):
        name = self._until(lambda: len(pods := self._pods()) == self.program.nodes and pods[rank])
        if evict:
            body = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
            url = f"/api/v1/namespaces/default/pods/{name}/eviction"
            self.bed.kubectl("create", f"--raw={url}", "-f-", stdin=body)
        else:
            self.bed.kubectl("delete", "pod", name, "--wait=false")

    def finish(self):
        """Lets the run end. Returns its state, its weights, and whatever it has left running."""
        (self.pacing / "leash").unlink()
        state = api.wait(self.run, _PATIENCE).state
        with suppress(AssertionError):
            until(lambda: not self._leftovers(), 120)
        left = self._leftovers()
        if self.back_end == "k8s":
            # A finished Job stays for its status until `cancel` or its time to live removes it.
            api.cancel(self.run)
            left += [item["metadata"]["name"] for item in self.bed.objects(self.run.folder)]
        weights = faults.digest(self.victim.folder / "output") if state == "succeeded" else None
        return {"state": state, "weights": weights, "left": left}

    def _leftovers(self):
        commands = map(process_tree.command_line, process_tree.with_variable("PATH"))
        left = [*self.victim.processes(), *(text for text in commands if self.run.folder.name in text)]
        if self.back_end == "slurm":
            left += self.bed.run("squeue", "--noheader").splitlines()
        return left + (self._pods() if self.back_end == "k8s" else [])

    def account(self):
        """Returns what each fault did, and how the attempts ended that none was dealt to."""
        attempts, steps = self.victim.attempts, self.victim.steps()
        warnings, found = records.remarks(self.victim.folder)["warnings"], []
        for fault in self.dealt:
            number = fault["attempt"]
            own, later = ([s for s in steps if test(s["attempt"])] for test in (number.__eq__, number.__lt__))
            found.append({**fault, "ending": _ending(attempts[number - 1])})
            if file := fault.get("file"):
                folder, _, name = file.partition("/")
                found[-1]["noticed"] = any(
                    f"/{folder} is damaged" in text and name in text for text in warnings
                )
            if own and later:
                found[-1]["steps_redone"] = own[-1]["step"] + 1 - later[0]["step"]
            if later and later[0]["attempt"] == number + 1:
                found[-1]["to_restart"] = attempts[number]["started"] - fault["time"]
                found[-1]["start_up"] = later[0]["time"] - attempts[number]["started"]
        struck = {fault["attempt"] for fault in self.dealt}
        others = [_ending(attempt) for attempt in attempts[:-1] if attempt["number"] not in struck]
        return {"faults": found, "other_endings": others}


def has_struck(fault):
    """Returns whether the run's own records show that this fault ended its attempt."""
    sign = {"disk full": ("No space left", "is full"), "rank stopped": ("made no progress",)}
    outcome, _, reason = fault["ending"].partition(": ")
    is_told = any(words in reason for words in sign.get(fault["fault"], ("",)))
    return outcome in ("failed", "lost", "interrupted") and is_told and fault.get("noticed", True)


def _ending(attempt):
    return f"{attempt.get('outcome')}: {attempt.get('reason')}"


def _next_checkpoint(step):
    return (step // CHECKPOINT_EVERY + 1) * CHECKPOINT_EVERY
