"""How fast a launch is checked and rendered, against bare Hydra and TorchX. docs/benchmarks.md has the method."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LAUNCHER = (sys.executable, str(ROOT / "main.py"))
RECIPE = "recipes=llama/7b_finetune"

YARDSTICK = """
import hydra
from omegaconf import OmegaConf

@hydra.main(config_path="configs", config_name="config", version_base="1.3")
def main(config):
    print(OmegaConf.to_yaml(config))

main()
"""


@dataclass(frozen=True)
class Cost:
    wall: float
    cpu: float
    megabytes: float


def measure(command: Sequence[str], folder: Path) -> Cost:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    start = time.perf_counter()
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - start
        if status:
            output.seek(0)
            sys.exit(f"{command} failed:\n{output.read().decode()[-2000:]}")
    for written in ("results", "outputs", "multirun"):
        shutil.rmtree(folder / written, ignore_errors=True)
    return Cost(wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000)


def medians(commands: Mapping[str, Sequence[str]], folder: Path, rounds: int) -> dict[str, Cost]:
    """The commands take turns, so that a change in the machine's load meets all alike. One round warms up."""
    costs = [
        {name: measure(command, folder) for name, command in commands.items()} for _ in range(rounds + 1)
    ][1:]
    return {
        name: Cost(
            *(statistics.median(getattr(c[name], f) for c in costs) for f in ("wall", "cpu", "megabytes"))
        )
        for name in commands
    }


def write_yardstick(folder: Path) -> tuple[str, ...]:
    """A bare Hydra program whose groups hold the same config as ours."""
    shutil.copytree(ROOT / "recipes_collection/cluster", folder / "configs/cluster")
    shutil.copy(ROOT / "recipes_collection/config.yaml", folder / "configs")
    recipe = folder / "configs/recipes/llama/7b_finetune.yaml"
    recipe.parent.mkdir(parents=True)
    recipe.write_bytes(subprocess.check_output([*LAUNCHER, RECIPE, "--cfg", "job", "--package", "recipes"]))
    (folder / "yardstick.py").write_text(YARDSTICK)
    return (sys.executable, "yardstick.py", RECIPE, "cluster=slurm")


def dry_runs(folder: Path, yardstick: Sequence[str], rounds: int, torchx: str | None) -> None:
    dry = (*LAUNCHER, RECIPE, "dry_run=true")
    commands = {
        "bare Hydra (the yardstick)": yardstick,
        "`local`": (*dry, "instance_type=p4d.24xlarge"),
        **{f"`{cluster}`": (*dry, f"cluster={cluster}") for cluster in ("slurm", "k8s", "sm_jobs", "ray")},
        "`slurm`, 2 nodes": (*dry, "cluster=slurm", "recipes.trainer.num_nodes=2"),
        "`slurm`, 4,096 nodes": (*dry, "cluster=slurm", "recipes.trainer.num_nodes=4096"),
    }
    if torchx:
        (folder / "train.py").touch()
        commands["TorchX, Slurm"] = (
            torchx,
            "run",
            "--dryrun",
            "-s",
            "slurm",
            "dist.ddp",
            "-j",
            "1x8",
            "--script",
            "train.py",
        )
    costs = medians(commands, folder, rounds)
    bare = next(iter(costs.values()))
    print(
        "| Dry run | Seconds | Against the yardstick | The same in CPU time | MB |\n| --- | --- | --- | --- | --- |"
    )
    for name, cost in costs.items():
        ratios = f"{cost.wall / bare.wall:.2f} | {cost.cpu / bare.cpu:.2f}"
        print(f"| {name} | {cost.wall:.2f} | {ratios} | {cost.megabytes:.0f} |")


def sweeps(folder: Path, yardstick: Sequence[str], clusters: Sequence[str]) -> None:
    def point_cost(command: Sequence[str], points: int) -> tuple[int, Cost]:
        return points, measure((*command, f"++recipes.model.seed=range(0,{points})", "-m"), folder)

    costs = {"bare Hydra multirun": point_cost(yardstick, 100)}
    for cluster in clusters:
        for points in (100, 1000):
            command = (*LAUNCHER, RECIPE, f"cluster={cluster}", "dry_run=true")
            costs[f"`{cluster}`, {points:,} points"] = point_cost(command, points)
    bare_points, bare = costs["bare Hydra multirun"]
    print(
        "\n| Sweep | ms a point | Times faster | The same in CPU time | MB |\n| --- | --- | --- | --- | --- |"
    )
    for name, (points, cost) in costs.items():
        wall, cpu = (
            points / bare_points * theirs / ours
            for theirs, ours in ((bare.wall, cost.wall), (bare.cpu, cost.cpu))
        )
        print(f"| {name} | {1000 * cost.wall / points:.1f} | {wall:.1f} | {cpu:.1f} | {cost.megabytes:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="of each dry run; 0 leaves them out")
    parser.add_argument("--sweep-on", nargs="*", default=["slurm"], metavar="CLUSTER")
    parser.add_argument("--torchx", metavar="PROGRAM", help="TorchX's command, to measure beside ours")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        yardstick = write_yardstick(folder)
        if options.rounds:
            dry_runs(folder, yardstick, options.rounds, options.torchx and os.path.abspath(options.torchx))
        if options.sweep_on:
            sweeps(folder, yardstick, options.sweep_on)


if __name__ == "__main__":
    main()
