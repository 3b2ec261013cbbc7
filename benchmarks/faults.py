"""A seeded campaign of faults against real two-rank training. docs/resuming.md has its table and method.

    python -m benchmarks.faults local slurm k8s     # as root, for the test beds; with no argument, only the table

Each run's results go to a file of their own, so one can be run again alone, or all side by side.
"""

import argparse
import fcntl
import json
import os
import random
import signal
import statistics
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path

from launcher import api
from launcher.agent import checkpoints, process_tree
from tests.support import faults
from tests.support.faults import Victim
from tests.support.kubernetes import kubernetes_cluster
from tests.support.waiting import until

PROGRAMS = {"recipe": (faults.recipe, 200), "example": (faults.example, 600)}
"""Each with its number of steps."""
HANG_SECONDS = 15
_KILLS = ("rank killed", "killed while saving", "killed while starting")
RUNS = {
    "local": {
        "example": [
            *_KILLS * 8,
            *("agent killed", "warned", "checkpoint damaged") * 5,
            *["rank stopped"] * 3,
        ],
        "recipe": [
            *_KILLS[:2],
            "rank stopped",
            "torchrun killed",
            "agent killed",
            "warned",
            "checkpoint damaged",
        ],
    },
    "slurm": {
        "example": [
            *_KILLS * 5,
            *("rank stopped", "agent killed", "warned", "pre-empted", "requeued", "slurmd killed") * 2,
        ],
        "recipe": ["rank killed", "agent killed", "warned", "pre-empted", "requeued", "slurmd killed"],
    },
    # Kubernetes doubles its pause with each pod of a Job that it replaces, so a run loses only a few.
    "k8s": {
        "example": [
            *_KILLS * 4,
            *("rank stopped", "checkpoint damaged") * 2,
            "agent killed",
            "pod deleted",
            "pod evicted",
        ],
    },
}
"""The faults of each run. The seed gives their order, moments and victims."""
NAMES = [f"{back_end}-{program}" for back_end in RUNS for program in RUNS[back_end]]
WARNED = ("warned", "pre-empted", "pod deleted", "pod evicted")
"""These must lose no step."""


