"""Checks the model in training: before the first step, at each checkpoint, and at the end."""

import math
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from launcher.agent import records
from launcher.workloads import models
from launcher.workloads.models import probe, quantised, untuned
from launcher.workloads.models.provenance import Base, Provenance, config_fields, head_of, vocabulary_of
from launcher.workloads.stage_run import StageRun, WorkloadError
from launcher.workloads.training import saved_model
from launcher.workloads.training.strategies import DTYPES, Strategy


class DivergedError(WorkloadError):
    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem

    def __str__(self) -> str:
        cure = "Lower model.optim.lr, or use a longer warm-up or a higher precision"
        return f"training has diverged: {self.problem}. {cure}."


@dataclass
class ModelChecks:
    """Holds what the model was at the start. All ranks must call each method together."""

    run: StageRun[Any]
    strategy: Strategy
    tokenizer: Any
    base: Base | None
    stored_dtype: torch.dtype | None = None
    """This is the type in which later stages load an adapter's base."""
    _rows: probe.Rows = field(default_factory=list)
    _outputs_at_start: probe.Outputs = field(default_factory=list)
    _checksum_at_start: int | None = 0
    """It is None once a checkpoint has shown that training changed the weights."""
    _vocabulary: str | None = None
    """This is the digest of the tokenizer as a later load will find it."""
    _untuned: str | None = None

    def before_first_step(self, model: Any, *, is_blank: bool = False) -> None:
        """Notes the model as it was built, and tries now what could otherwise fail only after the last step.

        A blank model awaits a checkpoint, which knows how it started.
        """
        self._rows = probe.probe_rows(self.tokenizer)
        if not is_blank:
            self._outputs_at_start = self._outputs(model)
            self._checksum_at_start = self.strategy.local_checksum(model)
        if self.strategy.world.any(not all(map(math.isfinite, self._outputs_at_start))):
            raise WorkloadError(
                f"the model's outputs are not finite before the first step, in {self.strategy.precision}. "
                "Check its weights, or use a higher trainer.precision."
            )
        self.strategy.world.on_writers(lambda: self._try_saving(model))
        self._vocabulary, self._untuned = self.strategy.world.gather((self._vocabulary, self._untuned))[0]

    def start(self, model: Any) -> dict[str, Any]:
        """Returns what a checkpoint must know of the start, so that resuming needs no starting weights."""
        outputs = self.strategy.world.gather(self._outputs_at_start if self.strategy.world.rank == 0 else [])[
            0
        ]
        if self.has_changed(model):
            self._checksum_at_start = None
        return {"outputs": outputs, "has_changed": self._checksum_at_start is None}

    def recall_start(self, model: Any, start: dict[str, Any]) -> None:
        """Takes up what `start` returned. The model must hold that checkpoint's weights."""
        self._outputs_at_start = start["outputs"]
        self._checksum_at_start = None if start["has_changed"] else self.strategy.local_checksum(model)

    def after_restoring(self, model: Any, checkpoint: Path) -> None:
        if not (saved := Provenance.read(checkpoint)):
            return
        found = self._outputs(model, saved.rows)
        problem = probe.mismatch(
            saved.outputs,
            found,
            max(saved.precision, self.precision, key=probe.ROUNDING.__getitem__),
            model,
            lambda: self._outputs(model, saved.rows),
            self.strategy.world.any,
        )
        if problem or saved.rows != self._rows or saved.vocabulary not in (None, self._vocabulary):
            raise WorkloadError(
                f"the model is no longer the one that {checkpoint} was taken of: "
                f"{problem or 'it reads text otherwise'}. What differs: "
                f"{saved.differences(model, self.tokenizer, self.base)}. Put that back, or launch a new run."
            )

    def provenance(self, model: Any, step: int) -> Provenance:
        """Describes the model as it is now. The result is the same on all ranks, since nodes may each write a copy."""
        world, settings = self.strategy.world, self.run.settings.model
        found = self.finite_outputs(model, step)
        own = {
            "outputs": found,
            "change": None if settings.is_new else probe.distance(found, self._outputs_at_start),
            "data": records.remarks(self.run.folder).get("data", {}).get("identity"),
        }
        layers = quantised.describe(model, settings.peft.peft_type)
        return Provenance(
            head=head_of(model),
            config=config_fields(saved_model.plain_config(model)),
            rows=self._rows,
            precision=self._precision_once_loaded(model),
            base=self.base,
            vocabulary=self._vocabulary,
            untuned=self._untuned,
            pretrained=settings.is_new,
            quantised=layers and {**layers, "dtype": str(self.strategy.compute_dtype).removeprefix("torch.")},
            **world.gather(own if world.rank == 0 else {})[0],
        )

    def finite_outputs(self, model: Any, step: int) -> probe.Outputs:
        found = self._outputs(model)
        if self.strategy.world.any(not all(map(math.isfinite, found))):
            raise DivergedError(f"the model's outputs are not finite after step {step}")
        return found

    def has_changed(self, model: Any) -> bool:
        if self._checksum_at_start is None:
            return True
        return self.strategy.world.any(self.strategy.local_checksum(model) != self._checksum_at_start)

    def require_change(self, model: Any) -> None:
        if not self.has_changed(model):
            raise WorkloadError(
                "training has changed no weight: the learning rate or the gradient was 0 in every step, or too "
                "small for the precision. Check model.optim.lr, its warm-up and the number of steps; with "
                "rewards, check that the completions of a prompt get different ones."
            )

    def require_finite(self, name: str, weight: torch.Tensor) -> None:
        if (
            weight.is_floating_point()
            and weight.numel()
            and not torch.stack(weight.aminmax()).isfinite().all()
        ):
            raise DivergedError(f"{name} is not finite")

    @property
    def precision(self) -> str:
        """Returns the coarsest arithmetic that the model's outputs pass through."""
        settings, strategy = self.run.settings, self.strategy
        if settings.model.peft.peft_type == "qlora_8bit":
            return "int8"
        if settings.model.peft.peft_type == "qlora_4bit":
            return "bf16"  # On some CPUs bitsandbytes computes so, whatever it is asked for.
        is_tf32 = (
            strategy.precision == "fp32" and strategy.world.device.type == "cuda" and settings.trainer.tf32
        )
        return "tf32" if is_tf32 else strategy.precision

    def _precision_once_loaded(self, model: Any) -> str:
        """PEFT rounds a layer that was trained whole, such as a classifier's head, to the type of the base."""
        has_whole_layers = any("modules_to_save" in name for name, _ in model.named_parameters())
        narrow = next((name for name, dtype in DTYPES.items() if dtype is self.stored_dtype), "fp32")
        return max(self.precision, narrow if has_whole_layers else "fp32", key=probe.ROUNDING.__getitem__)

    def _outputs(self, model: Any, rows: probe.Rows | None = None) -> probe.Outputs:
        with self.strategy.autocast():
            found = probe.outputs(model, rows or self._rows, self.strategy.world.device)
        self.strategy.reshard(model)
        return found

    def _try_saving(self, model: Any) -> None:
        run, self._untuned = self.run, untuned.of(model).digest
        output_dir = run.output_dir if run.output_dir.exists() else run.folder
        try:
            with tempfile.TemporaryDirectory(prefix=".draft-", dir=output_dir) as draft:
                saved_model.describe(model, self.tokenizer, Path(draft))
                saved = models.load_tokenizer(draft, trust_remote_code=run.settings.model.trust_remote_code)
                self._vocabulary = vocabulary_of(saved)
            if getattr(model, "generation_config", None) is not None:
                model.generation_config.validate(strict=True)
        except (OSError, ValueError) as error:
            raise WorkloadError(f"the model could not be saved after training: {error}") from error
