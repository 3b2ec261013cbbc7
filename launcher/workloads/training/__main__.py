"""`python -m launcher.workloads.training`, on every rank."""

import sys

from launcher.stages.training_settings import TrainingSettings
from launcher.workloads.stage_run import StageRun, run_workload


def main(run: StageRun[TrainingSettings]) -> None:
    if not run.settings.model.uses_deepspeed:
        # accelerate imports it wherever it is installed, which costs every start seconds.
        sys.modules.setdefault("deepspeed", None)  # type: ignore[arg-type]
    from launcher.workloads.training.train import train

    train(run)


if __name__ == "__main__":
    run_workload(TrainingSettings, main)