class Trial:
    """One run, and the faults that it is put through."""

    def __init__(self, back_end, program, bed, folder, seed):
        overrides, steps = PROGRAMS[program]
        self.back_end, self.bed, self.random = back_end, bed, random.Random(seed)
        name = f"pacing-{os.getpid()}-{seed}"
        self.pacing = faults.pacing_folder((bed.volume if back_end == "k8s" else folder) / name, "slow")
        where = {"local": [], "slurm": ["cluster=slurm", "cluster.partition=low"]}
        self.run = api.launch(
            *overrides(steps, nodes=1 if (back_end, program) == ("local", "recipe") else 2),
            *faults.paced_by(f"/data/{name}" if back_end == "k8s" else self.pacing),
            *(bed.overrides() if back_end == "k8s" else where[back_end]),
            *(f"base_results_dir={folder}", "max_restarts=100", f"hang_timeout={HANG_SECONDS}s"),
        )
        top = bed.volume if back_end == "k8s" else folder
        self.victim = Victim(until(lambda: list(top.glob(f"**/{self.run.folder.name}/training")), 600)[0])
        self.job = self.run.job_id("training")

    def suffer(self, kinds):
        victim = self.victim
        victim.until(victim.steps)
        for kind in kinds:
            attempt = len(victim.attempts)
            self._await_moment(kind, attempt)
            with ExitStack() as repairs:
                struck, attempt = self._strike(kind, attempt, repairs)
                first = victim.until(lambda a=attempt: [s for s in victim.steps() if s["attempt"] > a])[0]
            last = [line for line in victim.steps() if line["attempt"] <= attempt][-1]
            result = {
                "fault": kind,
                "to_next_step": first["time"] - struck,
                "start_up": first["time"] - victim.attempts[first["attempt"] - 1]["started"],
                "steps_redone": last["step"] + 1 - first["step"],
                "attempts_taken": first["attempt"] - attempt,
            }
            print(self.back_end, result, flush=True)
            yield result

    def _await_moment(self, kind, attempt):
        victim = self.victim
        step = victim.steps(attempt)[0]["step"] + self.random.randrange(6)
        if kind in (*WARNED, "checkpoint damaged"):
            # Past any checkpoint that an earlier fault has cost, and with one to fall back on.
            step = max(
                step, 2 * faults.CHECKPOINT_EVERY + 1, *(a["checkpoint"] or 0 for a in victim.attempts[:-1])
            )
        victim.until(lambda: victim.steps()[-1]["step"] >= step)
        time.sleep(self.random.uniform(0, 0.4))

    def _strike(self, kind, attempt, repairs):
        """Returns when it struck, and which attempt."""
        victim, rank = self.victim, self.random.randrange(2)
        if kind == "killed while starting":
            victim.kill(rank)
            attempt += 1
            victim.until(lambda: len(victim.attempts) == attempt and len(victim.ranks()) == 2)
            time.sleep(self.random.uniform(0, 1.5))
        elif kind == "killed while saving":
            while not self._is_saving():
                assert not victim.is_over
                time.sleep(0.02)
        struck = time.time()
        if kind == "torchrun killed":
            os.kill(victim.launcher_of(rank), signal.SIGKILL)
        elif kind == "agent killed":
            os.kill(victim.agent_of(rank), signal.SIGKILL)
        elif kind == "rank stopped":
            victim.kill(rank, signal.SIGSTOP)
        elif kind == "warned" and self.back_end == "local":
            os.kill(victim.agent_of(rank), signal.SIGUSR1)
        elif kind == "warned":
            self.bed.run("scancel", "--batch", "--signal=USR1", self.job)
        elif kind == "requeued":
            self.bed.run("scontrol", "requeue", self.job)
        elif kind == "pre-empted":
            faults.preempt(self.bed)
        elif kind == "slurmd killed":
            repairs.enter_context(faults.without_slurmd(self.bed, self.job, rank))
        elif kind.startswith("pod "):
            self._remove_pod(rank, evict=kind == "pod evicted")
        elif kind == "checkpoint damaged":
            victim.kill(0, signal.SIGSTOP)
            file = min(checkpoints.complete(victim.folder / "checkpoints")[-1].rglob("*.safetensors"))
            file.write_bytes(file.read_bytes()[:-8] + b"damaged!")
            victim.kill(0)
        else:
            victim.kill(rank)
        return struck, attempt

    def _is_saving(self):
        root = self.victim.folder / "checkpoints"
        step = self.victim.steps()[-1]["step"]
        begun = [*root.glob(f".partial-{step}-{len(self.victim.attempts)}"), *root.glob(f"checkpoint-{step}")]
        return any(not (folder / checkpoints.MANIFEST).exists() for folder in begun)

    def _pods(self):
        pods = self.bed.objects(self.run.folder, "pods", stage="training")
        return sorted(pod["metadata"]["name"] for pod in pods if pod["status"]["phase"] == "Running")

    def _remove_pod(self, rank, evict):
        name = self._pods()[rank]
        if evict:
            body = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
            self.bed.kubectl(
                "create", f"--raw=/api/v1/namespaces/default/pods/{name}/eviction", "-f-", stdin=body
            )
        else:
            self.bed.kubectl("delete", "pod", name, "--wait=false")

    def finish(self):
        (self.pacing / "slow").unlink()
        status = api.wait(self.run)
        deadline = time.monotonic() + 60
        while (left := self._leftovers()) and time.monotonic() < deadline:
            time.sleep(1)
        if self.back_end == "k8s":
            # A finished Job stays for its status until `cancel` or its time to live removes it.
            api.cancel(self.run)
            left += [item["metadata"]["name"] for item in self.bed.objects(self.run.folder)]
        return {"state": status.state, "weights": faults.digest(self.victim.folder / "output"), "left": left}

    def _leftovers(self):
        commands = map(process_tree.command_line, process_tree.with_variable("PATH"))
        left = [*self.victim.processes(), *(text for text in commands if self.run.folder.name in text)]
        if self.back_end == "slurm":
            left += self.bed.run("squeue", "--noheader").splitlines()
        return left + (self._pods() if self.back_end == "k8s" else [])


