"""Says which files of a finished stage are spare, finds them here or in the cluster, and deletes them."""

import errno
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from launcher.agent import checkpoints
from launcher.agent.files import write_json
from launcher.clusters.registry import cluster_of
from launcher.runs.disk_use import own_folder, walk
from launcher.runs.outcomes import CLEANED_FILE, cleaned_of
from launcher.runs.run import Run


class Kind(StrEnum):
    OPTIMIZER = "optimizer"
    TOKENS = "tokens"
    CHECKPOINTS = "checkpoints"
    WEIGHTS = "weights"


ADAPTER_CONFIGS = ("adapter_config.json", "bottleneck_config.json")

_WEIGHTS = (
    *("*.safetensors", "*.safetensors.index.json", "*model*.bin", "*.pt", "*.pth", "*.ckpt"),
    *("*.gguf", "*.onnx", "*.onnx?data"),
)
_PATTERNS = {
    Kind.OPTIMIZER: [f"checkpoints/checkpoint-*/{part}" for part in checkpoints.OPTIMIZER_PARTS],
    Kind.TOKENS: ["tokens/" + "?" * 12],
    Kind.CHECKPOINTS: ["checkpoints/*"],
    Kind.WEIGHTS: [f"output/{'*/' * depth}{name}" for depth in range(3) for name in _WEIGHTS],
}
"""These are relative to a stage's folder."""
_VOUCHING = (checkpoints.MANIFEST, "trainer_state.json", "notes.json")
"""Each says that its folder is whole, and so has to go first."""

Wanted = Mapping[str, Sequence[Kind]]
"""This lists the kinds to delete, by stage."""


@dataclass(frozen=True)
class Part:
    """Holds one stage's files of one kind, either on this machine or on the cluster's own storage."""

    run: Run
    stage: str
    kind: Kind
    folder: Path | None = None
    """The files here lie beneath this real path."""
    files: Mapping[Path, os.stat_result] = field(default_factory=dict)
    stored: Mapping[str, int] = field(default_factory=dict)

    @property
    def identity(self) -> tuple[object, ...]:
        return self.run.folder, self.stage, self.kind, self.folder


def folder_name(kind: Kind) -> str:
    return _PATTERNS[kind][0].partition("/")[0]


def _is_of(kind: Kind, path: str) -> bool:
    return any(checkpoints.lies_in(path, pattern) for pattern in _PATTERNS[kind])


def part_here(run: Run, stage: str, kind: Kind) -> Part:
    """Finds the files. The part has no folder if a link leads away from the run."""
    folder, files = own_folder(run, stage, name := folder_name(kind)), {}
    for entry in walk(folder) if folder else ():
        if not entry.is_dir(follow_symlinks=False) and _is_of(kind, name + entry.path[len(str(folder)) :]):
            with suppress(FileNotFoundError):
                files[Path(entry.path)] = entry.stat(follow_symlinks=False)
    return Part(run, stage, kind, folder, files)


def stored_parts(run: Run, wanted: Wanted) -> list[Part] | None:
    """Returns None if the back end cannot reach its files."""
    pairs = [(stage, kind) for stage, kinds in wanted.items() for kind in kinds]
    sizes = cluster_of(run).stored_sizes(
        run, [f"{s}/{glob}" for s, kind in pairs for glob in _PATTERNS[kind]]
    )
    if sizes is None:
        return None
    parts = []
    by_stage: dict[str, dict[str, int]] = defaultdict(dict)
    for path, size in sizes.items():
        by_stage[path.partition("/")[0]][path] = size
    for stage, kind in pairs:
        if stored := {p: size for p, size in by_stage[stage].items() if _is_of(kind, p.partition("/")[2])}:
            parts.append(Part(run, stage, kind, stored=stored))
    return parts


def remove(part: Part) -> None:
    """Deletes the files. If that is cut short, nothing looks whole that is not, and a second call ends it."""
    try:
        _note_removal(part)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        # A full disk is a common reason to clean, and the notes need room.
        _delete(part)
        _note_removal(part)
    else:
        _delete(part)


def _note_removal(part: Part) -> None:
    stage_dir = part.run.folder / part.stage
    write_json(stage_dir / CLEANED_FILE, {"removed": sorted({*cleaned_of(stage_dir), part.kind})})
    if part.folder and part.kind is Kind.OPTIMIZER:
        for name in {file.relative_to(part.folder).parts[0] for file in part.files}:
            checkpoints.disown_optimizer(part.folder / name)


def _delete(part: Part) -> None:
    if not part.folder:
        cluster_of(part.run).remove_stored(part.run, list(part.stored))
        return
    if part.kind is Kind.WEIGHTS:
        # Without its weights, the folder is not to be taken for a model.
        for config in {
            file.with_name(name) for file in part.files for name in ("config.json", *ADAPTER_CONFIGS)
        }:
            config.unlink(missing_ok=True)
    for file in sorted(part.files, key=lambda file: file.name not in _VOUCHING):
        file.unlink(missing_ok=True)
    emptied = {parent for file in part.files for parent in file.parents if part.folder in parent.parents}
    for folder in [*sorted(emptied, reverse=True), *([part.folder] if part.kind is Kind.TOKENS else [])]:
        with suppress(OSError):  # it holds more
            folder.rmdir()
