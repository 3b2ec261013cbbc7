"""Estimates the time of a training step from its arithmetic, where no run has measured it."""

import math
from dataclasses import dataclass

from validations.flops import training_flops, wasted_flops
from validations.forecast import Range
from validations.memory.load import Load


@dataclass(frozen=True)
class Utilisation:
    """Says what share of a GPU's 16-bit peak goes into the model's FLOPs, which leave recomputation out."""

    base: float
    on_a100: float
    recomputing: float
    fp8: float
    """These three multiply `base` where they apply."""
    spread: float
    """Nine runs in ten are expected within this factor."""

    def of(self, *, on_a100: bool, recomputes: bool, in_fp8: bool) -> Range:
        factors = ((self.on_a100, on_a100), (self.recomputing, recomputes), (self.fp8, in_fp8))
        return Range.around(
            self.base * math.prod(value for value, applies in factors if applies), self.spread
        )


VERSION = 1
"""Raise this with any figure here, since earlier runs have recorded the cost of their steps by the old ones."""

PUBLISHED = Utilisation(base=0.395, on_a100=1.509, recomputing=0.906, fp8=1.027, spread=1.318)
"""benchmarks/forecast.py fits these figures to published runs."""

# All that follows is assumed, and none of it has been measured on a GPU.
_PUBLISHED_GPUS = ("A100", "H100", "H200")
_SLOWDOWNS = {
    "a GPU with no published run": Range(0.75, 1, 1.5),
    "a small model": Range(1, 1.4, 2.5),
    "an adapter": Range(1, 1.15, 1.4),
    "quantised weights": Range(1.1, 1.4, 1.9),
    "experts": Range(1, 1.5, 3),
    "recurrent layers": Range(1, 1.5, 4),
    "fp32": Range(2, 3, 8),
    "no compiling": Range(1, 1.15, 1.4),
    "a model that is not causal": Range(0.6, 1, 1.5),
}
_SMALL_MODEL = 10**9
_SECONDS_A_LAYER = Range(0.5e-3, 1e-3, 3e-3)
"""The host needs this long to start a block's kernels in a pass, however few its tokens."""
_SECONDS_A_SAMPLED_LAYER = Range(0.3e-3, 0.8e-3, 1.5e-3)
_SAMPLED_SHARE = 0.6
"""A completion has this share of `max_new_tokens`."""
_SECONDS_TO_START_AND_END = 120
_SECONDS_A_BILLION = 15
"""Loading, the last checkpoint and the output take this long on one node. A frozen model needs a third."""

# Only the ratios of these matter, since a forecast for CPUs always rests on a measured run.
# They are from the step times of small Llamas at several batch sizes, on one core.
_CPU_FLOPS = 35e9
_CPU_SECONDS_A_STEP = 0.5e-3
_CPU_SECONDS_A_LAYER = 2.3e-3
_CPU_SECONDS_A_PARAMETER = 15e-9


