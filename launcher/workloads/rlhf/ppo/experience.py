"""Makes PPO's experience: samples completions, and has them scored."""

from contextlib import nullcontext
from typing import Any

import torch

from launcher.settings.rlhf import PpoOptions
from launcher.workloads import models
from launcher.workloads.generation import text_of
from launcher.workloads.rlhf import signals
from launcher.workloads.rlhf.feedback_data import Prompts
from launcher.workloads.rlhf.policy import load_reference
from launcher.workloads.rlhf.ppo.rollouts import Episode
from launcher.workloads.rlhf.ppo.sequences import Batch, log_probs
from launcher.workloads.rlhf.sampling.sampler import Sampler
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
        self.sampler = Sampler(start, policy, "ppo", _decoding(self._options), self._end_ids)

    def _place(self, frozen: Any) -> None:
        if self._options.maker_strategy == "offload":
            from accelerate import cpu_offload

            cpu_offload(frozen, self._session.world.device)
        else:
            frozen.to(self._session.world.device)

    @torch.no_grad()
    def make(self, positions: list[int], version: int) -> list[Episode]:
        """Makes episodes, which depend on the weights and positions only. All ranks must call it.

        `version` counts the steps that the policy's weights have taken.
        """
        prompts, seeds = zip(*(self._prompts[position] for position in positions), strict=True)
        ids = [prompt.ids for prompt in prompts]
        self._policy.eval()
        sampled = self.sampler.sample(ids, version, seeds[0], self._options.generation_batch_size or len(ids))
        completions, own = [one.ids for one in sampled], [one.log_probs for one in sampled]
        if not all(own):
            own = self._log_probs(self._policy, ids, completions)
        with self._policy.disable_adapter() if self._reference is None else nullcontext():
            references = self._log_probs(self._reference or self._policy, ids, completions)
        texts = [
            text_of(self._tokenizer, *pair, self._end_ids) for pair in zip(ids, completions, strict=True)
        ]
        scores = self._scorer([prompt.record for prompt in prompts], texts)
        source = self._options.reward_model.hf_model_name_or_path or self._session.run.input("reward_model")
        signals.finite_rewards(f"the reward model {source}", scores, texts)
        return [
            Episode(prompt, one.ids, ours, theirs, score, not one.stopped)
            for prompt, one, ours, theirs, score in zip(ids, sampled, own, references, scores, strict=True)
        ]

    def _log_probs(
        self, model: Any, prompts: list[list[int]], completions: list[list[int]]
    ) -> list[list[float]]:
        rows: list[list[float]] = []
        for first in range(0, len(prompts), self._batch_size):
            part = slice(first, first + self._batch_size)
            batch = Batch.of(prompts[part], completions[part], self._session.world.device)
            with self._session.strategy.autocast():
                rows += log_probs(model, batch, self._options.temperature).tolist()
        return [row[: len(completion)] for row, completion in zip(rows, completions, strict=True)]


def _decoding(options: PpoOptions) -> dict[str, Any]:
    narrowing = {"temperature": options.temperature, "top_k": options.top_k, "top_p": options.top_p}
    return {"do_sample": True, "max_new_tokens": options.max_new_tokens, **narrowing}
