"""Measures where this rank's training time goes, and traces a few steps on request."""

import resource
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from launcher.workloads.training.world import World

Part = Literal["steps", "data_wait", "checkpoint"]

_TRACED = range(3, 6)
"""These steps of an attempt are traced. The first ones compile, and fill caches."""


@dataclass
class Meter:
    world: World
    trace_file: Path | None = None
    _seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    _steps: int = 0
    _began: float = 0.0
    _profiler: Any = None

    def add(self, part: Part, began: float) -> None:
        """Counts the time since `began`, which is of `time.perf_counter`."""
        self._seconds[part] += time.perf_counter() - began

    def seconds(self, part: Part) -> float:
        return self._seconds.get(part, 0.0)

    def begin_step(self) -> None:
        self._steps += 1
        if self.trace_file and self._steps == _TRACED[0]:
            self._profiler = torch.profiler.profile(record_shapes=True)
            self._profiler.start()
        self._began = time.perf_counter()

    def end_step(self, *, is_last: bool) -> None:
        self.add("steps", self._began)
        if self._profiler and (is_last or self._steps == _TRACED[-1]):
            assert self.trace_file
            self._profiler.stop()
            self.trace_file.parent.mkdir(exist_ok=True)
            self._profiler.export_chrome_trace(str(self.trace_file))
            self._profiler = None
            self.world.print(f"wrote a trace to {self.trace_file}")

    def figures(self) -> dict[str, float]:
        """Returns the peak memory, and each wait's share of this attempt's training so far."""
        if self.world.device.type == "cuda":
            peak = torch.cuda.max_memory_allocated(self.world.device)
        else:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        total = sum(self._seconds.values())
        waits = {"checkpoint": 0.0, **self._seconds}
        shares = {f"{name}_share": seconds / total for name, seconds in waits.items() if name != "steps"}
        return {"peak_memory_gib": peak / 2**30, **shares}
