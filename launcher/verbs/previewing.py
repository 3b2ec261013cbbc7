"""The verb `preview`: a stage's examples as its trainer will get them, and their totals."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from launcher.plan import Artifact
from launcher.planning.data.sampling import Sample, samples_of
from launcher.settings.data_source import DataSource
from launcher.settings.download import DownloadSettings
from launcher.settings.example_data import OWN_SYSTEM_TURNS, ExampleSource
from launcher.settings.token_batch import recipe_rows_for
from launcher.settings.training import ModelSettings
from launcher.stages.base import Stage
from launcher.stages.data_flow import data_maker, data_of, taken_by
from launcher.stages.evaluation.trained_data import Trainer
from launcher.stages.training.stage import Training
from launcher.workloads.data.account import Account, Entry, LossLimit
from launcher.workloads.data.prepared import is_prepared
from launcher.workloads.data.records import Records
from launcher.workloads.data.shapes import shape_named
from launcher.workloads.preview import Row, Tokenizing, config_and_tokenizer, prepared_rows
from launcher.workloads.training.mixture import drawn_in_an_epoch
from validations.errors import UsageError


@dataclass
class Preview:
    stage: str
    examples: list[dict[str, Any]] = field(default_factory=list)
    totals: dict[str, Any] = field(default_factory=dict)
    reasons: list[str] = field(default_factory=list)
    """These say why records are cut or dropped."""
    notes: list[str] = field(default_factory=list)
    refusal: str | None = None
    """A launch would be refused with this message."""


def preview(stage: Training, shown_records: int) -> Preview:
    found = Preview(stage.context.name)
    if (folder := stage.settings.model.data.train_dir) and is_prepared(folder):
        return _of_prepared(stage, folder, shown_records, found)
    records = _records(stage, found.notes)
    samples = samples_of(records)
    tokenizing = _tokenizing(stage, samples, found.notes)
    counts, lengths, sizes = Counter[str](), list[int](), Counter[str]()
    for sample in samples:
        shown, own = {id(entry) for entry in sample.entries[:shown_records]}, Counter[str]()
        for entry, rows in tokenizing.examples(sample.entries, sample.account):
            lengths.append(max(len(row.ids) for row in rows))
            own.update(tokens=sum(len(row.ids) for row in rows), examples=entry.side == "train")
            own.update(trained_tokens=sum(sum(row.is_trained) for row in rows))
            # Joined documents come with the last of them, which may lie beyond the first records.
            if id(entry) in shown or (len(lengths) == 1 and shown_records):
                found.examples += (_example(tokenizing, entry, row) for row in rows)
        account = sample.account
        own.update(records=account.records, held_out=account.held_out)
        own.update(cut=account.count("cut"), dropped=account.count("dropped"))
        counts.update({name: round(count * sample.scale) for name, count in own.items()})
        if own["examples"]:
            sizes[sample.entries[0].part] = round(own["examples"] * sample.scale)
    if lengths and not tokenizing.prompting.used and (unused := stage.settings.model.data.without_prompts()):
        raise UsageError(unused)
    if lengths and stage.settings.model.data.system_prompt and not tokenizing.prompting.gave_system_prompt:
        found.notes.append(OWN_SYSTEM_TURNS)
    drawn = drawn_in_an_epoch(stage.settings.model, sizes)
    names = ("records", "tokens", "trained_tokens", "cut", "dropped", "held_out")
    is_known = all(sample.records for sample in samples)
    found.totals = {name: counts[name] for name in names} | {
        "examples": sum(drawn.values()),
        **_length_of_run(stage, sum(drawn.values()), lengths, tokenizing.width, bool(tokenizing.labels)),
        "width": tokenizing.width,
        "lengths": _spread(lengths),
        "sampled": not all(sample.is_whole for sample in samples),
    }
    if not is_known:
        found.totals["steps"] = stage.settings.trainer.max_steps
    found.notes += _notes(stage, tokenizing, samples, sizes, drawn)
    whole, key = Account.total(sample.account for sample in samples), f"{stage.context.key}.model"
    found.reasons = list(map(str, whole.reasons.values()))
    limit = (
        records.max_lost_share,
        f"{key}.data.max_lost_share",
        f"{key}.max_context_width",
        tokenizing.widest,
    )
    found.refusal = whole.refusal(LossLimit(*limit))
    return found


def _example(tokenizing: Tokenizing, entry: Entry, row: Row) -> dict[str, Any]:
    more = {"side": row.name or None, "label": row.label}
    return {
        "record": entry.number,
        "file": entry.file,
        "line": entry.line,
        "held_out": entry.side == "validation",
        **{name: value for name, value in more.items() if value is not None},
        "pieces": [{"text": text, "trained": is_trained} for text, is_trained in tokenizing.pieces(row)],
        "input_ids": row.ids,
    }


def _of_prepared(stage: Training, folder: str, shown: int, found: Preview) -> Preview:
    texts, count, width = prepared_rows(folder, stage.settings.model.max_context_width, shown)
    for number, text in enumerate(texts, 1):
        place = {"record": number, "file": folder, "line": None, "held_out": False}
        found.examples.append({**place, "pieces": [{"text": text, "trained": True}]})
    found.totals = {"records": count, "tokens": count * width, "trained_tokens": count * (width - 1)}
    found.totals |= {"cut": 0, "dropped": 0, "held_out": 0, "examples": count}
    found.totals |= {
        **_length_of_run(stage, count, [width], width, False),
        "width": width,
        "lengths": _spread([width]),
        "sampled": False,
    }
    found.notes.append("The data is tokenized already. Each of its training sequences counts as a record.")
    return found


def _records(stage: Training, notes: list[str]) -> Records:
    trainer, data = Trainer(stage), stage.settings.model.data
    source: DataSource = data.model_copy(update={"val_share": trainer.val_share})
    maker = data_maker(stage) if trainer.data_input else None
    if maker:
        notes.append(f"{maker.context.name} has not run yet, so this shows the records that go into it.")
    while maker:
        if isinstance(maker.settings, DownloadSettings):
            location = next(iter(maker.settings.dataset.source))
            reading = maker.settings.dataset.model_dump(
                include={"subset", "split", "revision"}, exclude_none=True
            )
            source = ExampleSource.model_validate(
                {**source.model_dump(include={"columns"}), **reading, "train_dir": location}
            )
            break
        if (own := data_of(maker)) is None or not (own.train_dir or own.fallback or data_maker(maker)):
            raise UsageError(f"{stage.context.name}'s records exist only once {maker.context.name} has run.")
        source, maker = own, None if own.train_dir else data_maker(maker)
    reads_all = getattr(getattr(stage.settings, "grpo", None), "function", None) or trainer.data_input
    return Records.open(
        source,
        shape=shape_named(
            stage.record_shape, as_chat=bool(trainer.apply_chat_template), strict=not reads_all
        ),
    )


def _tokenizing(stage: Training, samples: list[Sample], notes: list[str]) -> Tokenizing:
    """Finds the stage's tokenizer. That of an earlier stage's model is worked out as that stage would leave it."""
    settings, trainer = _with_data_settings(stage), Trainer(stage)
    origin: Stage[Any] = stage
    while (taken := taken_by(origin, "model")) and not (origin is not stage and isinstance(origin, Training)):
        origin = next(one for one in stage.context.earlier if one.context.name == taken.stage)
    entries = [entry for sample in samples for entry in sample.entries]
    if origin is not stage and isinstance(origin, Training):
        before = samples_of(_records(origin, []))
        earlier = _tokenizing(origin, before, notes)
        config, tokenizer = earlier.config, earlier.left_by(before[0].entries)
    else:
        model = origin.settings.model
        source = next(iter(model.source)) if hasattr(model, "source") else model.hf_model_name_or_path
        if not (source or settings.tokenizer):
            notes.append("The run trains its own tokenizer, so the numbers of tokens are estimates.")
        config, tokenizer = config_and_tokenizer(settings, source, [entry.record for entry in entries])
    section = getattr(stage.settings, getattr(stage, "section", ""), None)
    new_tokens = getattr(section, "max_new_tokens", 0)
    made = Tokenizing(
        settings,
        config,
        tokenizer,
        stage.record_shape,
        trainer.apply_chat_template,
        new_tokens,
        getattr(stage, "section", "") == "dpo",
    )
    made.find_labels([entry.record for entry in entries])
    return made


def _with_data_settings(stage: Training) -> ModelSettings:
    """Returns the model's settings, with what an earlier stage's preparation of the data decides."""
    settings, maker = stage.settings.model, stage.context.maker_of(Artifact.DATASET)
    if not (maker and Trainer(stage).is_on_prepared_data):
        return settings
    theirs: dict[str, Any] = {"data": settings.data.model_copy(update={"concatenate": True})}
    theirs["max_context_width"] = settings.max_context_width or maker.settings.sequence_length
    if not settings.hf_model_name_or_path:
        theirs["tokenizer"] = settings.tokenizer or maker.settings.tokenizer.name_or_path
    return settings.model_copy(update=theirs)


def _length_of_run(
    stage: Training, examples: int, lengths: list[int], width: int, has_labels: bool
) -> dict[str, int]:
    """Returns the steps, and the examples in one. Counted in tokens, both are those of rows with no gap."""
    model, trainer = stage.settings.model, stage.settings.trainer
    if stage.rows is None:
        return {"steps": _steps(stage, examples, stage.global_batch), "batch": stage.global_batch}
    if has_labels or not lengths:
        batch = model.train_batch_size * stage.rows.ranks
        return {"steps": _steps(stage, examples, batch), "batch": batch}
    mean = statistics.fmean(lengths)
    rows = replace(stage.rows, width=width, count=max(1, stage.rows.tokens // width))
    if model.fit_tokens_per_step:
        rows = recipe_rows_for(rows, round(examples * mean), max(lengths))
    steps = trainer.max_steps or math.ceil(trainer.max_epochs * examples * mean / rows.tokens)
    return {"steps": steps, "batch": round(rows.tokens / mean), "tokens_per_step": rows.tokens}


def _steps(stage: Training, examples: int, batch: int) -> int:
    settings = stage.settings
    grpo, ppo = getattr(settings, "grpo", None), getattr(settings, "ppo", None)
    batch = (ppo and ppo.rollout_size) or batch
    if ppo and ppo.episodes:
        return math.ceil(float(ppo.episodes / batch))
    each = grpo.num_generations if grpo else 1
    return settings.trainer.max_steps or math.ceil(settings.trainer.max_epochs * examples * each / batch)


def _spread(lengths: list[int]) -> dict[str, int]:
    ordered = sorted(lengths) or [0]
    middle, most = statistics.median_low(ordered), ordered[math.ceil(0.95 * len(ordered)) - 1]
    return {"shortest": ordered[0], "median": middle, "p95": most, "longest": ordered[-1]}


def _notes(
    stage: Training, tokenizing: Tokenizing, samples: list[Sample], sizes: Counter[str], drawn: dict[str, int]
) -> list[str]:
    notes = [f"This trains a classifier: {tokenizing.labels}."] if tokenizing.labels else []
    if stage.record_shape == "prompt":
        notes.append("The model writes the completions, and is trained on those.")
    for name in stage.settings.model.data.mixture:
        share, times = drawn[name] / sum(drawn.values()), drawn[name] / sizes[name]
        notes.append(f"{name}: {sizes[name]:,} examples, {share:.0%} of an epoch, each {times:.3g} times.")
    if not all(sample.is_whole for sample in samples):
        read = sum(sample.account.records for sample in samples)
        rest = (
            "estimated from it" if all(sample.records for sample in samples) else "those of the sample alone"
        )
        notes.append(f"This is a sample, the first {read:,} records. The totals are {rest}.")
    return notes
