"""Writes `output/` from the ranks' weights, one tensor at a time, and loads it as a later stage will."""

import hashlib
import json
import shutil
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from launcher.workloads import heartbeats, models
from launcher.workloads.models import scratch
from launcher.workloads.models.provenance import Provenance
from launcher.workloads.models.structure import tower_names
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.training import saved_model
from launcher.workloads.training.model_checks import ModelChecks
from launcher.workloads.training.strategies import bit_sum

RANKS_FILE = "ranks.json"


@dataclass
class Publisher:
    checks: ModelChecks
    model: Any
    tokenizer: Any

    def __post_init__(self) -> None:
        self._run, self._strategy = self.checks.run, self.checks.strategy
        self._world, self._digest = self._strategy.world, hashlib.sha256()

    def publish(self, provenance: Provenance) -> None:
        """All ranks must call it. Rank 0 writes a draft, which becomes the output if all ranks had the same weights."""
        world, output = self._world, self._run.output_dir
        draft = output / f".draft-{self._run.attempt}"
        counts = self._strategy.parameter_counts(self.model)
        self._on_rank_0(self._remove_drafts)
        try:
            failure = self._write(draft)
            self._require_same_weights(*counts)
            self._on_rank_0(lambda: self._move(draft, provenance, failure))
        finally:
            if world.rank == 0:
                shutil.rmtree(draft, ignore_errors=True)
        world.print(f"wrote {output}")
        # A quantised base would have to be widened whole. The adapter's next load checks it.
        if not getattr(self.model, "is_quantized", False):
            self._on_rank_0(self._verify)

    def _on_rank_0(self, work: Callable[[], None]) -> None:
        self._world.run_all(work if self._world.rank == 0 else lambda: None)

    def _remove_drafts(self) -> None:
        self._run.require_newest_attempt()
        for stale in self._run.output_dir.glob(".draft-*"):
            shutil.rmtree(stale, ignore_errors=True)

    def _weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        frozen = tower_names(self.model)
        for name, value in self._strategy.whole_weights(self.model):
            self._run.heartbeat()
            if name not in frozen:  # Gemma 4's towers have bounds that may be infinite.
                self.checks.require_finite(name, value)
            self._digest.update(f"{name} {bit_sum(value)}".encode())
            yield name, value

    def _write(self, draft: Path) -> Exception | None:
        """Returns any error of the disk. The ranks gather each tensor together, so none may leave early."""
        weights, failure = self._weights(), None
        if self._world.rank == 0:
            try:
                with heartbeats.while_growing(self._run, draft):
                    saved_model.save(self.model, self.tokenizer, weights, draft)
            except (OSError, SafetensorError) as error:
                failure = error
                shutil.rmtree(draft, ignore_errors=True)
        for _ in weights:
            pass
        return failure

    def _require_same_weights(self, local: int, whole: int) -> None:
        world = self._world
        report = {"rank": world.rank, "host": socket.gethostname(), "local_parameters": local}
        ranks = world.gather({**report, "weights_checksum": self._digest.hexdigest()[:16]})
        for rank in ranks:
            line = "rank {rank} on {host}: {local_parameters} parameters, checksum {weights_checksum}"
            world.print(line.format(**rank))
        agree = len({rank["weights_checksum"] for rank in ranks}) == 1
        summary = {
            "strategy": self._strategy.name,
            "parameters": whole,
            "same_weights": agree,
            "ranks": ranks,
        }
        if world.rank == 0:
            self._run.require_newest_attempt()
            (self._run.folder / RANKS_FILE).write_text(json.dumps({"format": 1, **summary}, indent=1))
        if not agree:
            raise WorkloadError(
                f"the ranks ended with different weights (see {RANKS_FILE}); nothing is published"
            )
        if world.size > 1:
            world.print(f"all {world.size} ranks hold the same weights")

    def _move(self, draft: Path, provenance: Provenance, failure: Exception | None) -> None:
        # output/ may be a link or a mount, so its files are moved, not the folder.
        output = self._run.output_dir
        try:
            if failure:
                raise failure
            provenance.write(draft)
            self._run.require_newest_attempt()
            for path in sorted(draft.iterdir(), key=lambda path: path.name.endswith("config.json")):
                shutil.rmtree(output / path.name, ignore_errors=True)
                path.replace(output / path.name)
        except (OSError, SafetensorError) as error:
            raise WorkloadError(f"cannot write {output}: {error}. Make room, then resume.") from error

    def _verify(self) -> None:
        run = self._run
        output, trust = run.output_dir.absolute(), run.settings.model.trust_remote_code
        with heartbeats.while_computing(run), scratch.in_folder(run.folder, is_read_once=True):
            verified = models.load(output, trust_remote_code=trust).provenance
        assert verified
        run.require_newest_attempt()
        verified.write(output)
