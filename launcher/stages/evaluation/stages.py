"""Defines the stage `evaluation`. The family in the config choice picks one of three ways to measure a model."""

import os
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self, TypeVar

from launcher.agent import contract
from launcher.plan import Artifact, Input, Job
from launcher.settings.base import with_values
from launcher.settings.builtin_data import PREFIX
from launcher.settings.data_source import Reading, is_hub_name
from launcher.settings.evaluation import (
    BUILTIN_TEXT,
    EvaluationSettings,
    GenerationSettings,
    HarnessSettings,
    HeldOutData,
    LossSettings,
)
from launcher.settings.example_data import NO_TEMPLATE
from launcher.settings.kinds import Device
from launcher.settings.trained_on import may_share_records
from launcher.stages import commands
from launcher.stages.base import ByFamily, Need, Stage
from launcher.stages.data_flow import taken_by
from launcher.stages.evaluation import memory
from launcher.stages.evaluation.baseline import Baseline
from launcher.stages.evaluation.trained_data import Trainer, output_of, trainers_of
from launcher.stages.model_source import (
    MODEL_OR_ADAPTER,
    MODEL_PACKAGES,
    kernel_packages,
    model_needs,
    with_hub_token,
)
from validations.errors import Fault
from validations.memory.evaluation import Measure
from validations.memory.host import HostNeed
from validations.memory.verdict import Fit

_SPLITTING = frozenset({*Reading.model_fields, "val_share"})
E = TypeVar("E", bound=EvaluationSettings)
L = TypeVar("L", bound=LossSettings)


