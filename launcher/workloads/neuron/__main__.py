"""Runs on every rank, as `python -m launcher.workloads.neuron`."""

from launcher.settings.training import TrainingSettings
from launcher.workloads.neuron.train import train
from launcher.workloads.stage_run import run_workload

if __name__ == "__main__":
    run_workload(TrainingSettings, train)
