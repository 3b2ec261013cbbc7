"""Runs once on each node: tokenizes, fills the compile cache, then starts the ranks. Its arguments are torchrun's."""

import importlib.util
import os
import shutil
import subprocess
import sys

from launcher.settings.training import TrainingSettings
from launcher.workloads.stage_run import StageRun, WorkloadError, run_workload

_COMPILER = "neuron_parallel_compile"


def start(run: StageRun[TrainingSettings]) -> None:
    if not importlib.util.find_spec("optimum") or not shutil.which(_COMPILER):
        raise WorkloadError(
            f"{sys.executable} lacks optimum-neuron, or {_COMPILER} is not on the PATH. "
            "Set `container` to an image that has them, or `python` to such an environment."
        )
    if run.settings.trainer.num_nodes > 1 and not run.shared_storage:
        raise WorkloadError("several Trainium nodes need a file system that they share. Use one node.")
    from launcher.workloads.neuron.examples import tokenized

    # Here, because the ranks cannot wait for each other while their graphs are only being extracted.
    tokenized(run)
    torchrun = [sys.executable, "-m", "launcher.workloads.loopback", "torch.distributed.run", *sys.argv[1:]]
    if run.settings.trainer.precompile and subprocess.run([_COMPILER, *torchrun], check=False).returncode:
        raise WorkloadError(
            f"{_COMPILER} failed; its output is above. trainer.precompile=false compiles during training instead."
        )
    sys.stdout.flush()
    os.execv(sys.executable, torchrun)


if __name__ == "__main__":
    run_workload(TrainingSettings, start)
