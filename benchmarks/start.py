"""The ranks' host memory from start through resume to output/, and the start of a 405B model. See docs/benchmarks.md.

python benchmarks/start.py [memory] [405b] [export]
"""

import json
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from launch import ROOT

RANKS = 4
MODEL = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
MODEL |= {"num_key_value_heads": 16}
GIB = 2**30


def watched(*arguments: str, program: str) -> tuple[Path, dict[int, tuple[int, int]]]:
    """Runs the launcher. Returns the run's folder, and each rank's peaks of resident and of anonymous memory."""
    command = [sys.executable, str(ROOT / "main.py"), *arguments]
    # The allocator would otherwise keep freed blocks of up to 32 MiB.
    peaks: dict[int, tuple[int, int]] = {}
    with tempfile.TemporaryFile() as output:
        launcher = psutil.Popen(command, stdout=output, env={**os.environ, "OMP_NUM_THREADS": "1"})
        while launcher.poll() is None:
            for process in psutil.process_iter():
                with suppress(psutil.Error, OSError, KeyError):
                    if program in process.cmdline() and process.environ()["BENCHMARK"] == str(os.getpid()):
                        _note(process, peaks)
            time.sleep(0.05)
        if launcher.returncode:
            raise SystemExit(f"{' '.join(command)} failed")
        output.seek(0)
        return Path(json.loads(output.read())["run_dir"]), peaks


def _note(process: psutil.Process, peaks: dict[int, tuple[int, int]]) -> None:
    lines = dict(line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
    rank, now = int(process.environ().get("RANK", 0)), (lines["VmHWM"], lines["RssAnon"])
    found = (int(size.split()[0]) * 1024 for size in now)
    peaks[rank] = tuple(map(max, peaks.get(rank, (0, 0)), found))


def training(folder: Path, *more: str) -> tuple[Path, dict[int, tuple[int, int]]]:
    common = ["trainer.max_steps=2", "trainer.limit_val_batches=1", f"trainer.devices={RANKS}"]
    common += ["model.strategy=fsdp", "model.train_batch_size=1", "model.max_context_width=32"]
    overrides = [f"recipes.{one}" for one in (*common, *more)]
    return watched(
        *overrides, f"base_results_dir={folder}", "json=true", program="launcher.workloads.training"
    )
