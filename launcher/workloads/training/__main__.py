"""Runs on every rank, as `python -m launcher.workloads.training`."""

from launcher.settings.training import TrainingSettings
from launcher.workloads.imports import gc_paused
from launcher.workloads.stage_run import StageRun, run_workload


def main(run: StageRun[TrainingSettings]) -> None:
    with gc_paused():
        from launcher.workloads.training.supervised import train

    train(run)


if __name__ == "__main__":
    run_workload(TrainingSettings, main)
