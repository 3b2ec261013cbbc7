"""Names a rank that is much slower than the others.

Ranks wait for each other within a step, so their steps take equally long. Now and then each rank therefore times the
same small piece of work, and tells how long it has waited for its data.
"""

import socket
import statistics
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

from launcher.workloads.stage_run import StageRun
from launcher.workloads.training.world import World

SECONDS_BETWEEN_PROBES = 60.0
_TIMES_SLOWER, _SHARE_WAITING, _IN_A_ROW, _MOST_NAMED = 1.5, 0.25, 3, 8
_WORK = {"cpu": (256, 100, torch.float32), "cuda": (2048, 400, torch.float16)}
"""These are a matrix's width, the number of products, and their type. They take some hundredths of a second."""


@dataclass
class SlowRanks:
    run: StageRun[Any]
    world: World
    _probed_at: float = field(default_factory=time.monotonic)
    _waited: float = 0.0
    _in_a_row: Counter[int] = field(default_factory=Counter)
    _named: set[int] = field(default_factory=set)

    @property
    def is_due(self) -> bool:
        return self.world.size > 1 and time.monotonic() - self._probed_at >= SECONDS_BETWEEN_PROBES

    def probe(self, step: int, waited: float) -> None:
        """Compares the ranks, which all call this together. `waited` is this attempt's wait for data, in seconds."""
        share = (waited - self._waited) / (time.monotonic() - self._probed_at)
        reports = self.world.gather((self._time_work(), share, socket.gethostname()))
        self._probed_at, self._waited = time.monotonic(), waited
        usual_seconds, usual_share = map(statistics.median_low, list(zip(*reports, strict=True))[:2])
        slow = {}
        for rank, (seconds, share, _) in enumerate(reports):
            if seconds >= _TIMES_SLOWER * usual_seconds:
                slow[rank] = f"takes {seconds / usual_seconds:.1f} times as long to compute as the others"
            elif share >= usual_share + _SHARE_WAITING:
                slow[rank] = f"waits for its data {share:.0%} of the time, and the others {usual_share:.0%}"
        self._in_a_row = Counter({rank: self._in_a_row[rank] + 1 for rank in slow})
        for rank, how in slow.items():
            if (
                self._in_a_row[rank] >= _IN_A_ROW
                and rank not in self._named
                and len(self._named) < _MOST_NAMED
            ):
                self._named.add(rank)
                if self.world.rank == 0:
                    host = reports[rank][2]
                    message = f"rank {rank} on {host} {how}, and every step waits for it"
                    self.run.log_event("slow_rank", message, step, rank=rank, host=host)

    def _time_work(self) -> float:
        device = self.world.device
        width, products, dtype = _WORK[device.type]
        factor = torch.full((width, width), 1 / width, dtype=dtype, device=device)
        product = torch.mm(factor, factor)
        # Reading a value waits for all that the device has queued.
        product[0, 0].item()
        began = time.perf_counter()
        for _ in range(products):
            torch.mm(factor, factor, out=product)
        product[0, 0].item()
        return time.perf_counter() - began