@dataclass(frozen=True)
class Evaluation(Stage[E]):
    uses_hub_cache = True
    baseline: Baseline | None = None
    """This is set if the stage measures a model before the run trains it."""

    version: ClassVar[int] = 2
    workload: ClassVar[Measure]
    packages: ClassVar[tuple[str, ...]] = ()

    def takes(self) -> Sequence[Need]:
        return self._model_needs()

    def _model_needs(self, kinds: tuple[Artifact, ...] = MODEL_OR_ADAPTER) -> tuple[Need, ...]:
        is_given = self.baseline and self.baseline.gives_model
        return () if is_given and self._baseline_faults() else model_needs(self.settings.model, kinds)

    @property
    def _trainers(self) -> Sequence[Trainer]:
        """Returns the stages that trained the model, or that are going to."""
        return self.baseline.trainers if self.baseline else trainers_of(self)

    def _data_makers(self) -> list[str]:
        return [source.stage for source in self.settings.trained_on or () if source.stage]

    def _baseline_faults(self) -> list[Fault]:
        return list(self.baseline.faults(self, self._data_makers())) if self.baseline else []

    def check(self) -> Iterable[Fault]:
        yield from self.check_processes("devices", self.settings.devices)
        if faults := self._baseline_faults():
            yield from faults
            return
        corpora = [stage.context.name for stage in self.context.earlier if Artifact.CORPUS in stage.makes()]
        for source in self.settings.trained_on or ():
            if source.stage and source.stage not in corpora:
                problem = "names no earlier stage that makes a corpus"
                yield self.fault("trained_on", problem, "Give the data's train_dir instead", source.stage)

    def _check_untrained(self, key: str, location: str) -> Iterable[Fault]:
        """Refuses a file that was trained on whole. Only the job can tell that of a folder or the hub."""
        if not (self.settings.trained_on and (location.startswith(PREFIX) or os.path.isfile(location))):
            return
        for trainer in self._trainers:
            if location in trainer.locations and not trainer.trained_on().val_share:
                problem = f"{trainer.name} trains on every record of {location}, so none is left to score"
                cure = f"Set it to other data, or {self.context.key}.trained_on=[] to score trained records"
                yield Fault(f"{self.context.key}.{key}", problem, cure)

    @abstractmethod
    def reads_from_hub(self) -> bool:
        """Returns whether the evaluation's data may come from the hub."""

    @abstractmethod
    def locations(self) -> Sequence[str]:
        """Returns where the records to score come from."""

    def settled(self) -> Self:
        baseline = Baseline.of(self)
        return (self._as_baseline(baseline) if baseline else self)._with_data()

    def _as_baseline(self, baseline: Baseline) -> Self:
        values: dict[str, object] = {}
        if baseline.gives_model:
            values["model"] = baseline.model(self.settings.model)
            if self.settings.compare_with_base is True:
                values["compare_with_base"] = False  # This is the base.
        return replace(self._with(values), baseline=baseline)

    def _with(self, values: Mapping[str, object]) -> Self:
        return replace(self, settings=with_values(self.settings, values))

    @abstractmethod
    def _with_data(self) -> Self:
        """Returns this stage with all that follows from its model's training."""

    def _leaving_out(self, trainers: Iterable[Trainer]) -> Self:
        """Returns this stage with `trained_on` set to the trainers' data that may overlap its own."""
        if self.settings.trained_on is not None or not (self.baseline or taken_by(self, "model")):
            return self
        found = [trainer.trained_on() for trainer in trainers if self._shares_records_with(trainer)]
        distinct = tuple({source.model_dump_json(): source for source in found}.values())
        return replace(self, settings=self.settings.model_copy(update={"trained_on": distinct}))

    def _shares_records_with(self, trainer: Trainer) -> bool:
        return any(may_share_records(own, other) for own in self.locations() for other in trainer.origins())

    @cached_property
    def fit(self) -> Fit:
        return memory.fit_of(self, self.workload)

    def host_need(self) -> HostNeed | None:
        return memory.host_need(self, self.fit)

    def job(self, base: Job) -> Job:
        trained_on = self.settings.trained_on or ()
        makers = dict.fromkeys(source.stage for source in trained_on if source.stage)
        corpora = (Input(f"trained_{maker}", Artifact.CORPUS, maker) for maker in makers)
        readers = [name for source in trained_on for name in source.packages()]
        readers += ["pyarrow", "xopen"] if makers else []
        gpus = (self.settings.devices or base.instance.processes) if base.device is Device.GPU else 0
        kernels = kernel_packages(memory.model_config_of(self)) if gpus else ()
        notes = ["Evaluation runs on the node's CPUs."] if base.device is Device.TRAINIUM else []
        if self.baseline and self.baseline.gives_model:
            notes.append(f"Measures the model that {self.baseline.first.name} starts from.")
        if trained_on:
            tense = "will be" if self.baseline else "was"
            notes.append(f"Records that the model {tense} trained on are not scored.")
        uses_hub = self.settings.compare_with_base is True or self.reads_from_hub()
        return replace(
            with_hub_token(base, self.settings.model, needed=uses_hub),
            command=commands.python(commands.workload(f"evaluation.{self.workload}")),
            processes_per_node=gpus or 1,
            env={**base.env, contract.NEEDS_GPU: "1"} if gpus else base.env,
            inputs=(*base.inputs, *corpora),
            packages=(*MODEL_PACKAGES, *self.packages, *readers, *kernels),
            warnings=(*base.warnings, *memory.warnings(self, self.fit)),
            notes=(*base.notes, *notes),
        )


