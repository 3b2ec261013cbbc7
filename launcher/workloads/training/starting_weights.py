"""Makes the model that a stage takes fit to train from: at one commit, verified, and as plain weights."""

import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.agent.files import write_atomically
from launcher.settings.model_source import ModelSource
from launcher.settings.training import TrainingSettings
from launcher.workloads import models
from launcher.workloads.models import model_files, provenance, rewriting, scratch
from launcher.workloads.models.provenance import Base, Provenance
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.training import input_model, new_tokens, tensor_parallel_shards
from launcher.workloads.training.session import MERGED_BASE, Session

_VERIFIED_FILE = ".verified-base"


def locate(session: Session, source: str) -> tuple[str, str | None]:
    """Returns the folder or hub name that `source` means, and its commit. All ranks must call it."""
    run, world, settings = session.run, session.world, session.run.settings.model
    began_on = _began_on(session)

    def find() -> tuple[str, str | None]:
        if began_on and began_on.commit and began_on.name == source:
            return source, began_on.commit
        checkpoint = input_model.locate_checkpoint(Path(source)) if os.path.isabs(source) else None
        return str(checkpoint or source), model_files.pinned_commit(
            run.folder.parent, source, settings.revision
        )

    source, commit = world.gather(world.run_all(find if world.rank == 0 else lambda: (source, None)))[0]
    return source, commit


def _began_on(session: Session) -> Base | None:
    earlier = Provenance.read(session.resume_from) if session.resume_from else None
    return earlier.base if earlier else None


def prepare(
    session: Session, source: str, commit: str | None, grown: Any | None
) -> tuple[str, str | None, Base | None]:
    """Returns the folder or hub name to load, its commit, and the base for the provenance. All ranks must call it.

    `grown` is the stage's tokenizer if it has new tokens, for which the model may need more rows.
    """
    run, world, settings = session.run, session.world, session.run.settings.model
    began_on = _began_on(session)
    if settings.is_new:
        return source, commit, None
    base = Base.of(source, commit)
    # Full supervised tuning is the one method whose checkpoints do not depend on the base.
    depends_on_base = settings.peft.peft_type or type(run.settings) is not TrainingSettings
    if began_on and depends_on_base and world.any(not base.matches(began_on)):
        raise WorkloadError(
            f"{session.resume_from} was trained on {began_on}, but {source} is now {base}. "
            "Put that model back, or launch a new run."
        )
    reading = ModelSource(revision=commit, trust_remote_code=settings.trust_remote_code)
    if _is_plain(source, commit) and not (grown and len(grown) > _vocabulary_size(source, reading)):
        if session.whole_checkpoint and began_on:
            return source, commit, began_on
        world.on_writers(lambda: _verify(session, source, reading, base))
        return source, commit, base
    # An adapter is of no use without its base, so a base that exists nowhere else goes into the output.
    folder = run.output_dir / model_files.OWN_BASE if settings.peft.peft_type else run.folder / MERGED_BASE
    world.on_writers(lambda: _merge(session, source, reading, folder, grown))
    return str(folder), None, base


def _vocabulary_size(source: str, reading: ModelSource) -> int:
    config = models.load_config(
        source, trust_remote_code=reading.trust_remote_code, revision=reading.revision
    )
    return int(config.get_text_config().vocab_size)


def _is_plain(source: str, commit: str | None) -> bool:
    is_pieces = any(Path(source, name).exists() for name in ("weights", tensor_parallel_shards.INDEX))
    return not (
        model_files.find_adapter(source, commit)
        or (is_pieces and not Path(source, "model.safetensors").exists())
    )


def _verify(session: Session, source: str, reading: ModelSource, base: Base) -> None:
    """Verifies the model as it is stored, since the ranks load it in their own way. A restart skips this."""
    note = session.run.folder / _VERIFIED_FILE
    if note.exists() and note.read_text(encoding="utf-8") == repr(base):
        return
    if model_files.provenance_of(source, reading.revision):
        with scratch.in_folder(session.run.folder, is_read_once=True):
            input_model.load(source, reading)
        write_atomically(note, repr(base))


def _merge(session: Session, source: str, reading: ModelSource, folder: Path, grown: Any | None) -> None:
    if (folder / provenance.FILE).exists():
        return
    given = session.run.input("base_model")
    # Full tuning keeps fp32 weights anyway, and a frozen base is cast to the training's precision.
    is_untouched = _is_plain(source, reading.revision) and not model_files.provenance_of(
        source, reading.revision
    )
    with scratch.in_folder(session.run.folder):
        result = rewriting.rewrite(
            lambda: input_model.load(source, reading, given), source, "auto" if is_untouched else "float32"
        )
    if result.kept_share is not None and result.kept_share < rewriting.LEAST_KEPT_SHARE:
        raise WorkloadError(f"merging {source} keeps only {result.kept_share:.0%} of what tuning changed.")
    loaded = result.loaded
    if grown and len(grown) > loaded.model.config.get_text_config().vocab_size:
        new_tokens.grow(loaded, grown)
        loaded = replace(loaded, tokenizer=grown)
        loaded = replace(loaded, provenance=rewriting.measured(loaded))
    # Processes that do not wait for each other, such as PPO's actors, may each get here.
    draft = folder.with_name(f".draft-base-{os.urandom(4).hex()}")
    try:
        input_model.save(loaded, draft)
        draft.rename(folder)
    except OSError as error:
        if not (folder / provenance.FILE).exists():
            raise WorkloadError(f"cannot write {folder}: {error}. Make room, then resume.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    session.world.print(f"starting from {source}, as written to {folder}")
