"""Says what travels to a cluster from the folders that another run has lent: reused stages, and `from_run`'s."""

import json
from pathlib import Path

from launcher.agent import records

_LARGEST_FILE = 2**15
_LINKED_IN_THE_CLUSTER = ("metrics.jsonl", records.SAMPLES_FILE)


def lent_files(run_dir: Path) -> dict[str, list[str]]:
    """Maps each such folder to its record and its other small files. The cluster has the rest in the other run."""
    stages = json.loads((run_dir / "run.json").read_bytes())["stages"]
    own = {stage["name"] for stage in stages if not stage.get("reused_from")}
    folders = sorted(record.parent for record in run_dir.glob(f"*/{records.RECORD_FILE}"))
    return {
        folder.name: [f"{folder.name}/{file.name}" for file in sorted(folder.iterdir()) if _travels(file)]
        for folder in folders
        # A link leads to a sweep's shared stage, and the agent makes it anew.
        if folder.name not in own and not folder.is_symlink()
    }


def _travels(file: Path) -> bool:
    # A hidden file may say that the large ones have been taken, which holds only on this machine.
    if file.name in _LINKED_IN_THE_CLUSTER or file.name.startswith(".") or not file.is_file():
        return False
    return file.name == records.RECORD_FILE or file.stat().st_size <= _LARGEST_FILE
