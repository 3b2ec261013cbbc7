"""Finds out what the other runs in a results folder still need of the runs that are to be cleaned."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from launcher.agent.files import read_json
from launcher.agent.records import State
from launcher.agent.spec import SPEC_FILE
from launcher.clusters.registry import cluster_of
from launcher.runs.disk_use import LINKED, own_folder, walk
from launcher.runs.run import RECORD_FILE, Run
from launcher.settings.dotted import map_leaves
from launcher.verbs import control
from launcher.verbs.cleaning_parts import ADAPTER_CONFIGS
from validations.errors import LauncherError

_MODEL_FOLDERS = ("*/output", "*/output/*", "*/checkpoints/checkpoint-*")
_NAMING = ("after", "borrowed", "taken")
_WORD = re.compile(r"[\w.-]+")
_PATH = re.compile(r"/[^\s'\",:\]}]+")


@dataclass(frozen=True)
class Use:
    """Says that something in the run folder `user` loads, or links to, the real path `path`."""

    user: Path
    path: Path
    why: str
    is_as_a_model: bool


class Needs:
    def __init__(self, runs: Sequence[Run], results_dirs: Iterable[Path]) -> None:
        self.unfinished: dict[Path, list[str]] = defaultdict(list)
        """This lists, by the folder of a run, the runs that name it and have not succeeded."""
        self.unseen: dict[Path, list[str]] = defaultdict(list)
        """These name it too and have succeeded, but what they made is on a cluster, and may be an adapter on it."""
        self._uses: dict[Path, list[Use]] = defaultdict(list)
        self._real = cache(lambda path: Path(os.path.realpath(path)))
        self._by_word = {word: run for run in runs for word in (run.record.run_id, run.folder.name)}
        self._by_place = {place: run for run in runs for place in self._places_of(run)}
        for results_dir in {
            self._real(folder) for folder in (*results_dirs, *(r.folder.parent for r in runs))
        }:
            for record in sorted(results_dir.glob(f"*/{RECORD_FILE}")):
                self._look_at(self._real(record.parent))

    def uses_of(self, run: Run) -> Sequence[Use]:
        return self._uses[run.folder]

    def _places_of(self, run: Run) -> Iterator[Path]:
        yield self._real(run.folder)
        yield from filter(
            None, (own_folder(run, stage, name) for stage in run.stage_names for name in LINKED)
        )

    def _owner_of(self, path: str) -> Run | None:
        real = self._real(path)
        return next(
            (self._by_place[place] for place in (real, *real.parents) if place in self._by_place), None
        )

    def _look_at(self, folder: Path) -> None:
        is_cleaned, named = folder in self._by_place, self._named_by(folder)
        if named:
            has_succeeded, shares_files = _outcome_of(folder)
            for run_folder in named if not (has_succeeded and shares_files) else ():
                (self.unseen if has_succeeded else self.unfinished)[run_folder].append(folder.name)
        for use in (*_bases_in(folder), *(_links_in(folder) if named or is_cleaned else ())):
            if owner := self._owner_of(str(use.path)):
                self._uses[owner.folder].append(use)

    def _named_by(self, folder: Path) -> set[Path]:
        """Returns the folders of those runs to clean that this one names, or has a path into under any name."""
        specs = [read_json(file) for file in folder.glob(f"*/{SPEC_FILE}") if not file.parent.is_symlink()]
        fields = [spec.get(key) for spec in (read_json(folder / RECORD_FILE), *specs) for key in _NAMING]
        texts: list[str] = []
        map_leaves(fields, lambda leaf: texts.append(str(leaf)))
        with suppress(OSError):
            texts.append((folder / "config.yaml").read_text(encoding="utf-8", errors="replace"))
        text = "\n".join(texts)
        found = [
            *map(self._by_word.get, set(_WORD.findall(text))),
            *map(self._owner_of, set(_PATH.findall(text))),
        ]
        return {run.folder for run in found if run and self._real(run.folder) != folder}


def _outcome_of(folder: Path) -> tuple[bool, bool]:
    """Returns whether the run is known to have succeeded, and whether its files are on this machine."""
    try:
        run = Run.open(folder)
        return control.status(run).state is State.SUCCEEDED, cluster_of(run).shares_files
    except LauncherError:
        return False, False


def _bases_in(folder: Path) -> Iterator[Use]:
    configs = (
        file for at in _MODEL_FOLDERS for name in ADAPTER_CONFIGS for file in folder.glob(f"{at}/{name}")
    )
    for config in configs:
        base, stage = read_json(config).get("base_model_name_or_path"), config.relative_to(folder).parts[0]
        if isinstance(base, str) and os.path.isabs(base) and not (config.parent / "base").is_dir():
            why = f"the adapter of {folder.name}/{stage} loads that as its base"
            yield Use(folder, Path(os.path.realpath(base)), why, is_as_a_model=True)


def _links_in(folder: Path) -> Iterator[Use]:
    """A run links to what it could not copy or hard-link, and a script may link its output to a checkpoint."""
    for top in (top for name in LINKED for top in folder.glob(f"*/{name}") if not top.parent.is_symlink()):
        for link in filter(os.DirEntry.is_symlink, walk(top)):
            target = Path(os.path.realpath(link))
            # A `latest` among the checkpoints goes when they go.
            if not target.is_relative_to(os.path.realpath(top)):
                why = f"{os.path.relpath(link, folder.parent)} is a link to that"
                yield Use(folder, target, why, is_as_a_model=False)
