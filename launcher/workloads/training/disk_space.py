"""Checks that the disks have room for what training will write.

Only what is certain fails a stage, since a false alarm would stop a run that can finish.
"""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.agent import checkpoints
from launcher.agent.deadlines import deadline
from launcher.agent.records import warn
from launcher.workloads.models import model_files
from launcher.workloads.stage_run import StageRun, WorkloadError
from launcher.workloads.training.saved_model import trained_tensors
from launcher.workloads.training.strategies import Strategy
from validations.memory.model_types import UnknownArchitectureError, read_architecture
from validations.memory.verdict import format_bytes


@dataclass(frozen=True)
class DiskSpace:
    """All ranks must call each method together."""

    run: StageRun[Any]
    strategy: Strategy
    first_step: int

    def before_loading(self, source: str, commit: str | None, config: Any) -> None:
        """Checks by the model's config, before its weights are downloaded and the data is tokenized."""
        try:
            architecture = read_architecture(config.to_dict())
        except UnknownArchitectureError:
            return
        settings = self.run.settings
        # A classifier has no language head, and an adapter's size is known only once it is built.
        parameters = architecture.parameters - architecture.embedding * (not architecture.tied)
        trained = 0 if settings.model.peft.peft_type else parameters - architecture.towers

        def check() -> None:
            download = {}
            if commit and not getattr(config, "quantization_config", None):
                folder = model_files.folder_of(source, commit)
                if not (any(folder.glob("*.safetensors")) or any(folder.glob("*.bin"))):
                    download = {folder: 2 * parameters}
            self._check(trained, settings.trainer.max_steps, download, warns=False)

        self.strategy.world.on_writers(check)

    def before_first_step(self, model: Any, total_steps: int) -> None:
        trained = sum(getattr(w, "ds_numel", w.numel()) for w in trained_tensors(model).values())
        self.strategy.world.on_writers(lambda: self._check(trained, total_steps, {}, warns=True))

    def _check(
        self, trained: int, total_steps: int | None, download: dict[Path, int], *, warns: bool
    ) -> None:
        policy, saves = self.run.settings.exp_manager.checkpoint_callback_params, self._saves(total_steps)
        with deadline():
            if shortfall := self._shortfall(trained, saves, download):
                raise WorkloadError(
                    f"{shortfall} Make room, set exp_manager.exp_dir, or keep fewer checkpoints with "
                    f"{self.run.key('exp_manager.checkpoint_callback_params.save_top_k')}."
                )
            # How many checkpoints the clock will ask for depends on the speed.
            may_save = (
                policy.train_time_interval and policy.save_top_k and (total_steps or 0) > self.first_step
            )
            most = max(saves, policy.save_top_k) + 1
            if warns and may_save and (shortfall := self._shortfall(trained, most, download)):
                warn(f"if training lasts for {most} checkpoints, then {shortfall}")

    def _saves(self, total_steps: int | None) -> int:
        """Returns the number of checkpoints that this attempt is sure to take if it runs to the end."""
        experiment = self.run.settings.exp_manager
        policy = experiment.checkpoint_callback_params
        if not policy.save_top_k or (self.first_step and (total_steps or 0) <= self.first_step):
            return 0
        if experiment.patience or not total_steps or not (every := policy.every_n_train_steps):
            return int(policy.save_last and not (experiment.patience and self.first_step))
        return int(
            total_steps // every - self.first_step // every + (policy.save_last and total_steps % every > 0)
        )

    def _shortfall(self, trained: int, saves: int, download: dict[Path, int]) -> str | None:
        """Describes the first disk that is too small, while a checkpoint is written or at the end."""
        run, world, model = self.run, self.strategy.world, self.run.settings.model
        output_dir, checkpoint_dir = (
            f if f.exists() else run.folder for f in (run.output_dir, run.checkpoint_dir)
        )
        output = trained * (self.strategy.compute_dtype.itemsize if model.uses_deepspeed else 4)
        output = (output if world.rank == 0 else 0) - _bytes_in(run.output_dir.glob(".draft-*"))
        # Nodes that share no disk each hold a part of a checkpoint.
        holds_all = world.shared_storage or run.settings.trainer.num_nodes == 1
        size = trained * (12 if model.optim.name == "adamw" else 4)
        peak, final = self._growth(size, saves) if holds_all and saves else (0, 0)
        for moment in ([(checkpoint_dir, final), (output_dir, output)], [(checkpoint_dir, peak)]):
            writes = [*moment, *download.items()]
            for folder, _ in writes:
                need = sum(size for other, size in writes if other.stat().st_dev == folder.stat().st_dev)
                # A mounted bucket may report no size at all.
                if (disk := shutil.disk_usage(folder)).total and disk.free < need:
                    return (
                        f"the disk under {folder} is full: training will write at least {format_bytes(need)}"
                        f"{' with the download' if download else ''}, and {format_bytes(disk.free)} are free."
                    )
        return None

    def _growth(self, size: int, saves: int) -> tuple[int, int]:
        """Returns by how much the checkpoints grow, at the most and in the end. Old ones go once a new one is whole."""
        root, keep = (
            self.run.checkpoint_dir,
            self.run.settings.exp_manager.checkpoint_callback_params.save_top_k,
        )
        now = _bytes_in([root])
        held = [
            _bytes_in([one])
            for one in checkpoints.complete(root)
            if (checkpoints.step_of(one) or 0) <= self.first_step
        ]
        if keep < 0:
            return (sum(held) + saves * size - now,) * 2
        peak = 0
        for _ in range(min(saves, keep + 1)):
            peak = max(peak, sum(held) + size)
            held = [*held, size][-keep:]
        return peak - now, sum(held) - now


def _bytes_in(folders: Iterable[Path]) -> int:
    total = 0
    for folder in folders:
        with suppress(OSError):
            for path in folder.rglob("*"):
                total += path.stat().st_size if path.is_file() else 0
    return total
