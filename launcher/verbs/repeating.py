"""Prepares a saved config for a launch: `rerun` takes today's code, and `--config-path RUN` the run's own."""

import importlib.metadata
import os
import zipfile
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from io import BytesIO
from pathlib import Path
from typing import Any
from urllib.parse import quote

from launcher import __version__
from launcher.agent import adoption
from launcher.agent.contract import RUNTIME_FILE
from launcher.agent.files import read_json
from launcher.agent.spec import JobSpec
from launcher.config.overrides import Override
from launcher.plan import Plan
from launcher.runs.run import Run
from launcher.runs.runtime import runtime_archive
from launcher.settings.base import SCRIPT_KEY, config_key
from launcher.settings.dotted import Tree, get, put
from launcher.verbs.earlier_runs import EarlierRun, load_yaml

CODE_KEYS = ("entry_script", "entry_module", "code_dir")


def literal(path: Path | str) -> str:
    return str(path).replace("${", "\\${")


def sections_with(typed: Sequence[Override], keys: Container[str]) -> set[str]:
    """Returns the top-level keys beneath which the user has set one of `keys`, or which are chosen anew."""
    return {override.path[0] for override in typed if override.path[-1] in keys}


def _stages(tree: Tree, earlier: EarlierRun, typed: Sequence[Override]) -> Iterator[tuple[Run, str, Tree]]:
    """Yields each stage that keeps its saved section, with that section."""
    chosen = {override.key.rpartition("@")[2] for override in typed if len(override.path) == 1}
    for run in (one.run for one in (earlier.shared, earlier) if one):
        for stage in run.stage_names:
            key = SCRIPT_KEY if earlier.config.get(SCRIPT_KEY) else config_key(stage)
            if isinstance(tree.get(key), dict) and not chosen & {key, "pipeline"}:
                yield run, stage, tree[key]


def use_own_code(tree: Tree, earlier: EarlierRun, typed: Sequence[Override]) -> None:
    """Points scripts and reward functions at the run's copies, and a repository at the run's commit."""
    renewed = sections_with(typed, (*CODE_KEYS, "function"))
    for run, stage, section in _stages(tree, earlier, typed):
        if not any(tree.get(key) is section for key in renewed):
            _use_copy(section, run.folder / stage)
        if (git := JobSpec.read(run.folder / stage).git) and not sections_with(typed, ("branch", "commit")):
            tree["git"]["commit"] = git["commit"]
    # A new script replaces the copy that an earlier launch pointed the config at.
    for key in renewed & set(tree):
        if Path(get(tree, f"{key}.code_dir") or "/").is_relative_to(earlier.run.folder):
            tree[key]["code_dir"] = None


def use_todays_code(tree: Tree, earlier: EarlierRun, typed: Sequence[Override]) -> Iterator[str]:
    """Points scripts at where the run took them from. Yields a warning for each whose original is gone."""
    renewed = sections_with(typed, (*CODE_KEYS, "function"))
    for run, stage, section in _stages(tree, earlier, typed):
        folder, entry = run.stage(stage).code or (section.get("code_dir"), section.get("entry_script"))
        if not (run.folder / stage / "code").is_dir() or JobSpec.read(run.folder / stage).git:
            continue
        if any(tree.get(key) is section for key in renewed):
            if Path(section.get("code_dir") or "/").is_relative_to(run.folder):
                section["code_dir"] = None
        elif not os.path.exists(entry or folder or "."):
            _use_copy(section, run.folder / stage)
            yield f"{entry or folder} is gone, so {stage} runs the copy in {run.folder.name}."
        elif section.get("entry_script") and entry:
            section["entry_script"] = literal(entry)
            section["code_dir"] = literal(folder) if folder and section.get("code_dir") else None
        elif section.get("entry_module") and folder:
            section["code_dir"] = literal(folder)


