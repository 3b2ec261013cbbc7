"""Sees to what must hold before a stage's first attempt: its inputs, folders, packages and code."""

from __future__ import annotations

import os
import shutil
import site
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from launcher.agent import adoption, contract, records
from launcher.agent.git import checkout_commands, git_environment
from launcher.agent.node_log import NodeLog
from launcher.agent.spec import JobSpec


class PreparationError(Exception):
    pass


def missing_input(spec: JobSpec, stage_dir: Path) -> tuple[str, str] | None:
    """Returns why the stage must be skipped, and the stage at fault, or None if it can run."""
    for stage, run_id in spec.borrowed.items():
        with suppress(FileExistsError):
            (stage_dir.parent / stage).symlink_to(Path("..", run_id, stage))
    try:
        adoption.take_all(stage_dir.parent, spec.taken, lambda text: records.add_warning(stage_dir, text))
    except OSError as error:
        return f"cannot take the files of an earlier run: {error}", stage_dir.name
    for needed in spec.inputs:
        maker = needed["stage"]
        wanted = f"needs the {needed['kind']} from {maker}"
        if maker in spec.taken and not any((stage_dir.parent / maker).glob("output/*")):
            wanted += f" of {spec.taken[maker]['run']}"
        if failure := _failure_of(stage_dir.parent / maker, wanted):
            return failure
        if not any((stage_dir.parent / maker / needed["folder"]).glob("*")):
            return f"{wanted}, whose {needed['folder']} folder is empty or missing", maker
    for stage in spec.requires:
        if failure := _failure_of(stage_dir.parent / stage, f"may read the unfinished work of {stage}"):
            return failure
    return None


def _failure_of(stage_dir: Path, subject: str) -> tuple[str, str] | None:
    """Returns how that stage ended and the stage at fault, or None if it has succeeded."""
    record = records.read_record(stage_dir) or {}
    state = record.get("state", "")
    if state == "succeeded":
        return None
    if state == "skipped":
        return f"{subject}, which was skipped because of {record['at_fault']}", record["at_fault"]
    endings = {"failed": "failed", "cancelled": "was cancelled"}
    return f"{subject}, which {endings.get(state, 'did not finish')}", stage_dir.name


def prepare_node(spec: JobSpec, stage_dir: Path, log: NodeLog) -> None:
    """Checks the secrets and git, and installs the packages. It runs on every node at once."""
    if missing := [name for name in spec.secrets if not os.environ.get(name)]:
        raise PreparationError(f"the secret {', '.join(missing)} did not reach the job")
    if spec.git and not (stage_dir / "code").exists() and not shutil.which("git"):
        raise PreparationError("git.* needs git in the job, and it is not on the PATH there")
    if spec.install is not None:
        _install(spec.install, stage_dir.parent / contract.RUNTIME_FILE, log)


def prepare_folder(spec: JobSpec, stage_dir: Path, log: NodeLog) -> None:
    """Links the storage and checks out the code: on the first node, then on any that does not share its disk."""
    for name in ("output", "checkpoints"):
        if spec.storage and not (stage_dir / name).is_symlink():
            Path(spec.storage, name).mkdir(parents=True, exist_ok=True)
            (stage_dir / name).symlink_to(Path(spec.storage, name))
    if not os.path.lexists(stage_dir / "checkpoints"):
        (stage_dir / "checkpoints").mkdir(exist_ok=True)
    if spec.git and not (stage_dir / "code").exists():
        _check_out(spec.git, stage_dir / "code", log)


def _run(
    command: Sequence[str], log: NodeLog, problem: str, environment: Mapping[str, str] | None = None
) -> None:
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        assert process.stdout is not None
        log.copy_from(process.stdout.fileno())
    if process.returncode:
        raise PreparationError(problem)


def _install(packages: Sequence[str], runtime: Path, log: NodeLog) -> None:
    log.say(f"installing {', '.join(packages)}; an image that has them starts sooner")
    target = Path(tempfile.mkdtemp(prefix="launcher-packages-"))
    with zipfile.ZipFile(runtime) as archive:
        constraints = archive.extract("constraints.txt", target)
    # A virtual environment over the image's packages needs no root, and leaves its torch in place.
    problem = "the job's packages could not be installed. If nodes cannot reach PyPI, set `container` to a baked image"
    _run([sys.executable, "-m", "venv", "--system-site-packages", "--without-pip", str(target)], log, problem)
    # The image's Python may be a virtual environment itself, whose packages that flag does not reach.
    own = next(target.glob("lib/python*/site-packages"))
    (own / "image.pth").write_text("\n".join(site.getsitepackages()) + "\n")
    python = str(target / "bin" / "python")
    pip = [python, "-m", "pip", "install", "--quiet", "--no-cache-dir"]
    # A package with a pin of its own, as optimum-neuron has, brings the versions that go with it.
    if not any("==" in name for name in packages):
        pip += ["--constraint", constraints]
    _run([*pip, "pydantic", "pyyaml", *packages], log, problem)
    os.environ["PATH"] = f"{target / 'bin'}{os.pathsep}{os.environ.get('PATH', '')}"


def _check_out(git: Mapping[str, str | None], target: Path, log: NodeLog) -> None:
    wanted = git["commit"] or git["branch"] or "the default branch"
    log.say(f"checking out {wanted} of {git['url']}")
    draft = target.with_name(".code.draft")
    shutil.rmtree(draft, ignore_errors=True)
    problem = f"cannot check out {wanted} of {git['url']}. Check git.branch, git.commit and git.token"
    for command in checkout_commands(str(git["url"]), git["branch"], git["commit"], draft):
        _run(command, log, problem, git_environment(str(git["url"]), os.environ))
    draft.rename(target)
