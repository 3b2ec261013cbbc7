"""Makes PPO's experience: samples completions, and has them scored."""

from contextlib import nullcontext
from typing import Any

import torch
from torch.distributed.fsdp import register_fsdp_forward_method

from launcher.settings.rlhf import PpoOptions
from launcher.workloads import heartbeats, models
from launcher.workloads.generation import text_of
from launcher.workloads.rlhf import signals
from launcher.workloads.rlhf.feedback_data import Prompts
from launcher.workloads.rlhf.policy import load_reference
from launcher.workloads.rlhf.ppo.rollouts import Episode
from launcher.workloads.rlhf.ppo.sequences import Batch, log_probs, sample
from launcher.workloads.rlhf.scorer import Scorer, load_reward_model
from launcher.workloads.training.data_order import Stream
from launcher.workloads.training.starting_model import StartingModel


class ExperienceMaker:
    def __init__(self, start: StartingModel, policy: Any, tokenizer: Any, prompts: Prompts) -> None:
        """Loads the reference and the reward model. `policy` must be on its device, and all ranks must call this."""
        session = self._session = start.session
        self._options: PpoOptions = session.run.settings.ppo
        self._policy, self._tokenizer = policy, tokenizer
        self._prompts: Any = Stream(prompts, start.settings.seed)  # type: ignore[arg-type]
        self._batch_size = start.settings.val_batch_size or start.settings.train_batch_size
        self._reference = load_reference(start)
        reward = load_reward_model(session.run, self._options.reward_model, session.strategy.compute_dtype)
        self._scorer = Scorer.of(reward, start, self._options, self._batch_size)
        for frozen in (reward.model, self._reference):
            if frozen is not None:
                self._place(frozen)
        self._end_ids = models.end_token_ids(policy, tokenizer)
        if start.settings.peft.peft_type:
            # An adapter generates past its own forward call, in which FSDP would gather the outer weights.
            register_fsdp_forward_method(policy, "generate")
        heartbeats.on_each_pass(session.run, policy)

    def _place(self, frozen: Any) -> None:
        if self._options.maker_strategy == "offload":
            from accelerate import cpu_offload

            cpu_offload(frozen, self._session.world.device)
        else:
            frozen.to(self._session.world.device)

    @torch.no_grad()
    def make(self, positions: list[int]) -> list[Episode]:
        """Makes episodes, which depend on the weights and positions only. Sharded ranks must all call it."""
        strategy = self._session.strategy
        prompts, seeds = zip(*(self._prompts[position] for position in positions), strict=True)
        ids = [prompt.ids for prompt in prompts]
        self._policy.eval()
        with strategy.autocast():
            sampled = sample(
                self._policy, ids, self._options, self._end_ids, seeds[0], strategy.shards_weights
            )
            completions = [completion.ids for completion in sampled]
            references = self._reference_log_probs(ids, completions)
        texts = [
            text_of(self._tokenizer, *pair, self._end_ids) for pair in zip(ids, completions, strict=True)
        ]
        scores = self._scorer([prompt.record for prompt in prompts], texts)
        source = self._options.reward_model.hf_model_name_or_path or self._session.run.input("reward_model")
        signals.finite_rewards(f"the reward model {source}", scores, texts)
        return [
            Episode(prompt, own.ids, own.log_probs, theirs, score, not own.stopped)
            for prompt, own, theirs, score in zip(ids, sampled, references, scores, strict=True)
        ]

    def _reference_log_probs(
        self, prompts: list[list[int]], completions: list[list[int]]
    ) -> list[list[float]]:
        rows: list[list[float]] = []
        is_own = self._reference is None
        with self._policy.disable_adapter() if is_own else nullcontext():
            for first in range(0, len(prompts), self._batch_size):
                part = slice(first, first + self._batch_size)
                batch = Batch.of(prompts[part], completions[part], self._session.world.device)
                model = self._policy if is_own else self._reference
                rows += log_probs(model, batch, self._options.temperature).tolist()
        return [row[: len(completion)] for row, completion in zip(rows, completions, strict=True)]
