"""Defines the stage `training`, which runs a recipe with our own workload. The tuning stages build on it."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any, ClassVar, Self

from launcher.plan import Artifact, Job, Word
from launcher.settings.base import FEWER_NODES_FILE, with_values
from launcher.settings.context_parallel import check_context_degree
from launcher.settings.data_source import is_hub_name
from launcher.settings.example_data import NO_TEMPLATE
from launcher.settings.kinds import Device
from launcher.settings.model_source import MODEL_KEY
from launcher.settings.speedups import SELECTIVE
from launcher.settings.token_batch import COUNT_EXAMPLES, TOKENS_KEY, check_rows
from launcher.settings.training import AutoNodes, TrainingSettings
from launcher.settings.training_rules import check_experts, check_training, strategy_of
from launcher.stages import commands
from launcher.stages.base import Need, Stage
from launcher.stages.data.download import Download
from launcher.stages.data.preparation import DataPreparation
from launcher.stages.data_flow import taken_by
from launcher.stages.launchers.choice import check_launcher, with_launcher
from launcher.stages.model_configs import ModelConfig, adapter_file, config_of
from launcher.stages.model_source import (
    MODEL_OR_ADAPTER,
    TOKENIZER_PACKAGES,
    kernel_packages,
    require_mergeable,
)
from launcher.stages.training import memory, node_range, speedups
from launcher.stages.training.library_names import check_config_names, check_names, check_target_modules
from launcher.stages.training.sized import SizedStage
from validations.errors import Fault
from validations.memory import host

DERIVED_NAME = "auto"
"""This `run.name` is replaced by one made of the model, the data and the main hyperparameters."""
_OF_ROWS = ("tokens_per_step", "tokens_per_pass", "fit_tokens_per_step")


@dataclass(frozen=True)
class Training(SizedStage):
    version = 2
    uses_hub_cache = True
    takes_steps = True
    picked: tuple[str, ...] = ()
    """These overrides say what `num_nodes=auto` chose."""

    settings_model: ClassVar[type[TrainingSettings]] = TrainingSettings
    program: ClassVar[tuple[Word, ...]] = commands.workload("training")
    merges_adapters: ClassVar[bool] = True
    record_shape: ClassVar[str] = "example"
    arguments_class: ClassVar[str | None] = "TrainingArguments"
    """Names the library's class that takes `trainer.args`."""

    def takes(self) -> Sequence[Need]:
        model, needs = self.settings.model, []
        if model.hf_model_name_or_path is None and not model.is_new:
            needs.append(Need("model", MODEL_OR_ADAPTER, MODEL_KEY, passes_over=self.alternatives))
        if not model.data.locations:
            kinds = (Artifact.DATASET, Artifact.CORPUS)
            has_fallback = model.data.fallback is not None
            needs.append(Need("data", kinds, "model.data.train_dir", optional=has_fallback))
        return needs

    @property
    def alternatives(self) -> tuple[str, ...]:
        """Returns the earlier stages that tried another method on the same model. This one does not build on them."""
        return ()

    @property
    def model_maker(self) -> Stage[Any] | None:
        earlier = (s for s in reversed(self.context.earlier) if s.context.name not in self.alternatives)
        return next((stage for stage in earlier if set(stage.makes()) & set(MODEL_OR_ADAPTER)), None)

    @property
    def makes_an_adapter(self) -> bool:
        return self.settings.model.peft.peft_type is not None

    @cached_property
    def width(self) -> int:
        return self._width(self.model_config.read_if_known())

    @property
    def joins_documents(self) -> bool:
        """Returns whether plain text is joined into windows of the full width, as in pre-training."""
        model, taken = self.settings.model, taken_by(self, "data")
        is_prepared = taken is not None and taken.kind is Artifact.DATASET
        return is_prepared or (model.is_new if model.data.concatenate is None else model.data.concatenate)

    def own_model_key(self) -> str | None:
        model, maker = self.settings.model, self.model_maker
        if model.is_new:
            # A download holds no work, and may be there for its tokenizer.
            return None if isinstance(maker, Download) else "model.do_finetune"
        return MODEL_KEY if model.hf_model_name_or_path and maker else None

    def makes(self) -> Sequence[Artifact]:
        return (Artifact.ADAPTER if self.settings.model.peft.peft_type else Artifact.MODEL,)

    @cached_property
    def model_config(self) -> ModelConfig:
        model, maker = self.settings.model, self.model_maker
        name = model.hf_model_name_or_path
        if "model_type" in model.known_config:
            found = ModelConfig(model.known_config)
        elif name:
            found = config_of(name, model.revision, self.context)
        elif isinstance(maker, Training):
            found = maker.model_config
        elif maker:
            found = ModelConfig(None, "the model's config is known only once an earlier stage has run")
        else:
            found = ModelConfig(None, f"{self.context.key}.model.hf_model_name_or_path names no model")
        found = found.overridden(model.config_overrides)
        # Text cannot train towers, so pre-training makes the language model alone.
        return replace(found, has_towers=False) if model.is_new else found

    def settled(self) -> Self:
        model = self.settings.model
        if model.fallback and not model.hf_model_name_or_path and (model.is_new or not self.model_maker):
            return replace(self, settings=with_values(self.settings, {MODEL_KEY: model.fallback})).settled()
        if model.activation_checkpointing == "auto":
            return self._recomputing(True).settled()._selective_if_it_fits()
        is_auto = isinstance(self.settings.trainer.num_nodes, AutoNodes)
        search = memory.search_for(self) if is_auto else None
        found = search and search.for_auto()
        return replace(self, settings=found.stage.settings, picked=found.overrides) if found else self

    def _recomputing(self, how: bool | str) -> Self:
        return replace(self, settings=with_values(self.settings, {"model.activation_checkpointing": how}))

    def _selective_if_it_fits(self) -> Self:
        other = self._recomputing("selective")
        is_possible = self.on_gpu and SELECTIVE in other.speedups.names and self.layout.data_parallel > 0
        return other if is_possible and other.fit.verdict == "fits" and not other.fit.caveat else self

    def check(self) -> Iterable[Fault]:
        # If `auto` is still there, no layout was found, and the batch has none to be held against.
        is_auto = isinstance(self.settings.trainer.num_nodes, AutoNodes)
        faults = [f for f in self._check_workload() if not (is_auto and f.key.endswith("global_batch_size"))]
        faults += self._check_rows()
        yield from faults
        yield from self._check_tokenizer()
        if not faults and (self.context.checks_memory or is_auto):
            yield from (faults := list(memory.refusals(self)))
        if not faults:
            yield from node_range.check_range(self)

    def _check_rows(self) -> Iterable[Fault]:
        model, architecture, obstacle = (
            self.settings.model,
            self.model_config.read_if_known(),
            self.obstacle_to_rows,
        )
        faults = list(check_context_degree(self.settings, self.layout, self.on_gpu, architecture, obstacle))
        if self.rows:
            faults += check_rows(self.settings, self.layout, self.rows)
        elif model.tokens_per_step and not model.fit_tokens_per_step:
            faults.append(Fault(TOKENS_KEY, obstacle, COUNT_EXAMPLES, model.tokens_per_step))
        return (replace(fault, key=f"{self.context.key}.{fault.key}") for fault in faults)

    def _idle_warnings(self) -> Iterable[str]:
        if (rows := self.rows) and rows.count % rows.ranks:
            idle = 1 - rows.tokens / rows.even_tokens
            yield (
                f"{rows.ranks} ranks cannot share {rows.count} rows evenly, so {idle:.0%} "
                f"of their work is padding. {self.context.key}.{TOKENS_KEY}={rows.even_tokens} fills them."
            )

    def _tokenizers(self) -> Iterable[tuple[str, DataPreparation[Any]]]:
        """Yields the hub name of this model's tokenizer with the stage that tokenizes its data, if both exist."""
        model, maker = self.settings.model, self.context.maker_of(Artifact.DATASET)
        ours = model.tokenizer or model.hf_model_name_or_path
        reads_it = any(need.name == "data" and Artifact.DATASET in need.kinds for need in self.takes())
        if ours and is_hub_name(ours) and reads_it and isinstance(maker, DataPreparation):
            yield ours, maker

    def _check_tokenizer(self) -> Iterable[Fault]:
        for ours, maker in self._tokenizers():
            if maker.trains_a_tokenizer:
                key = f"{maker.context.key}.tokenizer.name_or_path"
                problem = f"the data would get a new tokenizer, but {self.context.name} needs that of {ours}"
                yield Fault(key, problem, f"Set {key}={ours}")

    def _tokenizer_warnings(self) -> Iterable[str]:
        """Warns if the data's tokenizer has another name. It may be the same one, which only the job can tell."""
        for ours, maker in self._tokenizers():
            if (theirs := maker.settings.tokenizer.name_or_path) not in (None, ours):
                yield (
                    f"the data gets the tokenizer of {theirs}. If that is not the same as {ours}'s, training will "
                    f"refuse it; {maker.context.key}.tokenizer.name_or_path={ours} is sure to work."
                )

    def _check_workload(self) -> Iterable[Fault]:
        trainer, instance = self.settings.trainer, self.context.instance
        if instance.device is Device.TRAINIUM:
            problem = f"{self.context.key} trains on GPUs and CPUs, not on Trainium"
            cure = "Choose another instance, or a recipe such as llama3/8b_lora_trn1"
            yield Fault("instance_type", problem, cure, instance.name)
            return
        if self.on_gpu and instance.device is not Device.GPU:
            yield self.fault("trainer.accelerator", f"{instance.name} has no GPU", "Set instance_type", "gpu")
        yield from self.check_processes("trainer.devices", trainer.devices)
        yield from check_launcher(self.settings, self.context.key, trainer.devices)
        faults = list(check_training(self.settings, self.layout, self.on_gpu))
        faults += speedups.check(self)
        if self.settings.model.expert_model_parallel_degree > 1:
            known = self.model_config.read_if_known()
            is_dense = bool(known and not any(block.experts for block in known.blocks))
            faults += check_experts(
                self.settings.model, self.layout, self.model_config.fields or {}, is_dense=is_dense
            )
        if self.context.checks_names:
            faults += check_names(self.settings, self.arguments_class)
            faults += check_config_names(self.settings.model, self.model_config.fields or {})
            faults += check_target_modules(self.settings.model.peft, self.model_config.read_if_known)
        yield from (replace(fault, key=f"{self.context.key}.{fault.key}") for fault in faults)

    def host_need(self) -> host.HostNeed | None:
        architecture, step = self.model_config.read_if_known(), self.fit.estimate
        if architecture is None or step is None:
            return None
        nodes, kept = (
            self.settings.trainer.num_nodes,
            self.settings.exp_manager.checkpoint_callback_params.save_top_k,
        )
        return host.of_training(self.load(architecture), step, nodes, self._processes_per_node, kept)

    @property
    def _processes_per_node(self) -> int:
        return self.layout.processes_per_node

    def run_name(self) -> str | None:
        if self.settings.run.name != DERIVED_NAME:
            return self.settings.run.name
        model, data = self.settings.model, self.settings.model.data
        source = next(iter(data.locations), None) or (data.fallback.path if data.fallback else "")
        parts = (
            PurePosixPath(model.hf_model_name_or_path or str(model.architecture.get("model_type", ""))).name,
            PurePosixPath(source.rpartition(":")[2]).name.partition(".")[0],
            model.peft.peft_type or ("pretrain" if model.is_new else "finetune"),
            f"lr{model.optim.lr:g}",
            f"tok{self.rows.tokens}" if self.rows else f"bs{self.global_batch}",
            f"seed{model.seed}",
        )
        return "-".join(filter(None, parts))

    def job(self, base: Job) -> Job:
        model, layout, experiment = self.settings.model, self.layout, self.settings.exp_manager
        require_mergeable(base, self.context, f"Put {self.context.name} before that stage, or name a model")
        takes_adapter = any(taken.kind is Artifact.ADAPTER for taken in base.inputs)
        named = model.hf_model_name_or_path
        takes_adapter = takes_adapter or bool(named and not is_hub_name(named) and adapter_file(named))
        for_merging: tuple[str, ...] = ("peft", "bitsandbytes") if takes_adapter else ()
        if named and self.model_config.fields is None:
            for_merging += ("peft",)  # What cannot be looked at from here may be an adapter.
        secrets = ["HF_TOKEN"] if takes_adapter or self._uses_hub(base) else []
        if experiment.create_wandb_logger:
            secrets.append("WANDB_API_KEY")
        if experiment.create_mlflow_logger:
            secrets += ["MLFLOW_TRACKING_TOKEN", "MLFLOW_TRACKING_PASSWORD"]
        notes = [*base.notes, str(self.fit), *speedups.notes(self)]
        if layout.context_degree > 1:
            notes.append(
                f"Groups of {layout.context_degree} ranks split each row's tokens, and count as one rank."
            )
        if self.rows:
            notes.append(f"A step is {self.rows}.")
        if self.picked:
            picked = " ".join(self.picked)
            notes.append(f"num_nodes=auto chose {picked}, for {self.batch_in_words}.")
        if name := self._gated_model():
            notes.append(
                f"{name} is gated: accept its terms at https://huggingface.co/{name}, then export HF_TOKEN "
                f"or set {self.context.key}.model.hf_access_token."
            )
        if smaller := node_range.smaller_stages(self):
            counts = (
                f"{', '.join(map(str, (int(layout.nodes), *smaller))).rpartition(',')[0]} or {min(smaller)}"
            )
            notes.append(
                f"It runs on {counts} nodes, the most that are free, always with {self.batch_in_words}."
            )
            layouts = {
                count: node_range.layout_keys(one._resolved(replace(base, config=one.settings.saved())))
                for count, one in smaller.items()
            }
            base = replace(base, files={**base.files, FEWER_NODES_FILE: json.dumps(layouts, indent=1) + "\n"})
        job = replace(
            base,
            nodes=int(layout.nodes),
            fewer_nodes=tuple(smaller),
            processes_per_node=layout.processes_per_node,
            config=self._resolved(base),
            storage=experiment.exp_dir,
            packages=(*base.packages, *self._packages(), *for_merging, *self._kernel_packages()),
            optional_packages=tuple(n for n in base.optional_packages if n not in self._needed_packages()),
            optional_secrets=(*base.optional_secrets, *secrets),
            notes=tuple(notes),
            warnings=(
                *base.warnings,
                *memory.warnings(self),
                *self._tokenizer_warnings(),
                *self._idle_warnings(),
            ),
            records=model.data.to_check(f"{self.context.key}.model.data", self.record_shape),
            model_folders=(f"{self.context.key}.model.hf_model_name_or_path",),
            gated={f"{self.context.key}.model.hf_model_name_or_path": name} if name else {},
        )
        return with_launcher(job, self.settings, self.program)

    def _resolved(self, base: Job) -> dict[str, Any]:
        """Returns the job's config with every choice of layout made, so that the workload follows the plan."""
        layout, model = self.layout, self.settings.model
        strategy, shard_degree = strategy_of(model, layout)
        trainer: dict[str, Any] = {
            "num_nodes": int(layout.nodes),
            "devices": layout.processes_per_node,
            "accelerator": "gpu" if self.on_gpu else "cpu",
            "accumulate_grad_batches": self.global_batch // (layout.data_parallel * model.train_batch_size),
        }
        chosen: dict[str, Any] = {
            "strategy": strategy,
            "shard_degree": shard_degree,
            "global_batch_size": self.global_batch,
        }
        # Keys that are not in use stay out, so that a stage's fingerprint is that of earlier releases.
        given = {name: value for name, value in base.config["model"].items() if name not in _OF_ROWS}
        if layout.context_degree == 1:
            given.pop("context_parallel_degree", None)
        if self.rows:
            trainer["accumulate_grad_batches"] = None
            chosen |= {name: getattr(model, name) for name in _OF_ROWS} | {"global_batch_size": None}
            if model.fit_tokens_per_step:
                chosen["tokens_per_step"] = max(model.tokens_per_step or 0, self.rows.tokens)
        return {
            **base.config,
            "trainer": {**base.config["trainer"], **trainer},
            "model": given | chosen | {"activation_checkpointing": self.speedups.recomputation},
        }

    def _gated_model(self) -> str | None:
        model = self.settings.model
        name = model.hf_model_name_or_path
        if name is None or name in model.gated_models:
            return name
        is_other = is_hub_name(name) and name != model.architecture.get("name_or_path")
        return name if is_other and (self.context.catalogued(name) or {}).get("gated") else None

    def _uses_hub(self, base: Job) -> bool:
        model, data = self.settings.model, self.settings.model.data
        places = [model.hf_model_name_or_path, model.tokenizer, *data.locations, data.val_dir]
        places += [data.chat_template] if data.chat_template != NO_TEMPLATE else []
        if data.fallback and not data.locations and not any(found.name == "data" for found in base.inputs):
            places.append(data.fallback.path)
        return any(is_hub_name(place) for place in places if place)

    def _packages(self) -> Iterable[str]:
        yield from self._needed_packages()
        yield from (*TOKENIZER_PACKAGES, *self.settings.model.data.packages())

    def _kernel_packages(self) -> Sequence[str]:
        return kernel_packages(self.model_config) if self.on_gpu else ()

    def _needed_packages(self) -> Iterable[str]:
        model = self.settings.model
        method = model.peft.peft_type or ""
        yield from ("torch", "transformers", "accelerate", "pyarrow", *self.settings.exp_manager.loggers)
        if method not in ("", "bottleneck"):
            yield "peft"
        if method.startswith("qlora") or "8bit" in model.optim.name:
            yield "bitsandbytes"
        if model.uses_deepspeed:
            yield "deepspeed"
        if self.settings.trainer.precision == "fp8":
            yield "torchao"


class GpuTraining(Training):
    """Runs a process for each GPU, over NCCL."""


class CpuTraining(Training):
    """Runs one process a node, unless more are asked for, over Gloo."""
