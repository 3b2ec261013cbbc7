"""Implements DeepSpeed's ZeRO as a strategy.

Its state goes into our own checkpoints: DeepSpeed's are pickles, and bound to the number of ranks.
"""

import json
import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed import utils as fragments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.training.saved_model import trained_tensors
from launcher.workloads.training.strategies import Snapshot, Strategy, require_same_model
from launcher.workloads.training.tensor_files import OPTIMIZER, WEIGHTS, Reader

# DeepSpeed's own calls raise these, many times a step.
warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)

_MOMENTS = ("exp_avg", "exp_avg_sq")
_FP32_PARTS = (
    "fp32_partitioned_groups_flat",
    "single_partition_of_fp32_groups",
    "fp32_groups_flat_partition",
)
"""DeepSpeed uses these names under stage 3, under 1 and 2, and under 1 with bf16 weights and fp32 gradients."""
_FROM_THE_RECIPE = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "gradient_clipping",
)


def deepspeed_config(stage: int, own_file: str | None) -> dict[str, Any]:
    """Returns our config or the user's, with `auto` wherever Trainer is to fill in the recipe's value."""
    config: dict[str, Any] = {}
    if own_file:
        try:
            config = dict(json.loads(Path(own_file).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise WorkloadError(f"model.deepspeed_config: {own_file} is not a JSON object: {error}") from None
    zero = config.setdefault("zero_optimization", {})
    zero.setdefault("reduce_bucket_size", "auto")
    if zero.setdefault("stage", stage) != stage:
        raise WorkloadError(f"{own_file} has ZeRO stage {zero['stage']}, but model.strategy is zero{stage}")
    if "adam" not in (kind := config.get("optimizer", {}).get("type", "adam")).lower():
        raise WorkloadError(
            f"{own_file} asks for the optimiser {kind}, but checkpoints hold only Adam's state"
        )
    for precision in ("bf16", "fp16"):
        config[precision] = {**config.get(precision, {}), "enabled": "auto"}
    return config | dict.fromkeys(_FROM_THE_RECIPE, "auto")


def require_compilers(config: dict[str, Any], on_cuda: bool) -> None:
    """DeepSpeed compiles the optimiser that a config names, once the model is loaded. Ours names none."""
    from deepspeed.git_version_info import installed_ops
    from torch.utils import cpp_extension

    if "optimizer" not in config or config["optimizer"].get("params", {}).get("torch_adam"):
        return
    offload = config["zero_optimization"].get("offload_optimizer") or {}
    is_offloaded = offload.get("device", "none") != "none" or config["zero_optimization"].get("cpu_offload")
    if installed_ops.get("cpu_adam" if is_offloaded else "fused_adam"):
        return
    programs = {"nvcc": f"{cpp_extension.CUDA_HOME}/bin/nvcc"} if on_cuda and not is_offloaded else {}
    programs |= {"c++": os.environ.get("CXX", "c++").partition(" ")[0], "ninja": "ninja"}
    for name, program in programs.items():
        if not shutil.which(program):
            raise WorkloadError(
                f"the optimizer of model.deepspeed_config needs {name} in the job, and it is not there. "
                "Without that section, or with torch_adam among its params, nothing is compiled."
            )


class Zero(Strategy):
    _engine: Any = None

    def check_node(self) -> None:
        on_cuda = self.world.device.type == "cuda" and not torch.version.hip
        require_compilers(deepspeed_config(self.stage, self.settings.deepspeed_config), on_cuda)

    @property
    def name(self) -> str:
        return str(self.settings.strategy)

    @property
    def stage(self) -> int:
        return int(self.name.removeprefix("zero"))

    @property
    def shards_weights(self) -> bool:
        return self.stage == 3

    def trainer_arguments(self) -> dict[str, Any]:
        # On a CPU it would first compile an extension, which only inference uses.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed(torch.distributed.get_backend())
        return {"deepspeed": deepspeed_config(self.stage, self.settings.deepspeed_config)}

    def load_options(self) -> dict[str, Any]:
        return {"dtype": self.compute_dtype}

    def build(self, load: Callable[[], Any]) -> Any:
        """The engine shards the model later, and keeps fp32 weights of its own."""
        return load()

    def is_running(self, model: Any, wrapped: Any) -> bool:
        self._engine = wrapped
        return (
            isinstance(wrapped, deepspeed.DeepSpeedEngine) and wrapped.zero_optimization_stage() == self.stage
        )

    def parameter_counts(self, model: Any) -> tuple[int, int]:
        local = sum(getattr(value, "ds_tensor", value).numel() for value in model.parameters())
        return local, sum(_shape(value).numel() for value in model.parameters())

    def whole_weights(self, model: Any) -> Iterator[tuple[str, torch.Tensor]]:
        for name, value in trained_tensors(model).items():
            yield name, _gathered(value)
        # What is built from here on, such as the model to save, must not be partitioned.
        unset_hf_deepspeed_config()

    def snapshot(self, model: Any, optimizer: Any) -> Snapshot:
        """Gathers each tensor, which the ranks take turns to keep."""
        snapshot = Snapshot()
        if self.stage < 3:
            # DeepSpeed links its first group's moments to their parameters, and leaves the other groups out.
            self._engine.optimizer._relink_hp_params_optimizer_state()
        states = [state for state in self._engine.optimizer.optimizer.state.values() if state]
        step = max(self.world.gather(max((float(state["step"]) for state in states), default=0.0)))
        for number, (name, value) in enumerate(trained_tensors(model).items()):
            is_mine = number % self.world.size == self.world.rank
            whole = fragments.safe_get_full_fp32_param(value) if value.requires_grad else _gathered(value)
            if is_mine:
                snapshot.weights[name] = whole.cpu()
            for key in _MOMENTS if value.requires_grad and step else ():
                whole = fragments.safe_get_full_optimizer_state(value, key)
                snapshot.scalars[f"{name}/step"] = {"tensor": step}
                if is_mine:
                    snapshot.moments[f"{name}/{key}"] = whole.cpu()
        return snapshot

    @torch.no_grad()
    def restore(self, model: Any, optimizer: Any, folder: Path, scalars: dict[str, Any]) -> None:
        self.restore_weights(model, folder)
        moments = Reader(folder / OPTIMIZER)
        if steps := [value["tensor"] for entry, value in scalars.items() if entry.endswith("/step")]:
            self._start_moments(max(steps))
        for name, value in trained_tensors(model).items():
            for key in _MOMENTS if value.requires_grad else ():
                if (entry := f"{name}/{key}") in moments.shapes:
                    self._set(value, moments.whole(entry)[entry], key)

    @torch.no_grad()
    def restore_weights(self, model: Any, folder: Path) -> None:
        tensors, zero, weights = trained_tensors(model), self._engine.optimizer, Reader(folder / WEIGHTS)
        require_same_model(folder, weights, {name: _shape(value) for name, value in tensors.items()})
        if self.stage == 3:
            # A validation can leave weights gathered, and those copies would go on being used.
            self._engine.empty_partition_cache()
        for name, value in tensors.items():
            whole = weights.whole(name)[name]
            if value.requires_grad:
                self._set(value, whole)
            elif not hasattr(value, "ds_id"):  # A frozen tower is as it was loaded.
                value.copy_(whole)
        if self.stage < 3:
            zero.update_lp_params()
            return
        for group in range(len(zero.fp32_partitioned_groups_flat)):
            zero._reassign_or_swap_out_partitioned_parameters(group)
        if zero.persistent_parameters:
            zero.persistent_parameters[0].partition(zero.persistent_parameters)
            zero.persistent_parameters[0].all_gather(zero.persistent_parameters)

    def _start_moments(self, step: float) -> None:
        """Creates Adam's state to restore into. Adam itself makes it only in its first step."""
        zero = self._engine.optimizer
        for flat in next(getattr(zero, name) for name in _FP32_PARTS if hasattr(zero, name)):
            counts_in_tensor = isinstance(zero.optimizer, torch.optim.Adam | torch.optim.AdamW)
            device = flat.device if zero.optimizer.defaults.get("fused") else "cpu"
            zero.optimizer.state[flat] = {
                "step": torch.tensor(step, device=device) if counts_in_tensor else int(step),
                **{key: torch.zeros_like(flat) for key in _MOMENTS},
            }
        if self.stage < 3:
            zero._relink_hp_params_optimizer_state()

    def _set(self, parameter: Any, whole: torch.Tensor, moment: str | None = None) -> None:
        if self.stage < 3:
            parameter.set_full_hp_param(whole, moment)
            return
        # Stage 3's own setter for whole tensors fails when the ranks do not divide their size.
        padded = torch.nn.functional.pad(whole.flatten(), (0, -whole.numel() % self.world.size))
        part = padded.chunk(self.world.size)[self.world.rank]
        self._engine.optimizer.set_local_hp_param(part, parameter, moment)


def _shape(value: Any) -> torch.Size:
    return getattr(value, "ds_shape", value.shape)


def _gathered(value: Any) -> torch.Tensor:
    with deepspeed.zero.GatheredParameters([value], enabled=hasattr(value, "ds_id")):
        whole: torch.Tensor = value.detach().clone()
    return whole
