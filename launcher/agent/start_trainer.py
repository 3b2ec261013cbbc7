"""Becomes another project's trainer, in the surroundings that it expects.

python -m launcher.agent.start_trainer [OPTION ...] (torchrun | python | bash) ARGUMENT ...
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import resource
import shutil
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from launcher.agent import contract
from launcher.agent.files import write_atomically

_OPEN_FILES = 65535


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="start_trainer", allow_abbrev=False)
    parser.add_argument("--needs", help="a file that must be there")
    parser.add_argument("--needs-module", help="a module that must be there")
    parser.add_argument("--image-folder", help="where that module may lie without being installed")
    parser.add_argument("--install", action="append", default=[], help="a requirement for pip")
    parser.add_argument("--import-checkout", action="store_true", help="prefer it to the installed package")
    parser.add_argument("--config-copy", help="where the trainer looks for its config")
    parser.add_argument("--folder", default=".", help="where to run")
    parser.add_argument("--under", help="a program that runs the command")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    return parser.parse_args()


def _set_import_path(checkout: Path, wanted: bool) -> None:
    """The image's build of the trainer matches the image's libraries, so the checkout does not hide it unasked."""
    others = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if Path(path) != checkout]
    first = [str(checkout / "src"), str(checkout)] if wanted else []
    os.environ["PYTHONPATH"] = os.pathsep.join([*first, *others])


def _require_module(module: str, folder: str) -> None:
    """An image may count on its working folder to find the trainer, and the job runs in another."""
    package = module.partition(".")[0]
    if importlib.util.find_spec(package):
        return
    if not PathFinder.find_spec(package, [folder]):
        sys.exit(f"error: {sys.executable} cannot import {package}. Set `container` to the trainer's image.")
    os.environ["PYTHONPATH"] += os.pathsep + folder


def _allow_open_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (_OPEN_FILES if hard < 0 else min(_OPEN_FILES, hard), hard)
        )


def main() -> None:
    options, stage_dir = _options(), Path(os.environ[contract.STAGE_DIR])
    command = options.command
    if options.needs and not os.path.isfile(options.needs):
        sys.exit(f"error: there is no {options.needs} in {os.getcwd()}. Check git.* and the entry script.")
    if options.under and not shutil.which(options.under):
        sys.exit(f"error: {options.under} is not on the PATH. Set `container` to an image that has it.")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", *options.install]
    if options.install and subprocess.run(pip, check=False).returncode:
        sys.exit(f"error: {', '.join(options.install)} could not be installed. Use an image that has it.")
    if options.config_copy:
        # Nodes that share the checkout all do this at once, and none may read half a file.
        write_atomically(Path(options.config_copy), (stage_dir / "config.yaml").read_bytes(), parents=True)
    _set_import_path(stage_dir / "code", options.import_checkout)
    if options.needs_module:
        _require_module(options.needs_module, options.image_folder)
    _allow_open_files()
    os.chdir(options.folder)
    if command[0] == "torchrun":
        # Seeing this, Lightning would take its ranks from Slurm, which started only one task a node.
        os.environ.pop("SLURM_NTASKS", None)
        command = [sys.executable, "-m", "launcher.workloads.loopback", "torch.distributed.run", *command[1:]]
    elif command[0] == "python":
        command = [sys.executable, *command[1:]]
    command = [options.under, *command] if options.under else command
    os.execvp(command[0], command)


if __name__ == "__main__":
    main()