@dataclass(frozen=True)
class Step:
    load: Load
    sequences: float
    """All ranks together compute this many. Each side of a pair counts."""
    tokens: float
    """Each has this many, without any completion that is yet to be sampled."""
    attended: float
    """A token lies in an example of this length, on average."""
    passes: int
    """A rank computes its share of the sequences in this many."""
    devices: int
    updates: int = 1
    """The step learns from its sequences this many times."""
    is_compiled: bool = False
    in_fp8: bool = False

    @property
    def _further_passes(self) -> tuple[int, int]:
        """Returns how often a sequence goes through a model with gradients, and how often without."""
        load = self.load
        scored = bool(load.sampler and load.sampler.reward_model) + load.has_reference
        return (2 * self.updates, scored + 2) if load.objective == "ppo" else (1, scored)

    @property
    def flops(self) -> float:
        """Returns one device's share. A critic or a reward model counts as the policy's size."""
        load = self.load
        sampled = _SAMPLED_SHARE * load.sampler.new_tokens if load.sampler else 0
        tokens, (trained, forward) = self.sequences * (self.tokens + sampled), self._further_passes
        shape = (load.model, tokens, 0 if load.objective == "rm" else tokens, self.attended + sampled)

        def work(is_frozen: bool) -> float:
            wasted = wasted_flops(load.model, tokens, is_frozen=is_frozen)
            return training_flops(*shape, is_frozen=is_frozen) + wasted

        return (trained * work(bool(load.adapter)) + forward * work(False) / 3) / self.devices

    @property
    def _layers(self) -> float:
        trained, forward = self._further_passes
        return self.load.model.layers * self.passes * (trained + forward / 3)

    @property
    def _sampled_layers(self) -> float:
        """Returns the blocks that sampling runs one after another. A batch goes on until its longest has ended."""
        if not (sampler := self.load.sampler):
            return 0
        batches = 1 if sampler.is_detached else math.ceil(self.sequences / self.devices / sampler.sequences)
        return self.load.model.layers * sampler.new_tokens * batches

    @property
    def _trained_parameters(self) -> int:
        return (
            self.load.adapter.parameters(self.load.model)
            if self.load.adapter
            else self.load.model.language_parameters
        )

    @property
    def _traffic(self) -> float:
        """Returns the bytes that a rank receives: weights in each pass if they are sharded, and gradients."""
        load, (trained, _) = self.load, self._further_passes
        share = (1 - 1 / load.ranks) / (load.tensor_degree * load.expert_degree)
        if load.strategy not in ("fsdp", "zero3"):
            return share * trained * 8 * self._trained_parameters
        return (
            share
            * trained
            * self.passes
            * (4 * load.model.language_parameters + 2 * self._trained_parameters)
        )

    def _slowdowns(self, device_name: str) -> list[str]:
        """Names the ways in which this step differs from the published runs."""
        load, model = self.load, self.load.model
        applies = (
            not any(name in device_name for name in _PUBLISHED_GPUS),
            model.parameters < _SMALL_MODEL,
            load.adapter,
            load.adapter and load.adapter.method.startswith("qlora"),
            any(block.experts for block in model.blocks),
            model.is_recurrent,
            load.precision == 4,
            not self.is_compiled,
            not model.is_causal,
        )
        return [name for name, is_so in zip(_SLOWDOWNS, applies, strict=True) if is_so]

    def seconds_on_gpus(
        self, device_name: str, peak: float, bytes_a_second: float
    ) -> tuple[Range, list[str]]:
        """Returns the time, and what it allows for. Computing, starting kernels and communicating overlap."""
        share = PUBLISHED.of(
            on_a100="A100" in device_name, recomputes=self.load.checkpointing, in_fp8=self.in_fp8
        )
        seconds = Range(1 / share.high, 1 / share.middle, 1 / share.low) * (self.flops / peak)
        allowances = self._slowdowns(device_name)
        for name in allowances:
            seconds *= _SLOWDOWNS[name]
        floors = {
            "small passes": _SECONDS_A_LAYER * self._layers,
            "traffic between GPUs": Range.around(self._traffic / bytes_a_second, 2),
        }
        for name, floor in floors.items():
            allowances += [name] if floor.high > seconds.high or floor.middle > seconds.middle else []
            seconds = seconds.at_least(floor)
        allowances += ["sampling"] if self.load.sampler else []
        return seconds + _SECONDS_A_SAMPLED_LAYER * self._sampled_layers, allowances

    def cost_on_cpus(self) -> float:
        arithmetic = self.flops * (4 / 3 if self.load.checkpointing else 1) / _CPU_FLOPS
        update = _CPU_SECONDS_A_STEP + _CPU_SECONDS_A_PARAMETER * self._trained_parameters
        return (
            arithmetic
            + self.updates * update
            + _CPU_SECONDS_A_LAYER * (self._layers + self._sampled_layers / 3)
        )

    def seconds_to_start_and_end(self, nodes: int) -> Range:
        billions = self.load.model.parameters / 1e9 / (3 if self.load.adapter else 1)
        return Range.around(_SECONDS_TO_START_AND_END + _SECONDS_A_BILLION * billions / min(nodes, 8), 3)
