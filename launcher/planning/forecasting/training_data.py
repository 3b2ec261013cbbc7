"""Finds the data that a training stage will read, through the stages before it, and sizes its epoch."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.agent.files import read_json
from launcher.plan import Job
from launcher.planning.forecasting.findings import Effort
from launcher.settings.base import with_values
from launcher.settings.builtin_data import PREFIX
from launcher.settings.data_source import DataSource
from launcher.settings.example_data import NO_TEMPLATE
from launcher.stages.base import Stage
from launcher.stages.data.preparation import DataPreparation
from launcher.stages.data_flow import data_maker, data_of, taken_by
from launcher.stages.evaluation.trained_data import Trainer
from launcher.stages.training.stage import Training
from validations.forecast import Range

if TYPE_CHECKING:
    from launcher.planning.data.epochs import Epoch
    from launcher.planning.data.token_counts import TokenRates

_KEPT_BY_A_FILTER = Range(0.3, 0.8, 1)
_USUAL_VOCABULARY = 32_000
_LARGEST_NEW_VOCABULARY = 8192
"""A sample is too small to train a larger tokenizer on."""


def epoch_for(stage: Training, job: Job, effort: Effort) -> "Epoch | str":
    """Returns the stage's epoch, or why it cannot be told."""
    trainer, makers = Trainer(stage), _data_makers(stage)
    source = data_of(makers[-1] if makers else stage)
    is_public = any(isinstance(one, DataPreparation) and one.public_corpus() for one in makers[-1:])
    if source is None or (is_public and not source.train_dir):
        return f"the data exists only once {makers[-1].context.name} has run"
    places = source.locations or [source.fallback.path if source.fallback else ""]
    if not all(place.startswith(("/", PREFIX)) for place in places):
        return "the data is not on this machine"
    from launcher.planning.data.epochs import Reader, UnreadableDataError, epoch_of

    prepared = data_of(makers[0]) if trainer.is_on_prepared_data else None
    source = with_values(_on_host(source, job), {"val_share": (prepared or trainer).val_share})
    shape = "text" if prepared else stage.record_shape
    template = stage.settings.model.data.chat_template
    as_chat = template != NO_TEMPLATE if template else trainer.apply_chat_template
    room = _width(stage) - getattr(getattr(stage, "sampling", None), "max_new_tokens", 0)
    reader = Reader(source, shape, as_chat, max(1, room), stage.joins_documents, bool(stage.rows))

    def rates_for(texts: Sequence[str], matter: bool) -> "TokenRates":
        return _rates(stage, job, effort if matter else Effort.GLANCE, texts)

    try:
        epoch = epoch_of(reader, effort.room, rates_for)
    except UnreadableDataError as why:
        return str(why)
    for maker in (one for one in makers if not isinstance(one, DataPreparation)):
        kept = _KEPT_BY_A_FILTER * (1 / _KEPT_BY_A_FILTER.middle)
        epoch = replace(
            epoch,
            examples=epoch.examples * _KEPT_BY_A_FILTER.middle,
            doubt_of_examples=epoch.doubt_of_examples * kept,
            doubt_of_tokens=epoch.doubt_of_tokens * kept,
            basis=f"{epoch.basis}, if {maker.context.name} keeps {_KEPT_BY_A_FILTER.middle:.0%}",
        )
    return epoch


def _data_makers(stage: Training) -> list[Stage[Any]]:
    """Returns the stages that the data goes through, the latest first."""
    makers, maker = [], data_maker(stage) if taken_by(stage, "data") else None
    while maker:
        makers.append(maker)
        maker = data_maker(maker) if taken_by(maker, "corpus") else None
    return makers


def _on_host(source: DataSource, job: Job) -> DataSource:
    if not (job.container and job.mounts):
        return source
    parts = {
        name: with_values(part, {"path": job.on_host(part.path)})
        for name, part in getattr(source, "mixture", {}).items()
    }
    places = {key: job.on_host(place) for key, place, _ in source.places() if "." not in key}
    return with_values(source, {**places, **({"mixture": parts} if parts else {})})


def _width(stage: Training) -> int:
    """Returns the stage's width, which prepared data at a path decides unless a key does."""
    from launcher.workloads.data.prepared import DESCRIPTION

    model = stage.settings.model
    if model.max_context_width or not model.data.train_dir:
        return stage.width
    length = read_json(Path(model.data.train_dir, DESCRIPTION)).get("sequence_length")
    return length if isinstance(length, int) and length > 0 else stage.width


def _rates(stage: Training, job: Job, effort: Effort, texts: Sequence[str]) -> "TokenRates":
    from launcher.planning.data import token_counts

    origin = stage
    while isinstance(earlier := origin.model_maker, Training) and taken_by(origin, "model"):
        origin = earlier
    model, architecture = origin.settings.model, origin.model_config.read_if_known()
    name = stage.settings.model.tokenizer or model.tokenizer or model.hf_model_name_or_path
    vocabulary = architecture.vocabulary if architecture else _USUAL_VOCABULARY
    if not name and Trainer(origin).is_on_prepared_data:
        theirs = _data_makers(origin)[0].settings.tokenizer
        name, vocabulary = theirs.name_or_path, theirs.vocab_size or _USUAL_VOCABULARY
    found = None
    if name and effort is not Effort.GLANCE:
        from launcher.planning.data.lengths import folder_of

        folder = folder_of(job.on_host(name), None if model.tokenizer else model.revision)
        found = token_counts.measured_rates(folder, texts) if folder else None
    elif effort is Effort.FIT and origin is stage and model.is_new and vocabulary <= _LARGEST_NEW_VOCABULARY:
        found = token_counts.rates_of_new_tokenizer(vocabulary, texts)
    return found or token_counts.guessed_rates(vocabulary)