@dataclass(frozen=True)
class _OnHeldOutData(Evaluation[L]):
    follows: Trainer | None = None
    """The records that this stage held out are scored."""

    data_kinds: ClassVar[tuple[Artifact, ...]]

    def takes(self) -> Sequence[Need]:
        data = self.settings.data
        need = Need("data", self.data_kinds, "data.val_dir", optional=data.fallback is not None)
        is_given = data.val_dir or data.locations or self.follows or self._nearest_data_is_feedback
        has_model = any(map(self.context.maker_of, MODEL_OR_ADAPTER))
        is_reward = not has_model and self.context.maker_of(Artifact.REWARD_MODEL)
        model = self._model_needs((Artifact.REWARD_MODEL,) if is_reward else MODEL_OR_ADAPTER)
        return (*model, *(() if is_given else (need,)))

    @property
    def _nearest_data_is_feedback(self) -> bool:
        """Returns whether the nearest earlier data holds pairs or bare prompts, which have no text to predict."""
        makers = (stage for stage in self.context.earlier if set(self.data_kinds) & set(stage.makes()))
        nearest = [output_of(stage.context.name) for stage in makers][-1:]
        readers = map(Trainer, self.context.earlier)
        return any(reader.shape != "example" and reader.location in nearest for reader in readers)

    @cached_property
    def _data_input(self) -> Input | None:
        if self.follows and not self.settings.data.val_dir:
            return self.follows.data_input
        return taken_by(self, "data")

    def locations(self) -> Sequence[str]:
        data, taken = self.settings.data, self._data_input
        fallback = data.fallback.path if data.fallback else ""
        return (
            [data.val_dir]
            if data.val_dir
            else data.locations or [output_of(taken.stage) if taken else fallback]
        )

    def can_score(self, trainer: Trainer) -> bool:
        return trainer.shape != "prompt" and trainer.holds_out

    def _data_makers(self) -> list[str]:
        taken = self.follows.data_input if self.follows and not self.settings.data.val_dir else None
        return [*([taken.stage] if taken else []), *super()._data_makers()]

    def _as_baseline(self, baseline: Baseline) -> Self:
        stage, data = super()._as_baseline(baseline), self.settings.data
        later = baseline.counterpart
        if isinstance(later, _OnHeldOutData) and not (later.follows or data.val_dir or data.locations):
            data = later.settings.data.model_copy(update=_changed(data))
        if baseline.gives_model:
            data = data.model_copy(update=baseline.prompt_format() | _changed(data))
        return stage._with({"data": data})

    def _with_data(self) -> Self:
        data, trainers = self.settings.data, self._trainers
        fitting = (t for t in trainers if self.can_score(t) and ", ".join(data.locations) in ("", t.location))
        if data.val_dir or self.follows or not (trainer := next(fitting, None)):
            return self._leaving_out(trainers)
        theirs, own = _held_out_by(trainer), _changed(data)
        settings = self.settings.model_copy(update={"data": theirs.model_copy(update=own)})
        splits_alike = all(getattr(theirs, name) == own[name] for name in _SPLITTING & set(own))
        others = (other for other in trainers if not (splits_alike and other is trainer))
        return replace(self, settings=settings, follows=trainer)._leaving_out(others)

    def check(self) -> Iterable[Fault]:
        yield from super().check()
        for location in self.locations():
            yield from self._check_untrained("data.val_dir", location)

    def reads_from_hub(self) -> bool:
        return not self._data_input and any(map(is_hub_name, self.locations()))

    def job(self, base: Job) -> Job:
        job, data, taken = super().job(base), self.settings.data, self._data_input
        packages = (*job.packages, *data.packages(), *(("pyarrow", "xopen") if taken else ()))
        return replace(
            job,
            inputs=tuple(dict.fromkeys((*job.inputs, *filter(None, [taken])))),
            notes=(*job.notes, *self._what_is_scored()),
            packages=packages,
            records={} if self.follows else data.to_check(f"{self.context.key}.data", "example or pair"),
        )

    def _what_is_scored(self) -> Iterable[str]:
        # A URL's query may hold a signature.
        data, location = self.settings.data, ", ".join(one.partition("?")[0] for one in self.locations())
        if not self.follows and (data.val_dir or data.locations):
            return
        for trainer in self._trainers:
            if self.follows and trainer.name == self.follows.name:
                break
            if not self.can_score(trainer):
                yield f"{trainer.name} holds out no records that this evaluation can score."
        cure = f"Set {self.context.key}.data.val_dir to score other data."
        if self.follows:
            yield f"Scores the records that {self.follows.name} holds out, from {location}."
        else:
            yield f"Scores the held-out share of {location}. {cure}"


def _changed(data: HeldOutData) -> dict[str, Any]:
    """Returns the keys that the user has set to something other than their default."""
    usual = HeldOutData()
    names = set(HeldOutData.model_fields) - {"fallback", "train_dir", "mixture"}
    return {name: getattr(data, name) for name in names if getattr(data, name) != getattr(usual, name)}


