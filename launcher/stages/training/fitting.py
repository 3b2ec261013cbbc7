"""Searches for the smallest change of a training stage's settings with which it fits its devices."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from launcher.hardware.catalogue import aws_instances
from launcher.hardware.instance import Instance
from launcher.settings.base import with_values
from launcher.settings.kinds import Device
from launcher.settings.training import AutoNodes
from launcher.stages.resources import overflows_its_host
from launcher.stages.training.sized import SizedStage
from validations.memory.architecture import Architecture
from validations.memory.verdict import Fit
from validations.parallelism import divisors
from validations.rows import Rows
from validations.types import spell

Changes = Mapping[str, Any]

_NODES = (*range(1, 9), 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_MOST_NODES_WITHOUT_FABRIC = 4
_LONG_ROW = 16384
_USUAL_TYPES = {
    Device.GPU: (
        *("g5.xlarge", "g6e.xlarge", "p5.4xlarge", "g5.12xlarge", "g6e.12xlarge", "g5.48xlarge"),
        *("p4d.24xlarge", "g6e.48xlarge", "p4de.24xlarge"),
        *("p5.48xlarge", "p5en.48xlarge", "p6-b200.48xlarge"),
    ),
    Device.TRAINIUM: ("trn1.32xlarge", "trn2.48xlarge"),
}


@dataclass(frozen=True)
class Proposal:
    stage: SizedStage
    """The changes have been made in this stage."""
    overrides: tuple[str, ...]
    fit: Fit

    @property
    def hardware(self) -> str:
        further = f" + {count}" if (count := self.stage.sampling_nodes) else ""
        return f"{self.stage.settings.trainer.num_nodes}{further} x {self.stage.context.instance.name}"

    def __str__(self) -> str:
        batch = self.stage.batch_in_words if self.stage.rows else f"global batch {self.stage.global_batch}"
        return f"{' '.join(self.overrides)}   # {self.fit.need}, {batch}"


@dataclass(frozen=True)
class Search:
    stage: SizedStage
    model: Architecture
    batch: int
    """The search keeps this global batch where it can."""

    def on(self, instance: Instance, nodes: Sequence[int] = _NODES, *, method: str = "") -> Proposal | None:
        """Proposes the fewest nodes that fit. It splits the model or its rows otherwise only if none do."""
        start = {"model.peft.peft_type": method} if method else {}
        tries = (self._fewest(instance, nodes, {**start, **split}) for split in self._splits(instance))
        return next(filter(None, tries), None)

    def _splits(self, instance: Instance) -> Iterator[Changes]:
        model = self.stage.settings.model
        yield {}
        if model.expert_model_parallel_degree > 1:
            # It limits the ranks that share a copy of the model to the number of experts.
            yield {"model.expert_model_parallel_degree": 1}
        if self.stage.load(self.model).width * model.context_parallel_degree >= _LONG_ROW:
            for degree in divisors(instance.processes):
                if degree > model.context_parallel_degree:
                    yield {"model.context_parallel_degree": degree}

    def _fewest(
        self, instance: Instance, nodes: Sequence[int], start: dict[str, Any], *, may_grow: bool = True
    ) -> Proposal | None:
        """The batch grows only if no number of nodes divides it and fits."""
        if instance != self.stage.context.instance:
            start["trainer.devices"] = None
        for grows, count in itertools.product((False, True) if may_grow else (False,), nodes):
            changes = {**start, "trainer.num_nodes": count}
            ranks = self._changed(instance, changes).layout.data_parallel
            is_new = ranks and self._grows_on(ranks) == grows
            if is_new and (found := self._on_ranks(instance, changes, ranks)):
                return found
        return None

    def for_auto(self) -> Proposal | None:
        context = self.stage.context
        nodes = (1,) if context.single_machine else _NODES
        model = self.stage.settings.model
        is_fixed = self._has_own_tokens or model.global_batch_size
        return self._fewest(context.instance, nodes, {}, may_grow=not is_fixed)

    def here(self, *, fewest: bool = False) -> Proposal | None:
        """Searches on the stage's own instance type. Unless `fewest` is set, it proposes no fewer nodes than now."""
        context, now = self.stage.context, self.stage.settings.trainer.num_nodes
        most = _NODES[-1] if context.instance.processes >= 8 else _MOST_NODES_WITHOUT_FABRIC
        counts = {int(now), *(count for count in _NODES if count <= most and (fewest or count > now))}
        return self.on(context.instance, (1,) if context.single_machine else sorted(counts))

    def elsewhere(self) -> list[Proposal]:
        """Returns proposals on other instance types, ordered by the number of nodes and then by memory."""
        own, found = self.stage.context.instance, []
        for name in _USUAL_TYPES.get(own.device, ()):
            instance = aws_instances()[name]
            nodes = _NODES if instance.efa_interfaces >= 4 else (1,)
            if name != own.name and (proposal := self.on(instance, nodes)):
                found.append(proposal)
        return sorted(found, key=lambda proposal: proposal.stage.settings.trainer.num_nodes)

    def lighter(self) -> Proposal | None:
        """Proposes an adapter, or a quantised one, on the same hardware."""
        settings, methods = self.stage.settings, {None: ("lora", "qlora_4bit"), "lora": ("qlora_4bit",)}
        tries = (
            self.on(self.stage.context.instance, [int(settings.trainer.num_nodes)], method=method)
            for method in methods.get(settings.model.peft.peft_type, ())
        )
        return next(filter(None, tries), None)

    @property
    def _has_own_tokens(self) -> bool:
        return bool(self.stage.rows) and not self.stage.settings.model.fit_tokens_per_step

    def _grows_on(self, ranks: int) -> bool:
        """Rows that the user has counted stay as they are, with some padding, as long as each rank gets one."""
        return self.batch < ranks if self._has_own_tokens else bool(self.batch % ranks)

    def _on_ranks(self, instance: Instance, start: Changes, ranks: int) -> Proposal | None:
        """Tries a smaller micro-batch first, then activation checkpointing, then sharding."""
        model, each = self.stage.settings.model, math.ceil(self.batch / ranks)
        rows = self.stage.rows
        largest = rows.most_rows_in_a_pass if rows else model.train_batch_size
        sizes = [size for size in divisors(each) if size <= largest]
        recomputing = dict.fromkeys((model.activation_checkpointing, True))
        for sharding, recomputes in itertools.product(self._shardings(), recomputing):
            found = None
            for size in sizes:
                changes = {**start, **sharding, "model.activation_checkpointing": recomputes}
                changes |= self._batch_changes(size, each // size, ranks)
                candidate = self._changed(instance, changes)
                fit = candidate.fit_of(self.model)
                if fit.verdict in ("near miss", "overflow"):
                    break
                found = Proposal(candidate, self._overrides(instance, changes), fit)
            if found and not any(found.stage.check()) and not overflows_its_host(found.stage):
                return found
        return None

    def _shardings(self) -> Iterator[Changes]:
        model = self.stage.settings.model
        yield {}
        if model.uses_deepspeed:
            yield from ({"model.strategy": more} for more in ("zero2", "zero3") if more > str(model.strategy))
        elif model.strategy != "fsdp" or model.shard_degree:
            yield {"model.strategy": "fsdp", "model.shard_degree": None}

    def _batch_changes(self, size: int, passes: int, ranks: int) -> Changes:
        settings = self.stage.settings
        if rows := self.stage.rows:
            return self._row_changes(replace(rows, count=size * passes * ranks, ranks=ranks), size)
        changes = {"model.train_batch_size": size}
        if settings.model.global_batch_size:
            changes["model.global_batch_size"] = size * passes * ranks
        if settings.trainer.accumulate_grad_batches or (passes > 1 and not settings.model.global_batch_size):
            changes["trainer.accumulate_grad_batches"] = passes
        return changes

    def _row_changes(self, rows: Rows, size: int) -> Changes:
        changes = {} if size == rows.each_pass else {"model.tokens_per_pass": size * rows.width}
        if self._has_own_tokens and self._grows_on(rows.ranks):
            changes["model.tokens_per_step"] = rows.tokens
        return changes

    def _changed(self, instance: Instance, changes: Changes) -> SizedStage:
        settings = with_values(self.stage.settings, changes)
        context = replace(self.stage.context, instance=instance, checks_memory=False)
        if instance != self.stage.context.instance:
            context = replace(context, single_machine=False)
        return replace(self.stage, settings=settings, context=context)

    def _overrides(self, instance: Instance, changes: Changes) -> tuple[str, ...]:
        settings, context, words = self.stage.settings, self.stage.context, []
        if instance != context.instance:
            section = f"{context.key}.run." if settings.run.instance_type else ""
            if context.single_machine:
                words.append("cluster=slurm")
            words.append(f"{section}instance_type={instance.name}")
        for key, value in changes.items():
            now: Any = reduce(getattr, key.split("."), settings)
            if value != now or isinstance(now, AutoNodes):
                words.append(f"{context.key}.{key}={'null' if value is None else spell(value)}")
        return tuple(words)
