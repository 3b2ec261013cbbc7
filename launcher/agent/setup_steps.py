"""Carries out the steps of `node_setup`. run.sh runs this, so they have the job's interpreter and environment."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from launcher.agent import contract, process_tree
from launcher.agent.files import file_lock, write_atomically
from launcher.agent.node_setup import CURRENT_STEP_FILE, STEPS_FILE
from launcher.agent.scratch_disk import StepError, prepare_scratch


def run_command(run: str) -> str:
    if status := subprocess.run(["bash", "-eo", "pipefail", "-c", run], check=False).returncode:
        sys.exit(process_tree.shell_status(status))
    return "ran the command"


def clear_extension_cache() -> str:
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or Path(cache, "torch_extensions")).resolve()
    if Path.home().resolve().is_relative_to(root):
        raise StepError(
            f"TORCH_EXTENSIONS_DIR is {root}, which is more than a cache. Give it a folder of its own"
        )
    # By default builds lie one level deeper, in a folder for each Python and CUDA.
    depth = "*" if os.environ.get("TORCH_EXTENSIONS_DIR") else "*/*"
    builds = {file.parent for sign in ("build.ninja", "lock") for file in root.glob(f"{depth}/{sign}")}
    for build in builds:
        # Nodes that share a home folder clear it at the same time.
        shutil.rmtree(build, ignore_errors=True)
        if build.exists():
            raise StepError(f"{build} cannot be removed. Check who owns it")
    return f"removed {len(builds)} build{'' if len(builds) == 1 else 's'} from {root}"


def fill_folder(path: str, workload: str, config: dict[str, Any]) -> str:
    """Runs a data workload as a one-node stage whose output is `path`. Its receipts make a repeat cheap."""
    target = Path(path)
    stage = target.with_name(f".{target.name}.node-setup")
    stage.mkdir(parents=True, exist_ok=True)
    with file_lock(stage / "lock"):
        saved = stage / "config.yaml"
        is_ours = saved.exists() and json.loads(saved.read_bytes()) == config
        if not is_ours and target.exists() and any(target.iterdir()):
            raise StepError(f"{target} holds something else. Remove it, or choose another path")
        target.mkdir(exist_ok=True)
        if not (stage / "output").is_symlink():
            (stage / "output").symlink_to(Path("..", target.name))
        write_atomically(saved, json.dumps(config, ensure_ascii=False))
        environment = {name: value for name, value in os.environ.items() if not name.startswith("LAUNCHER_")}
        environment |= {contract.STAGE_DIR: str(stage), "NNODES": "1", "NODE_RANK": "0"}
        command = [sys.executable, "-m", f"launcher.workloads.{workload}"]
        if status := subprocess.run(command, env=environment, check=False).returncode:
            sys.exit(process_tree.shell_status(status))
    return f"{target} is ready"


_STEPS: dict[str, Callable[..., str]] = {
    "clear_extension_cache": clear_extension_cache,
    "command": run_command,
    "fetch_dataset": fill_folder,
    "fetch_model": fill_folder,
    "nvme": prepare_scratch,
}


def main() -> None:
    steps = json.loads(Path(os.environ[contract.STAGE_DIR], STEPS_FILE).read_bytes())["steps"]
    for step in steps:
        Path(os.environ.get(CURRENT_STEP_FILE, os.devnull)).write_text(step["name"])
        try:
            result = _STEPS[step["step"]](**step["arguments"])
        except (StepError, OSError) as error:
            sys.exit(f"error: {error}")
        print(f"[launcher] {step['name']}: {result}", flush=True)


if __name__ == "__main__":
    main()