def reference_weights(folder, program):
    """Of an undisturbed run, made once for all back ends."""
    with (folder / f"{program}.sha256").open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if not os.fstat(file.fileno()).st_size:
            overrides, steps = PROGRAMS[program]
            run = api.launch(*overrides(steps, nodes=1), f"base_results_dir={folder}", "max_restarts=0")
            api.wait(run)
            file.write(faults.digest(run.folder / "training/output"))
        file.seek(0)
        return file.read()


@contextmanager
def test_bed(back_end):
    with ExitStack() as stack:
        start = {"slurm": faults.preempting_slurm, "k8s": kubernetes_cluster}.get(back_end)
        yield start and stack.enter_context(start())


def campaign(back_end, program, folder, seed):
    with test_bed(back_end) as bed:
        trial = Trial(back_end, program, bed, folder, f"{back_end}-{program}-{seed}")
        kinds = RUNS[back_end][program]
        try:
            suffered = list(trial.suffer(trial.random.sample(kinds, len(kinds))))
            result = {
                "format": 1,
                "seed": seed,
                "faults": suffered,
                **trial.finish(),
                "load": os.getloadavg()[1],
            }
        finally:
            api.cancel(trial.run)
    result["right_weights"] = result["weights"] == reference_weights(folder, program)
    (folder / f"{back_end}-{program}.json").write_text(json.dumps(result, indent=1))


def report(folder):
    """Prints the table, and returns whether all went as it must."""
    print("| Run | Fault | Count | To the next step | Start-up | The rest | Most steps redone |")
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: |")
    runs = []
    for file in filter(Path.exists, (folder / f"{name}.json" for name in NAMES)):
        runs.append(json.loads(file.read_text()))
        by_kind = defaultdict(list)
        for fault in runs[-1]["faults"]:
            by_kind[fault["fault"]].append(fault)
        for kind, found in sorted(by_kind.items()):
            times = [(f["to_next_step"], f["start_up"], f["to_next_step"] - f["start_up"]) for f in found]
            medians = " | ".join(f"{statistics.median(column):.1f}" for column in zip(*times, strict=True))
            print(
                f"| {file.stem} | {kind} | {len(found)} | {medians} | {max(f['steps_redone'] for f in found)} |"
            )
    every = [fault for run in runs for fault in run["faults"]]
    good = [run for run in runs if run["state"] == "succeeded" and run["right_weights"] and not run["left"]]
    lossy = [fault for fault in every if fault["fault"] in WARNED and fault["steps_redone"]]
    print(f"\n{len(every)} faults; {len(lossy)} warned ones lost a step.")
    print(f"{len(good)} of {len(runs)} runs succeeded with the right weights and left nothing behind.")
    return bool(runs) and len(good) == len(runs) and not lossy


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="*", metavar="RUN", help=f"a back end, or one of {', '.join(NAMES)}")
    parser.add_argument("--folder", type=Path, default=Path("results/faults"))
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.runs) - {*RUNS, *NAMES}:
        parser.error(f"there is no run {', '.join(unknown)}")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.update(HF_HUB_OFFLINE="1", TOKENIZERS_PARALLELISM="false")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder = options.folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    for name in (name for wanted in options.runs for name in NAMES if name.startswith(wanted)):
        campaign(*name.split("-"), folder, options.seed)
    sys.exit(not report(folder))


if __name__ == "__main__":
    main()
