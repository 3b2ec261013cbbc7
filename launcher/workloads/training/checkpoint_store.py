"""Writes a checkpoint from all ranks, whole or invisible, and agrees on the one to resume from."""

import atexit
import errno
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from launcher.agent import checkpoints
from launcher.agent.checkpoints import Entry
from launcher.agent.free_memory import free_bytes
from launcher.agent.records import warn
from launcher.workloads import heartbeats
from launcher.workloads.stage_run import StageRun, WorkloadError
from launcher.workloads.training import tensor_files
from launcher.workloads.training.background import Threads
from launcher.workloads.training.tensor_files import Piece
from launcher.workloads.training.world import World

STATE_FILE = "state.json"

LEAST_IN_THE_BACKGROUND = 32 << 20
"""If no rank has this many bytes to write, training waits, and so cannot fail before the checkpoint is whole."""

_SHARE_FOR_COPIES = 0.5
_SECONDS_AT_EXIT = 120
_PARTIAL = ".partial-"
_BLOCK = 1 << 26


Parts = Mapping[str, Sequence[Piece]]
"""Maps each folder of a checkpoint to this rank's pieces in it."""


@dataclass
class CheckpointStore:
    """Saves and finds checkpoints. All ranks must call each method together."""

    run: StageRun[Any]
    world: World
    keep: int
    """Says how many checkpoints to keep; -1 keeps all."""
    needs: Callable[[Path], int | None] = lambda folder: None
    """Returns the step of a further checkpoint that must stay as long as the given one does."""
    _saves: int = 0
    _spared: int | None = None
    _last_step: int | None = None
    _writing: Future[None] | None = None
    _copies: dict[tuple[str, str], torch.Tensor] = field(default_factory=dict)
    """These are kept for the next checkpoint, since filling new memory takes several times as long."""

    def save(
        self, step: int, parts: Parts, write_common: Callable[[Path], object], *, may_go_on: bool
    ) -> None:
        """Saves a checkpoint. Writers run `write_common`. If training `may_go_on`, a thread may write a copy."""
        self.wait()
        world, final = self.world, checkpoints.folder_for(self.run.checkpoint_dir, step)
        # Nodes that share no disk have their folders mirrored as they are, so they write in place.
        folder = final.with_name(f"{_PARTIAL}{step}-{self.run.attempt}") if world.shared_storage else final
        common: list[Path] = []

        def begin() -> None:
            self.run.require_newest_attempt()
            for stale in (final, *self.run.checkpoint_dir.glob(f"{_PARTIAL}*")):
                checkpoints.remove(stale)
            folder.mkdir(parents=True)
            write_common(folder)
            common.extend(checkpoints.files_in(folder))

        with self._explaining_errors(step, folder):
            world.on_writers(begin)
        if goes_on := may_go_on and self._is_worth_a_copy(parts):
            parts = {name: [self._copy(name, piece) for piece in pieces] for name, pieces in parts.items()}
        self._saves, self._last_step = self._saves + 1, step
        ranks = Threads(world, f"{self.run.attempt}/{self._saves}")
        self._writing = world.in_a_thread(partial(self._write, ranks, step, folder, parts, common))
        if goes_on:
            # If training fails meanwhile, this checkpoint is the one to go on from.
            atexit.register(wait, [self._writing], _SECONDS_AT_EXIT)
        else:
            self.wait()

    def spare(self, step: int) -> None:
        """Keeps this step's checkpoint whatever newer ones there are, and lets go of the one that was spared before."""
        is_new, self._spared = step != self._spared, step
        is_sealed = self._writing is None or (self._writing.done() and not self.has_failed)
        if is_new and is_sealed and self._last_step is not None and self.keep >= 0 and self.world.is_writer:
            self.run.require_newest_attempt()
            self._prune(self._last_step)

    def _prune(self, step: int) -> None:
        checkpoints.prune(self.run.checkpoint_dir, step, max(1, self.keep), self.needs, self._spared)

    def discard_after(self, step: int) -> None:
        """Removes the checkpoints of later steps, the newest first."""

        def remove() -> None:
            self.run.require_newest_attempt()
            for folder in checkpoints.candidates(self.run.checkpoint_dir):
                if (checkpoints.step_of(folder) or 0) > step:
                    checkpoints.remove(folder)

        self.wait()
        self.world.on_writers(remove)

    @property
    def has_failed(self) -> bool:
        """Says whether this rank knows that the write in the background has failed. It makes no collective call."""
        return bool(self._writing and self._writing.done() and self._writing.exception())

    def wait(self, *, frees_memory: bool = False) -> None:
        """Returns once the last checkpoint is sealed, or raises what has kept it from that."""
        if writing := self._writing:
            self._writing = None
            self.world.run_all(writing.result)
            atexit.unregister(wait)
        if frees_memory:
            self._copies.clear()

    def _is_worth_a_copy(self, parts: Parts) -> bool:
        """Returns whether the write would be noticed, and every node has ample memory for its ranks' copies."""
        size = sum(piece.values.nbytes for pieces in parts.values() for piece in pieces)
        new = max(0, size - sum(copy.nbytes for copy in self._copies.values()))
        ranks = self.world.size // self.run.settings.trainer.num_nodes
        lacks_room = new * ranks > _SHARE_FOR_COPIES * free_bytes(psutil.Process().memory_info().rss * ranks)
        are_large, lack_room = self.world.sum(size >= LEAST_IN_THE_BACKGROUND, lacks_room)
        return bool(are_large and not lack_room)

    def _copy(self, part: str, piece: Piece) -> Piece:
        if (part, piece.name) not in self._copies:
            self._copies[part, piece.name] = torch.empty(
                piece.values.shape, dtype=piece.values.dtype, device="cpu"
            )
        return piece._replace(values=self._copies[part, piece.name].copy_(piece.values))

    def _write(self, ranks: Threads, step: int, folder: Path, parts: Parts, common: Sequence[Path]) -> None:
        final = checkpoints.folder_for(self.run.checkpoint_dir, step)

        def write_own() -> dict[str, dict[str, Any]]:
            entries = checkpoints.settle(folder, common)
            for name, pieces in parts.items():
                files = tensor_files.write(folder / name, pieces)
                entries |= {path.relative_to(folder).as_posix(): entry for path, entry in files.items()}
            return {name: vars(entry) for name, entry in entries.items()}

        def publish() -> None:
            self.run.require_newest_attempt()
            # Rank 0's word counts last, for files that every node has written.
            entries = {name: Entry(**entry) for own in reversed(written) for name, entry in own.items()}
            checkpoints.seal(folder, step, entries)
            folder.rename(final)

        with self._explaining_errors(step, folder):
            with heartbeats.while_growing(self.run, folder) if self.world.is_writer else nullcontext():
                written = ranks.gather(ranks.run_all(write_own))
            ranks.on_writers(publish)
        if self.keep >= 0:
            ranks.on_writers(partial(self._prune, step))
        self.run.heartbeat()
        self.world.print(f"saved {final}")

    @contextmanager
    def _explaining_errors(self, step: int, folder: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if self.world.is_writer:
                shutil.rmtree(folder, ignore_errors=True)
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            cure = "The disk is full: free some space, then resume. " if is_full else ""
            final = checkpoints.folder_for(self.run.checkpoint_dir, step)
            raise WorkloadError(
                f"cannot write {final}: {error}. {cure}Earlier checkpoints are intact."
            ) from error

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
        self._last_step = checkpoints.step_of(found) if found else None
        return found

    def best(self, step: int) -> Path:
        """Returns the checkpoint of the best step, once it is whole on every node."""
        self.wait()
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
