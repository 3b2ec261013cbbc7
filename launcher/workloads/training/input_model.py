"""Loads the model that a stage takes, in whichever form it is stored, and writes one as a plain folder."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.agent import checkpoints
from launcher.settings.model_source import MODEL_KEY, ModelSource
from launcher.workloads import models
from launcher.workloads.models import Loaded, model_files, rewriting, untuned, weight_writer
from launcher.workloads.stage_run import StageRun, WorkloadError
from launcher.workloads.training import tensor_parallel_shards


def location(run: StageRun[Any]) -> str:
    """Returns the user's path or hub name, or the earlier stage's folder."""
    if found := run.settings.model.hf_model_name_or_path or run.input("model"):
        return str(found)
    raise WorkloadError(f"there is no model. Set {MODEL_KEY}, or put a stage that makes one before this one.")


def pinned_settings(run: StageRun[Any], source: str, settings: ModelSource) -> ModelSource:
    """Returns the settings with the run's commit in place of a hub model's branch or tag."""
    commit = model_files.pinned_commit(run.folder.parent, source, settings.revision)
    return settings.model_copy(update={"revision": commit})


def given_base(run: StageRun[Any]) -> str | None:
    """Returns the base model that the stage was given. It wins over the adapter's own path, which may not hold here."""
    found = run.settings.model.base_model_name_or_path or run.input("base_model")
    return str(found) if found else None


def locate_checkpoint(folder: Path) -> Path | None:
    """Returns `folder` if it is a checkpoint, or the newest complete one in it, or None if it is neither."""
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
    if newest := checkpoints.newest(folder):
        return newest
    raise WorkloadError(f"{folder} holds no complete checkpoint. Name a model's folder instead.")


def load(source: str, settings: ModelSource, base: str | Path | None = None) -> Loaded:
    """Loads a model, an adapter, a checkpoint or tensor-parallel shards onto the CPU."""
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
    models.set_dtype(loaded.model, settings.dtype)
    return loaded


def rewritten(run: StageRun[Any], *, merge: bool = True, dtype: str | None = None) -> rewriting.Rewritten:
    """Loads the stage's model onto the CPU, merged and cast for writing."""
    source = location(run)
    settings = pinned_settings(run, source, run.settings.model)
    as_stored = settings.model_copy(update={"dtype": "auto"})
    return rewriting.rewrite(
        lambda: load(source, as_stored, given_base(run)),
        source,
        dtype or settings.dtype,
        merge=merge,
        least_kept=run.settings.min_kept_share,
    )


def require_kept(run: StageRun[Any], result: rewriting.Rewritten) -> None:
    """Fails if the result keeps too little of the tuning. Call it after writing, so that the files can be inspected."""
    if (kept := result.kept_share) is None:
        return
    run.log_metrics(0, kept_share=kept)
    print(f"in {result.dtype}, the weights keep {kept:.1%} of what tuning changed")
    if kept < run.settings.min_kept_share:
        raise WorkloadError(
            f"in {result.dtype} the result keeps only {kept:.0%} of what tuning changed, and min_kept_share is "
            f"{run.settings.min_kept_share:g}. Use model.dtype=auto, or lower min_kept_share to accept the loss."
        )


def verify_written(run: StageRun[Any]) -> None:
    """Loads `output/` as a later stage will. The model that was written should be out of memory by now."""
    settings = ModelSource(trust_remote_code=run.settings.model.trust_remote_code)
    load(str(run.output_dir.absolute()), settings, given_base(run))


def fresh_output(run: StageRun[Any]) -> Path:
    """Returns the stage's `output/`, without what an earlier attempt left there."""
    run.require_newest_attempt()
    run.output_dir.mkdir(parents=True, exist_ok=True)
    for path in run.output_dir.iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
    return run.output_dir


def save(loaded: Loaded, folder: Path) -> None:
    """Writes a model or an adapter with its tokenizer, as `from_pretrained` reads it."""
    from launcher.workloads.training import saved_model

    model = loaded.model
    if loaded.provenance:
        folder.mkdir(parents=True, exist_ok=True)
        loaded.provenance.write(folder)
    if hasattr(model, "bottleneck_config"):
        weights = {name: weight for name, weight in model.named_parameters() if ".bottleneck." in name}
        saved_model.save(model, loaded.tokenizer, weights.items(), folder)
        return
    if hasattr(model, "peft_config"):
        model.save_pretrained(folder, save_embedding_layers=False)
    elif getattr(model, "hf_quantizer", None):
        model.save_pretrained(folder)
        untuned.of(model).copy_files(folder)
        untuned.of(model).warn_of_losses(keeps_unloaded=False)
        if loaded.provenance:
            replace(loaded.provenance, untuned=None).write(folder)
    else:
        weight_writer.write(model, model.state_dict().items(), folder)
    loaded.tokenizer.save_pretrained(folder)
    models.share_per_umask(folder)
