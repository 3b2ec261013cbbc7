"""Writes an exported model's README.md: its recipe, data and metrics, from what the earlier stages left.

Only the settings named here are shown, and no local path or URL in full, so a card can be published.
"""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import urlsplit

import yaml

from launcher.agent import adoption
from launcher.agent.files import read_json
from launcher.settings.data_source import is_hub_name
from launcher.settings.export import ExportSettings
from launcher.workloads import history, models
from launcher.workloads.export import card_usage
from launcher.workloads.history import PastStage
from launcher.workloads.models import Kind, Loaded, model_files
from launcher.workloads.stage_run import StageRun
from launcher.workloads.training import input_model

_RECIPE = {
    "Method": "model.peft.peft_type",
    "Examples a step": "model.global_batch_size",
    "Tokens a step, at most": "model.tokens_per_step",
    "Context width": "model.max_context_width",
    "Optimiser": "model.optim.name",
    "Learning rate": "model.optim.lr",
    "Schedule": "model.optim.sched.name",
    "Precision": "trainer.precision",
    "Strategy": "model.strategy",
    "Nodes": "trainer.num_nodes",
    "Processes a node": "trainer.devices",
    "Seed": "model.seed",
}
_FIGURES = {"Steps": "step", "Last training loss": "loss", "Last validation loss": "eval_loss"}
_TASKS = {Kind.CAUSAL: "text-generation", Kind.MASKED: "fill-mask"}


def compose(run: StageRun[ExportSettings], loaded: Loaded, gguf_file: str | None) -> str:
    card, source = run.settings.card, input_model.location(run)
    came_through = history.lineage(source)
    trainers = [stage for stage in reversed(came_through) if stage.trains]
    origin = _origin(run, source, came_through)
    data = {stage: _data_of(stage) for stage in trainers}
    header = {
        "library_name": "transformers",
        "pipeline_tag": "text-classification"
        if models.is_classifier(loaded.model.config)
        else _TASKS.get(loaded.kind),
        "license": card.license,
        "base_model": origin if origin and is_hub_name(origin) and origin != source else None,
        "datasets": sorted({place for place in data.values() if place and is_hub_name(place)}),
        "tags": ["recipe-launcher", *sorted(set(run.settings.formats) - {"huggingface"})],
    }
    model = loaded.model
    parts = [
        f"---\n{yaml.safe_dump({k: v for k, v in header.items() if v}, sort_keys=False)}---",
        f"# {title_of(run)}",
        card.description,
        f"A `{type(model).__name__}` of {model.num_parameters():,} parameters in "
        f"{str(model.dtype).removeprefix('torch.')}."
        + (f" It comes from {_public(origin)}." if origin else ""),
        *_training(data),
        *_evaluation(run, source),
        *card_usage.section(run.settings, loaded, gguf_file),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def title_of(run: StageRun[ExportSettings]) -> str:
    name = read_json(run.folder.parent / "run.json").get("name")
    return run.settings.card.title or name or _public(input_model.location(run))


def _origin(run: StageRun[ExportSettings], source: str, came_through: list[PastStage]) -> str | None:
    """Returns the oldest model that is known to lie behind this one."""
    if came_through:
        oldest = came_through[-1]
        return oldest.model_taken() or oldest.downloaded("model")
    adapter = model_files.find_adapter(source, run.settings.model.revision)
    named = run.settings.model.base_model_name_or_path or (adapter.base_model if adapter else None)
    return named or (source if is_hub_name(source) else None)


def _data_of(trainer: PastStage) -> str | None:
    """Returns the first source of its data, behind any filtering and preparation."""
    if own := trainer.setting("model.data.train_dir"):
        return str(own)
    if mixture := trainer.setting("model.data.mixture"):
        return f"a mixture of {len(mixture)} data sets"
    found = trainer.setting("model.data.fallback.path")
    for stage in reversed(trainer.earlier()):
        if name := stage.downloaded("dataset"):
            return name
        if stage.works_on_data:
            for key in ("data.train_dir", "pile.source", "mc4.source"):
                if own := stage.setting(key):
                    return str(own)
            found = stage.setting("data.fallback.path") or found
    return str(found) if found else None


def _training(data: dict[PastStage, str | None]) -> Iterator[str]:
    yield "## Training"
    if not data:
        yield "No record of the training was at hand when this model was exported."
    for stage, place in data.items():
        figures = stage.last_figures()
        rows = {
            "Start": "random weights" if stage.pretrains else _public(stage.model_taken() or ""),
            "Data": _public(place or ""),
            **{label: stage.setting(key) for label, key in _RECIPE.items()},
            **{label: figures.get(name) for label, name in _FIGURES.items()},
        }
        shown = [(label, value) for label, value in rows.items() if value not in (None, "")]
        yield _table(("Stage", f"`{_name_of(stage)}`"), shown)


def _evaluation(run: StageRun[ExportSettings], source: str) -> Iterator[str]:
    """Yields the section on evaluation, from the earlier stages that evaluated these very weights."""
    reports = [
        report
        for stage in PastStage(run.folder).earlier()
        # A script may write a file of this name too.
        if stage.setting("compare_with_base") is not None
        and (report := read_json(stage.folder / "output" / "results.json"))
        and _weights_of(stage.model_taken() or report["model"]) == _weights_of(source)
    ]
    if reports:
        yield "## Evaluation"
    for report in reports:
        yield from _results(report)


def _name_of(stage: PastStage) -> str:
    """Leaves out the prefixes that `from_run` gives a folder."""
    return re.sub(f"^({adoption.OUTSIDE})+", "", stage.folder.name)


def _results(report: dict[str, Any]) -> Iterator[str]:
    base = report.get("base", {}).get("metrics")
    limit = f", at most {report['limit']} examples each" if report.get("limit") else ""
    yield f"Measured on {_public(report['model'])}, with {', '.join(map(_public, report['data']))}{limit}."
    rows = [(name, value, *([base.get(name)] if base else [])) for name, value in report["metrics"].items()]
    yield _table(("Metric", "This model", *([_public(report["base"]["model"])] if base else [])), rows)


def _weights_of(source: str) -> object:
    """Returns a key that is equal for a stage's output and for whatever conversion made of it."""
    for stage in history.lineage(source):
        if not stage.converts:
            return stage.folder
        source = stage.model_taken() or source
    return source


def _public(place: str) -> str:
    """Returns a name for a place that gives away no local path, and no password or signature in a URL."""
    if "://" in place:
        url = urlsplit(place)
        return f"{PurePosixPath(url.path).name} at {url.hostname}"
    if stage := PastStage.that_made(place):
        return f"the output of the stage {_name_of(stage)}"
    return PurePosixPath(place).name if place.startswith("/") else place.removeprefix("builtin:")


def _table(heading: tuple[str, ...], rows: list[Any]) -> str:
    def cell(value: object) -> str:
        text = "n/a" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)
        return re.sub(r"([|<])", r"\\\1", text)

    return "\n".join(f"| {' | '.join(map(cell, row))} |" for row in (heading, ["---"] * len(heading), *rows))
