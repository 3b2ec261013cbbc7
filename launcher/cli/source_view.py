"""Describes where each stage's model and data come from, for the plan."""

from collections.abc import Iterator
from pathlib import Path

from launcher.cli.output import short_path
from launcher.plan import Artifact, Job
from launcher.settings.dotted import get
from launcher.settings.example_data import ExampleSource

_DATA = (Artifact.CORPUS, Artifact.DATASET)


def describe_sources(job: Job) -> Iterator[str]:
    parts = {"model": _model(job), "reward model": _reward_model(job), "data": _data(job)}
    if text := "; ".join(f"{what}: {source}" for what, source in parts.items() if source):
        yield f"{text[0].upper()}{text[1:]}."
    for entry in job.records.values():
        from launcher.planning.data.file_list import describe_files

        use = "trained on" if "trainer" in job.config else "read"
        yield from describe_files(ExampleSource.model_validate(entry["source"]), use)


def _model(job: Job) -> str | None:
    model = job.config.get("model")
    if taken := next((found for found in job.inputs if found.name == "model"), None):
        is_merged = taken.kind is Artifact.ADAPTER and "trainer" in job.config
        what = "the newest checkpoint" if taken.folder == "checkpoints" else f"the {taken.kind}"
        return f"{what} of {taken.stage}{', merged into its base' if is_merged else ''}"
    if not isinstance(model, dict):
        return None
    name = _named(model)
    if model.get("do_finetune") is False or (not name and model.get("architecture")):
        return f"random weights in the shape of {name}" if name else "random weights"
    return name


def _reward_model(job: Job) -> str | None:
    if taken := next((found for found in job.inputs if found.name == "reward_model"), None):
        return f"that of {taken.stage}"
    named = (get(job.config, f"{section}.reward_model") for section in ("grpo", "ppo"))
    return next((_named(source) for source in named if isinstance(source, dict)), None)


def _named(model: dict[str, object]) -> str | None:
    name, revision = model.get("hf_model_name_or_path"), model.get("revision")
    return f"{_shown(str(name))}{f' at {revision}' if revision else ''}" if name else None


def _data(job: Job) -> str | None:
    data = get(job.config, "model.data") or job.config.get("data")
    data = data if isinstance(data, dict) else {}
    # An evaluation reads the inputs `trained_<stage>` only to leave their records out.
    own_inputs = (found for found in job.inputs if not found.name.startswith("trained_"))
    taken = next((found for found in own_inputs if found.kind in _DATA), None)
    fallback, held_out = get(data, "fallback.path"), data.get("val_dir")
    if own := data.get("train_dir"):
        source = _shown(own)
    elif mixture := data.get("mixture"):
        weighed = (
            _shown(part["path"]) + (f" (weight {part['weight']:g})" if part["weight"] else "")
            for part in mixture.values()
        )
        source = ", ".join(weighed)
    elif taken:
        source = f"the {taken.kind} of {taken.stage}"
    elif fallback and not {"pile", "mc4"} & job.config.keys():
        source = f"{_shown(fallback)} (the config's own)"
    else:
        source = ""
    if held_out and source and "batch_size" not in job.config:
        return f"{source}, validated on {_shown(held_out)}"
    return _shown(held_out) if held_out else source


def _shown(place: str) -> str:
    """Shortens a path, and drops a URL's query, which may hold a signature."""
    return short_path(Path(place)) if place.startswith("/") else place.partition("?")[0]
