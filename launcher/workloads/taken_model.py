"""Loads the model that a stage takes, whichever form it lies in, and writes it as a plain folder."""

import shutil
import sys
from pathlib import Path
from typing import Any

import torch

from launcher.agent import checkpoints
from launcher.stages.model_source import MODEL_KEY, ModelSource
from launcher.workloads import models, tensor_parallel_shards
from launcher.workloads.models import Loaded
from launcher.workloads.stage_run import StageRun, WorkloadError


def location(run: StageRun[Any]) -> str:
    """The user's path or hub name, or the earlier stage's folder."""
    if found := run.settings.model.hf_model_name_or_path or run.input("model"):
        return str(found)
    raise WorkloadError(f"there is no model. Set {MODEL_KEY}, or put a stage that makes one before this one.")


def given_base(run: StageRun[Any]) -> str | None:
    """An adapter names its base by a path that may not hold on this node, so these come first."""
    found = run.settings.model.base_model_name_or_path or run.input("base_model")
    return str(found) if found else None


def locate_checkpoint(folder: Path) -> Path | None:
    """`folder` if it is a checkpoint, or the newest complete one in it; None if it is neither."""
    # A model's own folder may hold either of the two; a checkpoint that was renamed has both.
    marks = [(folder / name).exists() for name in (checkpoints.MANIFEST, "weights")]
    if all(marks) or (any(marks) and checkpoints.step_of(folder) is not None):
        if problem := checkpoints.damage(folder):
            raise WorkloadError(f"{folder} is not a complete checkpoint: {problem}. Name its parent folder.")
        return folder
    if (folder / "config.json").exists() or not (
        checkpoints.numbered(folder) or folder.name == "checkpoints"
    ):
        return None
    if newest := checkpoints.newest(folder, lambda warning: print(warning, file=sys.stderr)):
        return newest
    raise WorkloadError(f"{folder} holds no complete checkpoint. Name a model's folder instead.")


def load(source: str, settings: ModelSource, base: str | None = None) -> Loaded:
    """A model, an adapter, a checkpoint or tensor-parallel shards. On the CPU."""
    trust = settings.trust_remote_code
    checkpoint = locate_checkpoint(Path(source)) if source.startswith("/") else None
    if checkpoint and (checkpoint / "weights").is_dir():
        # torch.distributed.checkpoint takes a second to import.
        from launcher.workloads.training.saved_model import load_checkpoint

        print(f"reading {checkpoint}")
        loaded = load_checkpoint(checkpoint, base_model=base, trust_remote_code=trust)
    elif Path(source, tensor_parallel_shards.INDEX).is_file():
        loaded = tensor_parallel_shards.join(Path(source), trust_remote_code=trust)
    else:
        options = {"revision": settings.revision, "dtype": settings.dtype}
        return models.load(checkpoint or source, base_model=base, trust_remote_code=trust, **options)
    set_dtype(loaded.model, settings.dtype)
    return loaded


def set_dtype(model: Any, dtype: str) -> None:
    """Buffers, and the layers that a model keeps in float32, stay as they are."""
    if dtype == "auto":
        return
    kept = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    kept.update(getattr(model, "_keep_in_fp32_modules", None) or () if dtype == "float16" else ())
    for name, weight in model.named_parameters():
        if weight.is_floating_point() and not kept.intersection(name.split(".")):
            weight.data = weight.data.to(getattr(torch, dtype))
            if not weight.isfinite().all():
                raise WorkloadError(f"{name} is not finite in {dtype}. Use model.dtype=bfloat16 or float32.")
    model.config.dtype = getattr(torch, dtype)


def load_for_writing(run: StageRun[Any], *, merge: bool = True) -> Loaded:
    """The stage's model on the CPU. Its weights are narrowed to `dtype` only after any merge."""
    settings, source = run.settings.model, location(run)
    merged_in = "float32" if settings.dtype == "float32" else "auto"
    loaded = load(source, settings.model_copy(update={"dtype": merged_in}), given_base(run))
    loaded = _merged(loaded, source) if merge else loaded
    set_dtype(loaded.model, settings.dtype)
    return loaded


def _merged(loaded: Loaded, source: str) -> Loaded:
    """The model with its adapter, if it has one, added into its weights."""
    model = loaded.model
    adapter = getattr(model, "peft_config", {}).get("default")
    if hasattr(model, "bottleneck_config") or (adapter and adapter.is_prompt_learning):
        kind = "a learned prompt" if adapter else "a bottleneck adapter"
        raise WorkloadError(
            f"{source} is {kind}, which cannot be merged into a model's weights. "
            "Use it as an adapter; conversion keeps it one with merge_adapter=false."
        )
    if adapter is None:
        return loaded
    return Loaded(model.merge_and_unload(safe_merge=True), loaded.tokenizer, loaded.kind)


def fresh_output(run: StageRun[Any]) -> Path:
    """The stage's `output/`, without what an earlier attempt left there."""
    run.require_newest_attempt()
    run.output_dir.mkdir(parents=True, exist_ok=True)
    for path in run.output_dir.iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
    return run.output_dir


def save(loaded: Loaded, folder: Path) -> None:
    """As `from_pretrained` reads it: a model with its tokenizer, or an adapter."""
    from launcher.workloads.training import saved_model

    model = loaded.model
    if hasattr(model, "bottleneck_config"):
        weights = {name: weight for name, weight in model.named_parameters() if ".bottleneck." in name}
        saved_model.save(model, loaded.tokenizer, weights, folder)
        return
    model.save_pretrained(
        folder, **({"save_embedding_layers": False} if hasattr(model, "peft_config") else {})
    )
    loaded.tokenizer.save_pretrained(folder)
    models.share_per_umask(folder)
