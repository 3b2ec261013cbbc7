"""`python -m launcher.workloads.neuron`, on every rank."""

from launcher.stages.training_settings import TrainingSettings
from launcher.workloads.neuron.train import train
from launcher.workloads.stage_run import run_workload

if __name__ == "__main__":
    run_workload(TrainingSettings, train)
