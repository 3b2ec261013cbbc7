"""Starts and ends the vLLM processes of this node, and keeps the folder from which they read their weights."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import launcher
from launcher.agent import network, scratch
from launcher.workloads.vllm_engine.messages import Beat, Message, VllmError, ask_all

_OF_THE_TRAINER = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_"),
    # Sleeping needs PyTorch's plain allocator.
    *("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"),
)
_USUAL = {"VLLM_LOGGING_LEVEL": "ERROR", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_NO_USAGE_STATS": "1"}


class Servers:
    def __init__(self) -> None:
        self._scratch = scratch.new_folder()
        self.folder = self._scratch / "weights"
        self._processes: dict[Connection, subprocess.Popen[bytes]] = {}

    def empty_folder(self) -> Path:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        return self.folder

    def ask(self, question: Message, beat: Beat) -> list[Any]:
        """Asks every process. The question `start` replaces them first, and any failure ends them."""
        try:
            if question["do"] == "start":
                self._end()
                for gpus in _groups(question["gpus"], question["options"]["tensor_parallel_size"]):
                    self._start(question["python"], gpus)
            return ask_all(list(self._processes), question, beat, question["patience"])
        except VllmError:
            self._end()
            raise

    def close(self) -> None:
        self._end()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _start(self, python: str | None, gpus: str | None) -> None:
        ours, theirs = Pipe()
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(_OF_THE_TRAINER)
        }
        # Another Python must not see the trainer's packages.
        paths = [str(Path(launcher.__file__).parents[1]), "" if python else os.environ.get("PYTHONPATH", "")]
        own = {
            **network.loopback_variables(),
            "VLLM_HOST_IP": network.LOOPBACK,
            # With its scheduler in the same process, timing decides nothing.
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            **({"CUDA_VISIBLE_DEVICES": gpus} if gpus else {}),
        }
        program = ("-m", f"{__package__}.server", str(theirs.fileno()), str(self.folder))
        with theirs:
            try:
                self._processes[ours] = subprocess.Popen(
                    [python or sys.executable, *program],
                    env=_USUAL | inherited | own,
                    pass_fds=[theirs.fileno()],
                    process_group=0,
                )
            except OSError as error:
                raise VllmError(f"{python} cannot be run: {error.strerror}") from error

    def _end(self) -> None:
        while self._processes:
            pipe, process = self._processes.popitem()
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            pipe.close()


def _groups(gpus: int, size: int) -> list[str | None]:
    """Names the GPUs of each process. Without GPUs there is one process."""
    given = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
    names = (given or list(map(str, range(gpus))))[:gpus]
    return [",".join(names[first : first + size]) for first in range(0, gpus, size)] or [None]
