"""The prefetch pod fills the hub's cache for a run or a sweep. It leaves a refusal in the pod's status.

Its arguments are the folder that the ConfigMaps are mounted at, the run's or the sweep's folder, and the shared
volumes' folders.
"""

from __future__ import annotations

import gzip
import json
import signal
import sys
from collections import defaultdict
from pathlib import Path

from launcher.agent import contract
from launcher.agent.files import read_json
from launcher.bootstrap import prefetch, prefetch_process
from launcher.bootstrap.k8s import start, turns

RUNS_KEY = "prefetch.json.gz"
"""Under this key a sweep's ConfigMap has the files that the fetch reads, by their paths in the results folder."""


def _lay_out(payload: Path, folder: Path) -> list[Path]:
    """Returns the folders of the runs to fetch for. A sweep's runs get the rest of their files from their own pods."""
    if not (payload / RUNS_KEY).exists():
        start.lay_out(payload, folder)
        return [folder]
    files = json.loads(gzip.decompress((payload / RUNS_KEY).read_bytes()))
    for name, text in files.items():
        start.place(folder.parent / name, text.encode(), 0o644)
    return [(folder.parent / name).parent for name in files if Path(name).name == prefetch.FILE]


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(turns.EXIT_REPLACE_ME))
    payload, folder, *shared = map(Path, sys.argv[1:])
    by_variables = defaultdict(list)
    for run_dir in _lay_out(payload, folder):
        by_variables[json.dumps(read_json(run_dir / prefetch.FILE)["env"])].append(run_dir)
    env = start.pod_environment(folder)
    for run_dirs in by_variables.values():
        if refusal := prefetch_process.fetch(run_dirs, payload / contract.RUNTIME_FILE, env, shared):
            turns.leave_message(refusal)
            sys.exit(turns.EXIT_REFUSED)
