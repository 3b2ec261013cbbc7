"""Keeps vLLM's copy of the policy up to date, and proves after each update that it is the policy."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from launcher.agent.records import warn
from launcher.settings.rlhf import VLLM_MEMORY_SHARE, VLLM_RANKS, VllmOptions
from launcher.workloads import models
from launcher.workloads.generation.decoding import Decoding
from launcher.workloads.models import probe
from launcher.workloads.models.structure import has_towers
from launcher.workloads.rlhf import signals
from launcher.workloads.rlhf.sampling import room, weights
from launcher.workloads.training.starting_model import StartingModel
from launcher.workloads.training.training_data import context_width
from launcher.workloads.vllm_engine.engine import Vllm
from launcher.workloads.vllm_engine.messages import Message, VllmError
from validations.parallelism import divisors

_CPU_CACHE_BYTES = 2**30
_NOISE_MARGIN, _LEAST_NOISE = 4, 1e-4


@dataclass(frozen=True)
class Baseline:
    """Holds the policy's log-probabilities of the probe rows at the first check, and how far vLLM's were off."""

    policy: torch.Tensor
    gap: float

    def allowed_gap(self, policy: torch.Tensor) -> float:
        """A copy that missed the updates is off by as much as the policy has moved, and a true one by rounding."""
        moved = float((policy - self.policy).abs().mean())
        return max(_NOISE_MARGIN * self.gap, moved / 2, _LEAST_NOISE)


class VllmCopy:
    """All ranks must call each method together."""

    def __init__(self, start: StartingModel, policy: Any, options: VllmOptions, decoding: Decoding) -> None:
        self._start, self._session, self._policy = start, start.session, policy
        self._options, self._decoding = options, decoding
        self.engine = Vllm(start.session, options)
        self._version: int | None = None
        self._baseline: Baseline | None = None
        self._fresh_gap: float | None = None
        """The running processes were off by this much when they had just started."""
        self._can_reload = True

    def wake(self, version: int) -> None:
        """Makes the engine ready to sample from the policy. Equal versions mean equal weights."""
        if version == self._version and self._fresh_gap is not None:
            self._make_room()
            self.engine.load()
            return
        session, dtype = self._session, self._session.strategy.compute_dtype
        if version != self._version:
            self._version = None
            whole = weights.trained(session.strategy, self._policy, dtype)
            self.engine.write_weights(whole, partial(weights.write, self._policy, dtype))
            self._version = version
        (own, logit), reloaded_gap = self._of_policy(), 0.0
        self._make_room()
        if self._fresh_gap is not None and self._can_reload:
            self.engine.load()
            if (reloaded_gap := self._gap(own)) <= max(_NOISE_MARGIN * self._fresh_gap, _LEAST_NOISE):
                return
        self._fresh_gap = self._start_anew(own, logit)
        # On a CPU, vLLM keeps its packed copies of a tied head and of experts.
        if reloaded_gap > 2 * self._fresh_gap:
            self._can_reload = False
            if session.world.rank == 0:
                warn("vLLM does not reload all of this model's weights, so it starts anew for each rollout")

    def note_failure(self) -> None:
        """Has the next `wake` start new processes."""
        self._fresh_gap = None

    def _make_room(self) -> None:
        if self._session.world.device.type == "cuda":
            torch.cuda.empty_cache()

    def _start_anew(self, own: torch.Tensor, logit: float) -> float:
        """Returns how far new processes are off. vLLM passes over an adapter's layers that it does not know."""
        world, dtype = self._session.world, self._session.strategy.compute_dtype
        self.engine.start(self._engine_options, self._decoding)
        gap, allowed = self._gap(own), signals.rounding_allowance(dtype, world.device, logit, len(own))
        if gap > (
            allowed := max(world.gather(self._baseline.allowed_gap(own) if self._baseline else allowed))
        ):
            raise VllmError(
                f"its copy differs from the policy by {gap:.2g} nats a token, where {allowed:.2g} is allowed"
            )
        self._baseline = self._baseline or Baseline(own, gap)
        return gap

    def _gap(self, own: torch.Tensor) -> float:
        """Returns the mean difference from the policy's log-probabilities, in the process where it is largest."""
        scores = self.engine.scores(self._rows)
        gaps = (float((torch.tensor(row) - own).abs().mean().nan_to_num(torch.inf)) for row in scores)
        return max(self._session.world.gather(max(gaps, default=0.0)))

    @cached_property
    def _engine_options(self) -> Message:
        start, strategy, policy = self._start, self._session.strategy, self._policy
        options: Message = {
            "dtype": str(strategy.compute_dtype).removeprefix("torch."),
            "max_model_len": max(context_width(start, None), len(self._rows[0]) + 1),
            "trust_remote_code": start.settings.trust_remote_code,
            "generation_config": "vllm",
            "skip_tokenizer_init": True,
            "use_tqdm_on_load": False,
            **({"language_model_only": True} if has_towers(start.config) else {}),
            **self._sizes(),
        }
        if hasattr(policy, "peft_config"):
            rank = next(rank for rank in VLLM_RANKS if rank >= policy.peft_config["default"].r)
            options |= {"model": str(start.source), "revision": start.revision}
            if overrides := start.settings.config_overrides:
                options["hf_overrides"] = models.placed(start.config, overrides)
            options |= {"enable_lora": True, "max_lora_rank": rank}
        return options | self._options.args

    def _sizes(self) -> Message:
        session, given = self._session, self._options.tensor_parallel_degree
        if session.world.device.type != "cuda":
            return {
                "tensor_parallel_size": 1,
                "enforce_eager": True,
                "kv_cache_memory_bytes": _CPU_CACHE_BYTES,
            }
        total = torch.cuda.get_device_properties(session.world.device).total_memory
        free = total if self._options.nodes else room.free_beside_trainer(session, self._policy) or 0
        heads = self._start.config.get_text_config().num_attention_heads
        needed, usable = room.whole_bytes(session, self._policy), VLLM_MEMORY_SHARE * free
        degree = given or tensor_degree(needed, usable, self.engine.ranks_a_node, heads)
        sleeps = not self._options.nodes
        return {
            "tensor_parallel_size": degree,
            "gpu_memory_utilization": usable / total,
            "enable_sleep_mode": sleeps,
        }

    @property
    def _rows(self) -> list[list[int]]:
        return probe.probe_rows(self._start.tokenizer)

    @torch.no_grad()
    def _of_policy(self) -> tuple[torch.Tensor, float]:
        """Returns the policy's log-probabilities of the probe rows, and its largest logit."""
        strategy, ids = self._session.strategy, torch.tensor(self._rows, device=self._session.world.device)
        with strategy.autocast():
            logits = self._policy(input_ids=ids[:, :-1], use_cache=False).logits.float()
        strategy.reshard(self._policy)
        own = logits.log_softmax(2).gather(2, ids[:, 1:, None]).flatten().cpu()
        return own, float(logits.abs().max())


def tensor_degree(weight_bytes: int, usable_bytes: float, gpus: int, heads: int) -> int:
    """Returns the fewest GPUs of a node among which the weights leave room for a cache."""
    degrees = [degree for degree in divisors(gpus) if heads % degree == 0]
    for degree in degrees:
        if weight_bytes / degree <= (1 if degree == degrees[-1] else room.WEIGHTS_SHARE) * usable_bytes:
            return degree
    raise VllmError(
        f"the policy's {weight_bytes / 2**30:.1f} GiB leave no room for a cache in the "
        f"{usable_bytes / 2**30:.1f} GiB that each of a node's {gpus} GPUs has to spare"
    )
