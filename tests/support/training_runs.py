"""Runs the training workload as real processes, forked from one that has paid for the imports."""

import json
import multiprocessing
import os
import resource
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from launcher.agent import contract
from launcher.hardware.instance import CPU
from launcher.plan import Job
from launcher.settings.training import TrainingSettings
from launcher.stages.base import Context
from launcher.stages.training.stage import CpuTraining
from launcher.workloads.stage_run import run_workload
from validations.errors import refuse

TINY_RECIPE = Path(__file__).parents[2] / "recipes_collection/recipes/tiny/pretrain.yaml"
CHECKPOINTS = "exp_manager.checkpoint_callback_params"

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        __name__,
        "launcher.workloads.training.supervised",
        "transformers.models.llama.modeling_llama",
        "peft",
        "trl.trainer.dpo_trainer",
        "trl.trainer.grpo_trainer",
    ]
)


@dataclass(frozen=True)
class Trained:
    folder: Path
    log: str
    failed: bool

    @property
    def output(self) -> Path:
        return self.folder / "output"

    @property
    def paused(self) -> bool:
        return (self.folder / "paused").exists()

    @property
    def checkpoints(self) -> list[str]:
        return sorted(path.name for path in (self.folder / "checkpoints").iterdir())

    @property
    def ranks(self) -> dict[str, Any]:
        return json.loads((self.folder / "ranks.json").read_text())

    def figures(self, name: str) -> list[float]:
        lines = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        return [line[name] for line in lines if name in line]

    def weights(self) -> dict[str, Any]:
        from safetensors.torch import load_file

        return load_file(next(self.output.glob("*.safetensors")))


def tuning(base: Trained | Path, **peft: Any) -> dict[str, Any]:
    """Overrides that tune a trained model on short completions."""
    return {
        "model.hf_model_name_or_path": str(base.output if isinstance(base, Trained) else base),
        "model.data.train_dir": "builtin:python_reference_completions",
        "model.optim.lr": 2e-3,
        "model.peft": peft,
    }


def stage_config(overrides: Mapping[str, Any]) -> Mapping[str, Any]:
    """The tiny recipe with dotted overrides, as the stage hands it to the workload."""
    config = yaml.safe_load(TINY_RECIPE.read_text())
    for key, value in overrides.items():
        *path, last = key.split(".")
        section = config
        for name in path:
            section = section.setdefault(name, {})
        section[last] = value
    settings = TrainingSettings.model_validate(config)
    stage = CpuTraining(settings, Context("training", "recipes", CPU, checks_names=False))
    refuse(stage.check())
    return stage.job(Job("training", "CpuTraining", CPU, config=settings.saved())).config


def train(folder: Path, overrides: Mapping[str, Any], **options: Any) -> Trained:
    return attempt(folder, stage_config(overrides), _training, **options)


def attempt(
    folder: Path,
    config: Mapping[str, Any],
    workload: Callable[[], None],
    *,
    warn_at: int | None = None,
    largest_file: int | None = None,
    node_folders: Sequence[Path] = (),
    env: Mapping[str, str] | None = None,
    fails: bool = False,
) -> Trained:
    """One attempt. The last rank alone is warned once it has done `warn_at` steps.

    With `node_folders`, each rank is a node that sees only its own folder.
    """
    size = config["trainer"]["devices"] * config["trainer"]["num_nodes"]
    for stage_dir in (folder, *node_folders):
        stage_dir.mkdir(parents=True, exist_ok=True)
        (stage_dir / "config.yaml").write_text(yaml.safe_dump(dict(config)))
        for name in ("stop", "paused", "log"):
            (stage_dir / name).unlink(missing_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    ranks = []
    for rank in range(size):
        variables = {
            "RANK": rank,
            "LOCAL_RANK": 0 if node_folders else rank,
            "WORLD_SIZE": size,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": 1,
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            contract.STAGE_DIR: node_folders[rank] if node_folders else folder,
            contract.SHARED_STORAGE: int(not node_folders),
            contract.PAUSED_FILE: folder / "paused",
            contract.STOP_FILE: folder / "stop" if rank == size - 1 else "",
            **(env or {}),
        }
        arguments = (variables, folder / "log", warn_at if rank == size - 1 else None, largest_file)
        ranks.append(_FORKS.Process(target=_rank, args=(workload, *arguments)))
        ranks[-1].start()
    try:
        for process in ranks:
            process.join(400)
    finally:
        for process in ranks:
            process.kill()
    result = Trained(folder, (folder / "log").read_text(), any(process.exitcode != 0 for process in ranks))
    assert result.failed == fails, result.log
    return result


def _training() -> None:
    from launcher.workloads.training.__main__ import main

    run_workload(TrainingSettings, main)


def _rank(
    workload: Callable[[], None],
    variables: Mapping[str, object],
    log: Path,
    warn_at: int | None,
    largest_file: int | None,
) -> None:
    import torch

    from launcher.workloads.training.session import Session

    # A test that trained in its own process may have set this before the forking process started.
    os.environ.pop("TENSORBOARD_LOGGING_DIR", None)
    os.environ.update({name: str(value) for name, value in variables.items()})
    torch.set_num_threads(1)
    file = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(file, 1)
    os.dup2(file, 2)
    if largest_file:
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    begin_step = Session.begin_step

    def warn_on_time(session: Session, step: int) -> None:
        if step == warn_at:
            Path(os.environ[contract.STOP_FILE]).touch()
        begin_step(session, step)

    Session.begin_step = warn_on_time
    workload()
