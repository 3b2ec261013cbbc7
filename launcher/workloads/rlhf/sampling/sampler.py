"""Chooses what generates a stage's rollouts, and carries on where vLLM fails."""

import importlib.util
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

from torch.distributed.fsdp import register_fsdp_forward_method

from launcher.agent.records import warn
from launcher.settings.rlhf import Sampling, obstacle_to_vllm
from launcher.workloads import heartbeats
from launcher.workloads.generation import Completion, generate
from launcher.workloads.generation.decoding import Decoding, is_plain
from launcher.workloads.rlhf.sampling import room, weights
from launcher.workloads.rlhf.sampling.vllm_copy import VllmCopy
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.training.starting_model import StartingModel
from launcher.workloads.vllm_engine.messages import VllmError


class Sampler:
    """Samples from the policy. All ranks must call each method together, with equal numbers of prompts."""

    def __init__(
        self, start: StartingModel, policy: Any, section: str, decoding: Decoding, end_ids: Collection[int]
    ) -> None:
        """`section` is the key of the stage's own settings."""
        self._session, self._policy, self._section = start.session, policy, section
        self._options: Sampling = getattr(start.session.run.settings, section)
        self._decoding, self._end_ids = decoding, end_ids
        self._vllm = VllmCopy(start, policy, self._options.vllm, decoding) if self._takes_vllm() else None
        self._has_sampled = False
        if hasattr(policy, "peft_config"):
            # An adapter generates past its own forward call, in which FSDP would gather the outer weights.
            register_fsdp_forward_method(policy, "generate")
        heartbeats.on_each_pass(start.session.run, policy)

    def sample(self, prompts: Sequence[list[int]], version: int, seed: int, at_once: int) -> list[Completion]:
        """Samples a completion for each prompt. `version` names the weights, such as by their step."""
        with _evaluating(self._policy):
            found = self._from_vllm(prompts, version, seed)
            return self._from_policy(prompts, seed, at_once) if found is None else found

    def _from_vllm(self, prompts: Sequence[list[int]], version: int, seed: int) -> list[Completion] | None:
        may_restart = self._has_sampled
        while self._vllm:
            try:
                self._vllm.wake(version)
                completions = generate(self._vllm.engine, prompts, self._end_ids, seed=seed, **self._decoding)
                self._vllm.engine.rest()
            except VllmError as error:
                self._after_failure(error, version, may_restart)
                may_restart = False
            else:
                if not self._has_sampled:
                    self._session.world.print("sampling with vLLM")
                self._has_sampled = True
                return completions
        return None

    def _from_policy(self, prompts: Sequence[list[int]], seed: int, at_once: int) -> list[Completion]:
        whole = nullcontext() if self._is_layerwise else weights.gathered(self._policy)
        with whole, self._session.strategy.autocast():
            return generate(
                self._policy,
                prompts,
                self._end_ids,
                with_log_probs=is_plain(self._decoding),
                at_once=at_once,
                seed=seed,
                in_step=self._is_layerwise,
                **self._decoding,
            )

    def close(self) -> None:
        if self._vllm:
            self._vllm.engine.close()
        self._vllm = None

    def _takes_vllm(self) -> bool:
        session, options = self._session, self._options
        obstacle = obstacle_to_vllm(session.run.settings)
        adapter = getattr(self._policy, "peft_config", {}).get("default")
        if adapter and adapter.trainable_token_indices:
            obstacle = "it cannot take the embeddings that the adapter trains for new tokens"
        if options.needs_vllm and obstacle:
            raise WorkloadError(f"vLLM cannot sample: {obstacle}. {self._without_vllm}")
        if options.needs_vllm or options.engine != "auto" or session.world.device.type != "cuda":
            return options.needs_vllm
        if session.world.any(importlib.util.find_spec("vllm") is None):
            obstacle = f"this Python lacks it, and {self._key('vllm.python')} names no other"
        if obstacle:
            session.world.print(f"sampling without vLLM, since {obstacle}")
        return not obstacle

    def _after_failure(self, error: VllmError, version: int, may_restart: bool) -> None:
        assert self._vllm
        if may_restart:
            self._vllm.note_failure()
            if self._session.world.rank == 0:
                self._session.run.log_event(
                    "sampler", f"vLLM failed, and is started again: {error}", version + 1
                )
            return
        self.close()
        if self._options.needs_vllm:
            raise WorkloadError(f"vLLM failed: {error}. {self._without_vllm}")
        self._warn(f"vLLM failed, so transformers samples, which is slower: {error}")

    @cached_property
    def _is_layerwise(self) -> bool:
        """Returns whether a sharded policy gathers its layers for each token, for want of room for all of them."""
        session, engine = self._session, self._options.engine
        if not session.strategy.shards_weights or engine == "layerwise":
            return session.strategy.shards_weights
        needed, free = (
            room.whole_bytes(session, self._policy),
            room.free_beside_trainer(session, self._policy),
        )
        if free is None or needed <= room.WEIGHTS_SHARE * free:
            return False
        self._warn(
            f"the policy's {needed / 2**30:.1f} GiB do not fit beside the trainer, so each token gathers the "
            f"layers anew, which is slow. {self._key('vllm.nodes')} would sample on other nodes."
        )
        return True

    @property
    def _without_vllm(self) -> str:
        remove = f", and remove {self._key('vllm')}.*" if self._options.sets_vllm else ""
        return f"To sample without it, set {self._key('engine')}=transformers{remove}."

    def _key(self, name: str) -> str:
        return self._session.run.key(f"{self._section}.{name}")

    def _warn(self, message: str) -> None:
        if self._session.world.rank == 0:
            warn(message)


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    was_training = model.training
    model.eval()
    try:
        yield
    finally:
        model.train(was_training)
