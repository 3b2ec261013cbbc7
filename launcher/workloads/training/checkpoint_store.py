"""Writes a checkpoint from all ranks, whole or invisible, and agrees on the one to resume from."""

import errno
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from launcher.agent import checkpoints
from launcher.agent.checkpoints import Entry
from launcher.agent.records import warn
from launcher.workloads import heartbeats
from launcher.workloads.stage_run import StageRun, WorkloadError
from launcher.workloads.training.world import World

STATE_FILE = "state.json"

_PARTIAL = ".partial-"
_BLOCK = 1 << 26


@dataclass(frozen=True)
class CheckpointStore:
    """Saves and finds checkpoints. All ranks must call each method together."""

    run: StageRun[Any]
    world: World
    keep: int
    """Says how many checkpoints to keep; -1 keeps all."""
    needs: Callable[[Path], int | None] = lambda folder: None
    """Returns the step of a further checkpoint that must stay as long as the given one does."""

    def save(
        self,
        step: int,
        write_pieces: Callable[[Path], Iterable[Path]],
        write_common: Callable[[Path], object],
    ) -> Path:
        """Saves a checkpoint. All ranks run `write_pieces`, which returns their files; writers run `write_common`."""
        world, final = self.world, checkpoints.folder_for(self.run.checkpoint_dir, step)
        # Nodes that share no disk have their folders mirrored as they are, so they write in place.
        folder = final.with_name(f"{_PARTIAL}{step}-{self.run.attempt}") if world.shared_storage else final
        common: dict[str, Entry] = {}

        def begin() -> None:
            self.run.require_newest_attempt()
            for stale in (final, *self.run.checkpoint_dir.glob(f"{_PARTIAL}*")):
                checkpoints.remove(stale)
            folder.mkdir(parents=True)
            write_common(folder)
            common.update(checkpoints.settle(folder, checkpoints.files_in(folder)))

        def publish() -> None:
            self.run.require_newest_attempt()
            checkpoints.seal(folder, step, entries)
            folder.rename(final)

        try:
            world.on_writers(begin)
            with heartbeats.while_growing(self.run, folder) if world.is_writer else nullcontext():
                files = list(write_pieces(folder))
            self.run.heartbeat()
            own = world.run_all(lambda: checkpoints.settle(folder, files))
            # Rank 0's word counts last, for files that every node has written.
            parts = reversed(self._gather_entries(own | common))
            entries = {name: entry for part in parts for name, entry in part.items()}
            world.on_writers(publish)
        except OSError as error:
            if world.is_writer:
                shutil.rmtree(folder, ignore_errors=True)
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            cure = "The disk is full: free some space, then resume. " if is_full else ""
            raise WorkloadError(
                f"cannot write {final}: {error}. {cure}Earlier checkpoints are intact."
            ) from error
        if self.keep >= 0:
            keep = max(1, self.keep)
            world.on_writers(lambda: checkpoints.prune(self.run.checkpoint_dir, step, keep, self.needs))
        self.run.heartbeat()
        return final

    def newest(self) -> Path | None:
        """Returns the newest checkpoint that is whole, or None if none was ever sealed.

        Raises if one cannot be read, or if none of the sealed ones is whole. Nothing is changed then.
        """
        world, root = self.world, self.run.checkpoint_dir

        def look() -> dict[str, bool]:
            seen = checkpoints.candidates(root) if world.is_writer else []
            return {folder.name: checkpoints.is_sealed(folder) for folder in seen}

        views = world.gather(world.run_all(look))
        folders = {root / name for view in views for name, is_sealed in view.items() if is_sealed}
        problems: dict[Path, str | None] = {}
        found = checkpoints.first_whole(
            sorted(folders, key=lambda folder: -(checkpoints.step_of(folder) or 0)),
            lambda folder: problems.setdefault(folder, self._repair(folder)),
            warn if world.rank == 0 else lambda _: None,
        )
        if not found and world.rank == 0 and any(views):
            warn(f"no checkpoint in {root} has a {checkpoints.MANIFEST}, so training starts from step 0")
        for folder, problem in problems.items():
            if problem and not checkpoints.may_pass(problem):
                # Left sealed, a corrupt one would count as one of the checkpoints to keep.
                world.on_writers(partial((folder / checkpoints.MANIFEST).unlink, missing_ok=True))
        return found

    def best(self, step: int) -> Path:
        """Returns the checkpoint of the best step, once it is whole on every node."""
        folder = checkpoints.folder_for(self.run.checkpoint_dir, step)
        if problem := self._repair(folder):
            raise WorkloadError(
                f"{folder} has the lowest validation loss, but cannot be used: {problem}. Put it back, or resume "
                f"with {self.run.key('exp_manager.checkpoint_callback_params.monitor')}=step to publish the last step."
            )
        return folder

    def _gather_entries(self, entries: Mapping[str, Entry] | None) -> list[dict[str, Entry]]:
        parts = self.world.gather({name: vars(entry) for name, entry in (entries or {}).items()})
        return [{name: Entry(**fields) for name, fields in part.items()} for part in parts]

    def _repair(self, folder: Path) -> str | None:
        """Verifies each file once on each file system, and copies to a node what it lacks. Returns any damage left."""
        world = self.world
        manifests = self._gather_entries(
            world.run_all(lambda: checkpoints.read_manifest(folder) if world.is_writer else None)
        )
        entries = next(filter(None, manifests), None)
        if entries is None:
            return f"it has no readable {checkpoints.MANIFEST}"
        if checkpoints.WEIGHTS_ONLY in entries:
            return checkpoints.NO_OPTIMIZER
        # The ranks of a node are numbered in a row, and its first is its writer.
        writers = [rank for rank, is_writer in enumerate(world.gather(world.is_writer)) if is_writer]
        turn, turns = world.rank % (world.size // len(writers)), world.size // len(writers)
        mine = sorted(entries)[turn::turns]
        found = world.run_all(
            lambda: {name: checkpoints.file_damage(folder, name, entries[name]) for name in mine}
        )
        reports = world.gather(found)
        damage = {
            writer: {
                name: problem
                for report in reports[writer : writer + turns]
                for name, problem in report.items()
            }
            for writer in writers
        }
        for name in entries:
            if all(damage[writer][name] for writer in writers):
                return damage[0][name]
        for name, entry in entries.items():
            if lacking := [writer for writer in writers if damage[writer][name]]:
                source = next(writer for writer in writers if writer not in lacking)
                self._send(folder / name, entry.bytes, source, lacking)
        if world.is_writer and manifests[world.rank] != entries:
            checkpoints.seal(folder, checkpoints.step_of(folder) or 0, entries)
        world.barrier()
        return None

    def _send(self, path: Path, size: int, source: int, targets: list[int]) -> None:
        rank = self.world.rank
        if rank in targets:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"")
        for start in range(0, size, _BLOCK):
            data = bytearray(min(_BLOCK, size - start))
            if rank == source:
                with path.open("rb") as file:
                    file.seek(start)
                    file.readinto(data)
            block = torch.frombuffer(data, dtype=torch.uint8).to(self.world.device)
            torch.distributed.broadcast(block, source)
            if rank in targets:
                with path.open("ab") as file:
                    file.write(block.cpu().numpy())
