"""A seeded campaign of faults against our trainers and a bare script. docs/benchmarks.md has its table and method.

    python -m benchmarks.faults local slurm k8s     # as root, for the test beds; with no argument, only the table

Each run's result goes to a file of its own, and a run that has one is not repeated. `--again` repeats the named runs,
and the table then still counts their earlier results that were bad.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import time
import traceback
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path

from benchmarks.fault_tables import print_tables
from launcher import api
from launcher.agent.files import file_lock
from tests.support import kueue
from tests.support.fault_programs import TRAINERS, Program, make_models
from tests.support.fault_trials import BACKGROUND, SAVING, STARTING, Trial
from tests.support.faults import preempting_slurm, small_disk
from tests.support.kubernetes import kubernetes_cluster

_OWN_FAULTS = {
    "local": ("agent killed", "warned"),
    "slurm": ("agent killed", "warned", "pre-empted", "requeued", "slurmd killed"),
    "k8s": ("agent killed", "pod deleted", "pod evicted"),
}
_TWO_RANKS = {
    ("local", "supervised"): {"devices": 2},
    ("slurm", "grpo"): {"nodes": 2},
    ("k8s", "lora"): {"nodes": 2},
    ("local", "ppo"): {"nodes": 2},
}
"""The trainers' other runs have one rank, which takes half the CPU time."""
RUNS = {
    **{
        f"{back_end}-{name}": Program(name, 80, **_TWO_RANKS.get((back_end, name), {}))
        for name in TRAINERS
        for back_end in _OWN_FAULTS
    },
    **{
        f"{back_end}-script-{number}": Program("script", 600, nodes=2 + number % 2)
        for number in range(4)
        for back_end in _OWN_FAULTS
    },
}


def faults_of(back_end, program, seed):
    """Returns a run's faults. The seed gives their order here, and their moments and victims in the trial."""
    count = 70 if not program.is_real else 15 if program.ranks == 1 else 12
    usual = [BACKGROUND, "disk full", STARTING, "rank killed", SAVING, "checkpoint damaged"]
    # Kubernetes doubles its pause with each pod of a Job that it replaces, so a run loses only a few.
    rounds = 1 if program.is_real else {"local": 8, "slurm": 3, "k8s": 1}[back_end]
    kinds = [*_OWN_FAULTS[back_end] * rounds, *["rank stopped"] * (1 if program.is_real else 4)]
    kinds += ["torchrun killed"] * (program.devices > 1)
    kinds += itertools.islice(itertools.cycle(usual[not program.is_real :]), count - len(kinds))
    return random.Random(seed).sample(kinds, count)


def undisturbed_weights(program, folder):
    """They are found once for all runs of the program."""
    file = folder / "undisturbed" / "-".join(map(str, asdict(program).values()))
    file.parent.mkdir(exist_ok=True)
    with file_lock(file):
        if not file.read_text():
            file.write_text(program.undisturbed(folder / "models", file.parent))
    return file.read_text()


def put_through(task):
    """Runs in a process of its own, and writes the run's result and a copy of its logs."""
    name, folder, seed, disk, pods = task
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    program, back_end, began = RUNS[name], name.partition("-")[0], time.time()
    result = {
        "format": 1,
        "back_end": back_end,
        "program": program.name,
        "ranks": program.ranks,
        "seed": seed,
    }
    wanted = undisturbed_weights(program, folder)
    # The server ends a watch within an hour, so the cluster's own stand-in for Kueue does not last the campaign.
    with {"local": nullcontext, "slurm": preempting_slurm, "k8s": kueue.admitting}[back_end]() as slurm:
        bed = slurm or pods
        trial = Trial(program, back_end, bed, disk, folder / "models", f"{name} {seed}")
        try:
            trial.suffer(faults_of(back_end, program, f"{name} {seed}"))
            result |= trial.finish()
        except Exception:
            result |= {"state": "unfinished", "weights": None, "left": [], "error": traceback.format_exc()}
        finally:
            left_out = shutil.ignore_patterns("checkpoints", "output", "tokens", "code")
            shutil.copytree(trial.victim.folder, folder / f"logs/{name}-{began:.0f}", ignore=left_out)
            result |= trial.account()
            api.cancel(trial.run, now=True)
    result |= {"right_weights": result["weights"] == wanted, "load": os.getloadavg()[2]}
    (folder / f"{name}.json").write_text(json.dumps(result | {"seconds": time.time() - began}, indent=1))
    return f"{name}: {result['state']} after {len(result['faults'])} faults"


@contextmanager
def pod_cluster(runs):
    """All pods are in one cgroup, which on a busy machine would get no more CPU time than a single local run."""
    with kubernetes_cluster() as pods:
        groups = (pods.folder / "state/cgroups").read_text().split()
        Path(next(group for group in groups if "/cpu/" in group), "cpu.shares").write_text(str(1024 * runs))
        yield pods


def campaign(names, folder, seed, side_by_side):
    if any(RUNS[name].is_real for name in names) and not (folder / "models/reward").exists():
        shutil.rmtree(folder / "models", ignore_errors=True)
        make_models(folder / "models")
    with ExitStack() as stack:
        disks = [stack.enter_context(small_disk()) for _ in names]
        on_pods = sum(name.startswith("k8s") for name in names)
        pods = stack.enter_context(pod_cluster(min(on_pods, side_by_side // 2 + 1))) if on_pods else None
        pool = stack.enter_context(multiprocessing.get_context("spawn").Pool(min(side_by_side, len(names))))
        tasks = [(name, folder, seed, disk, pods) for name, disk in zip(names, disks, strict=True)]
        for outcome in [pool.apply_async(put_through, [task], callback=print) for task in tasks]:
            try:
                outcome.get()
            except Exception:
                traceback.print_exc()
        pool.close()
        pool.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "runs", nargs="*", metavar="RUN", help="a part of their names, such as slurm or k8s-dpo"
    )
    parser.add_argument("--folder", type=Path, default=Path("results/faults"))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--side-by-side", type=int, default=8, metavar="RUNS")
    parser.add_argument("--again", action="store_true")
    options = parser.parse_args()
    if unknown := [part for part in options.runs if not any(part in name for name in RUNS)]:
        parser.error(f"there is no run {', '.join(unknown)}. There are {', '.join(RUNS)}")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.update(HF_HUB_OFFLINE="1", TOKENIZERS_PARALLELISM="false", OMP_NUM_THREADS="1")
    os.environ.update(GLIBC_TUNABLES="glibc.malloc.hugetlb=1")  # which shortens the import of torch
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder = options.folder.absolute()
    (folder / "earlier").mkdir(parents=True, exist_ok=True)
    names = list(dict.fromkeys(name for part in options.runs for name in RUNS if part in name))
    for name in names if options.again else ():
        if (file := folder / f"{name}.json").exists():
            file.rename(folder / f"earlier/{name}-{time.time():.0f}.json")
    if names := [name for name in names if not (folder / f"{name}.json").exists()]:
        campaign(names, folder, options.seed, options.side_by_side)
    sys.exit(not print_tables(folder, RUNS))


if __name__ == "__main__":
    main()