def _held_out_by(trainer: Trainer) -> HeldOutData:
    """Returns the trainer's data as it validates on it, so that the evaluation repeats training's last loss."""
    model = trainer.stage.settings.model
    data = model.data
    fields = data.source_fields()
    if data.val_dir or data.locations or trainer.data_input:
        fields["fallback"] = None
    if data.val_dir:
        fields |= {"train_dir": None, "mixture": {}}
    # Training has judged the share of cut records. Among the few held out, chance could make it larger.
    fields |= {"val_share": trainer.val_share, "max_lost_share": 1.0}
    return HeldOutData.model_construct(
        **fields,
        concatenate=model.is_new if data.concatenate is None else data.concatenate,
        loss_on_prompt=data.loss_on_prompt,
        apply_chat_template=trainer.apply_chat_template,
        label_separator=data.label_separator,
        training_width=model.max_context_width,
    )


class LossEvaluation(_OnHeldOutData[LossSettings]):
    """Measures the held-out loss, or the accuracy on pairs or labels."""

    settings_model = LossSettings
    workload = "loss"
    data_kinds = (Artifact.DATASET, Artifact.CORPUS)


class GenerationEvaluation(_OnHeldOutData[GenerationSettings]):
    """Measures the held-out loss, and the exact match and ROUGE of generated answers."""

    settings_model = GenerationSettings
    workload = "generation"
    packages = ("rouge-score",)
    data_kinds = (Artifact.CORPUS,)

    def can_score(self, trainer: Trainer) -> bool:
        has_no_prompts = trainer.is_on_prepared_data or trainer.location == BUILTIN_TEXT
        has_val_dir = bool(trainer.stage.settings.model.data.val_dir)
        return trainer.shape == "example" and trainer.holds_out and (has_val_dir or not has_no_prompts)


class HarnessEvaluation(Evaluation[HarnessSettings]):
    """Runs tasks of lm-evaluation-harness."""

    settings_model = HarnessSettings
    workload = "harness"
    packages = ("lm-eval", "datasets", "zstandard")

    def locations(self) -> Sequence[str]:
        return [task.path for task in self.settings.custom_tasks.values()]

    def _as_baseline(self, baseline: Baseline) -> Self:
        stage = super()._as_baseline(baseline)
        if not (baseline.gives_model and self.settings.apply_chat_template):
            return stage
        values = {
            name: value
            for name, value in baseline.prompt_format().items()
            if getattr(self.settings, name, "") is None and (name, value) != ("chat_template", NO_TEMPLATE)
        }
        return stage._with(values)

    def _with_data(self) -> Self:
        return self._leaving_out(self._trainers)

    def reads_from_hub(self) -> bool:
        own = self.settings.custom_tasks.values()
        return bool(self.settings.tasks) or any(is_hub_name(task.path) for task in own)

    def check(self) -> Iterable[Fault]:
        yield from super().check()
        for name, task in self.settings.custom_tasks.items():
            yield from self._check_untrained(f"custom_tasks.{name}.path", task.path)
        names = Counter([*self.settings.tasks, *self.settings.custom_tasks])
        if not names:
            cure = "Name a task of the harness, such as hellaswag, or add one under custom_tasks"
            yield self.fault("tasks", "there is no task to run", cure, [])
        for name, count in names.items():
            if count > 1:
                yield self.fault("tasks", "names a task twice", "Give each task a name of its own", name)


_HARNESS_FAMILIES = """
    gpt3 prompt_gpt3 llama prompt_llama llama3
    bloom deepseek falcon gemma gpt2 gpt_oss mistral mixtral opt qwen rwkv smollm2
"""
_GENERATION_FAMILIES = "t5 mt5 prompt_t5 prompt_mt5 adapter_t5 adapter_gpt3 ia3_t5 ia3_gpt3 peft_llama"

EVALUATION = ByFamily(
    {
        "generic": LossEvaluation,
        "answers": GenerationEvaluation,
        **dict.fromkeys(_HARNESS_FAMILIES.split(), HarnessEvaluation),
        **dict.fromkeys(_GENERATION_FAMILIES.split(), GenerationEvaluation),
    }
)
