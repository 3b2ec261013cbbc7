"""Runs on every rank, as `python -m launcher.workloads.rlhf (rm | dpo | grpo | ppo)`."""

import importlib
import sys
from typing import Any

from launcher.settings.rlhf import DpoSettings, GrpoSettings, PpoSettings, RewardModelSettings
from launcher.settings.training import TrainingSettings
from launcher.workloads.imports import gc_paused
from launcher.workloads.stage_run import StageRun, run_workload

_METHODS: dict[str, tuple[type[TrainingSettings], str]] = {
    "rm": (RewardModelSettings, "reward_training"),
    "dpo": (DpoSettings, "dpo"),
    "grpo": (GrpoSettings, "grpo"),
    "ppo": (PpoSettings, "ppo.colocated"),
}


def main(method: str) -> None:
    settings, module = _METHODS[method]

    def work(run: StageRun[Any]) -> None:
        with gc_paused():
            workload = importlib.import_module(f"launcher.workloads.rlhf.{module}")
        workload.train(run)

    run_workload(settings, work)


if __name__ == "__main__":
    main(sys.argv[1])
