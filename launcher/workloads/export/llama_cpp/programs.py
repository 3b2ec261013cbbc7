"""Runs llama.cpp's own converter and quantiser."""

import os
import shutil
import subprocess
import sys
from collections import deque
from collections.abc import Mapping
from pathlib import Path

from launcher.settings import gguf_rules
from launcher.settings.export import GgufSettings
from launcher.workloads.stage_run import WorkloadError


def require_installed(settings: GgufSettings, key: str) -> None:
    if settings.converter and not os.path.isfile(settings.converter):
        raise WorkloadError(
            f"there is no file {settings.converter} on this node. "
            f"Set {key}.gguf.converter to convert_hf_to_gguf.py in a checkout of llama.cpp."
        )
    if gguf_rules.needs_quantize_program(settings) and not shutil.which(settings.quantize_program):
        raise WorkloadError(
            f"{settings.quantization} needs {settings.quantize_program}, which is not installed on this node. "
            f"{gguf_rules.without_quantize_program(key)}."
        )


def convert(converter: str, model: Path, type_: str, title: str, file: Path) -> None:
    options = [f"--outfile={file}", f"--outtype={type_}", f"--model-name={title}"]
    cure = "A newer llama.cpp may know this model and its tokenizer; else take gguf out of formats"
    _run(Path(converter).name, [sys.executable, converter, str(model), *options], file, cure)


def name_tokens(source: Path, roles: Mapping[str, int], file: Path) -> None:
    """Copies a GGUF file, and gives tokens these roles in the copy."""
    options = [word for role, token in roles.items() for word in ("--special-token-by-id", role, str(token))]
    command = [sys.executable, "-m", "gguf.scripts.gguf_new_metadata", str(source), str(file), "--force"]
    _run("gguf_new_metadata", [*command, *options], file, "Upgrade the package gguf")


def quantize(program: str, source: Path, type_: str, file: Path) -> None:
    cure = "Upgrade llama.cpp, or use gguf.quantization=q8_0"
    _run(Path(program).name, [program, str(source), str(file), type_.upper()], file, cure)


def _run(name: str, command: list[str], file: Path, cure: str) -> None:
    """Runs a program that writes `file`. Its output goes to the log, and its last words into any error."""
    last = deque[str](maxlen=2)
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        for line in filter(None, map(str.strip, process.stdout or ())):
            print(line, flush=True)
            last.append(line)
    if process.returncode or not file.is_file():
        raise WorkloadError(
            f"{name} failed (status {process.returncode}): {' '.join(last).rstrip('.')}. {cure}."
        )