def _use_copy(section: Tree, stage_dir: Path) -> None:
    """The original may be gone, or have changed, or be relative to another folder."""
    code = stage_dir / "code"
    if not code.is_dir() or JobSpec.read(stage_dir).git:
        return
    if function := get(section, "grpo.function"):
        file, _, name = function.rpartition(":")
        section["grpo"]["function"] = f"{literal(code / Path(file).name)}:{name}"
    elif section.get("entry_module"):
        section["code_dir"] = literal(code)
    else:
        parts = [part for part in Path(section.get("entry_script") or "").parts if part not in ("/", "..")]
        starts = range(len(parts)) if section.get("code_dir") else range(len(parts))[-1:]
        if script := next(filter(Path.is_file, (code.joinpath(*parts[start:]) for start in starts)), None):
            section |= {"code_dir": literal(code), "entry_script": literal(script)}


def use_own_commits(tree: Tree, earlier: EarlierRun, typed: Sequence[Override]) -> None:
    """Pins each stage's hub model and data to the commit that it had, as far as the run's folder tells."""
    for run, stage, section in _stages(tree, earlier, typed):
        folder = run.folder / stage
        own = load_yaml(folder / "config.yaml")
        name, revision = get(own, "model.hf_model_name_or_path"), get(own, "model.revision")
        note = run.folder / adoption.HUB_COMMITS / quote(f"{name}@{revision or 'main'}", safe="@")
        base = read_json(folder / "output/provenance.json").get("base") or {}
        commit = (
            note.read_text().strip() if note.is_file() else base.get("name") == name and base.get("commit")
        )
        if name and commit and not sections_with(typed, ("hf_model_name_or_path", "fallback")):
            section["model"]["revision"] = commit
        commits = read_json(folder / "data.json").get("commits", {})
        for key, place in (("model.data", "train_dir"), ("model.data.fallback", "path")):
            source = f"{get(section, f'{key}.{place}')}@{get(section, f'{key}.revision') or 'main'}"
            if source in commits and not sections_with(typed, (place,)):
                put(section, f"{key}.revision", commits[source])


def differences(earlier: EarlierRun, plan: Plan) -> list[str]:
    """Returns how a repeat of the run differs from it: in its data, and in the versions that it runs with."""
    name, jobs, found = earlier.run.folder.name, {job.name: job for job in plan.jobs}, list[str]()
    for stage in (stage for stage in earlier.stages() if stage.name in jobs):
        then, now = stage.run.stage(stage.name).fingerprint.files, jobs[stage.name].fingerprint.files
        for path, stamp in now.items():
            if path in then and then[path] and stamp and then[path] != stamp:
                found.append(f"{path} has another size or time than when {name} was launched.")
            elif not then and stamp and os.path.isfile(path) and _is_newer(path, stage.run):
                found.append(f"{path} was changed after {name} was launched.")
        found += _other_versions(read_json(stage.folder / "output/provenance.json").get("versions", {}), name)
    if older := older_code(earlier.run):
        found.append(older)
    return list(dict.fromkeys(found))


def _is_newer(path: str, run: Run) -> bool:
    return os.path.getmtime(path) > datetime.fromisoformat(run.record.created).timestamp()


def _other_versions(versions: Mapping[str, Any], run: str) -> Iterator[str]:
    for package, then in versions.items():
        with suppress(importlib.metadata.PackageNotFoundError):
            if package != "recipe-launcher" and (now := importlib.metadata.version(package)) != then:
                yield f"{run} ran with {package} {then}, and this machine has {now}."


def older_code(run: Run) -> str | None:
    """Returns a sentence if the launcher's code in the run is not the installed launcher's."""

    def contents(file: Path | BytesIO) -> dict[str, int]:
        with zipfile.ZipFile(file) as archive:
            return {member.filename: member.CRC for member in archive.infolist()}

    with suppress(OSError, zipfile.BadZipFile):
        if contents(run.folder / RUNTIME_FILE) == contents(BytesIO(runtime_archive())):
            return None
    then = f"release {run.record.version}" if run.record.version else "an earlier release"
    return (
        f"the launcher's code in {run.folder.name}, from {then}, is older than this launcher's or otherwise "
        f"differs. What runs now has today's, from release {__version__}."
    )
