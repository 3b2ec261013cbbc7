"""The prefetch pod lays out the run folder and fills the hub's cache. It leaves a refusal in the pod's status.

Its arguments are the folder that the ConfigMaps are mounted at, the run's folder, and the shared volumes' folders.
"""

from __future__ import annotations

import signal
import sys
from pathlib import Path

from launcher.bootstrap import prefetch_process
from launcher.bootstrap.k8s import start, turns


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(turns.EXIT_REPLACE_ME))
    payload, run_dir, *shared = map(Path, sys.argv[1:])
    start.lay_out(payload, run_dir)
    if refusal := prefetch_process.fetch(run_dir, start.pod_environment(run_dir), shared):
        turns.leave_message(refusal)
        sys.exit(turns.EXIT_REFUSED)
