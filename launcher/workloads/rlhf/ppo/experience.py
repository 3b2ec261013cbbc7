"""Makes PPO's experience: samples completions, and has them scored."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from launcher.settings.rlhf import PpoOptions
from launcher.workloads import heartbeats, models
from launcher.workloads.rlhf import signals
from launcher.workloads.rlhf.feedback_data import Prompt
from launcher.workloads.rlhf.policy import load_reference
from launcher.workloads.rlhf.ppo.rollouts import Episode
from launcher.workloads.rlhf.ppo.sequences import Batch, log_probs, sample
from launcher.workloads.rlhf.scorer import Scorer, load_reward_model
from launcher.workloads.training.data_order import Stream
from launcher.workloads.training.starting_model import StartingModel


class ExperienceMaker:
    def __init__(self, start: StartingModel, policy: Any, tokenizer: Any, prompts: list[Prompt]) -> None:
        """Loads the reference and the reward model. `policy` must be on its device, and all ranks must call this."""
        session = self._session = start.session
        self._options: PpoOptions = session.run.settings.ppo
        self._policy, self._tokenizer = policy, tokenizer
        self._prompts: Any = Stream(prompts, start.settings.seed)  # type: ignore[arg-type]
        self._batch_size = start.settings.val_batch_size or start.settings.train_batch_size
        self._reference = load_reference(start)
        reward = load_reward_model(session.run, self._options.reward_model, session.strategy.compute_dtype)
        self._scorer = Scorer(reward.model, reward.tokenizer, session.world.device, self._batch_size)
        for frozen in (reward.model, self._reference):
            if frozen is not None:
                self._place(frozen)
        self._end_ids = models.end_token_ids(policy, tokenizer)
        heartbeats.on_each_pass(session.run, policy)

    def _place(self, frozen: Any) -> None:
        if self._options.maker_strategy == "offload":
            from accelerate import cpu_offload

            cpu_offload(frozen, self._session.world.device)
        else:
            frozen.to(self._session.world.device)

    @torch.no_grad()
    def make(self, positions: range) -> list[Episode]:
        """Makes episodes, which depend on the weights and positions only. Sharded ranks must all call it."""
        world, strategy = self._session.world, self._session.strategy
        prompts, seeds = zip(*(self._prompts[position] for position in positions), strict=True)
        ids = [prompt.ids for prompt in prompts]
        generator = torch.Generator(world.device).manual_seed(seeds[0])
        should_continue: Callable[[bool], bool] = world.any if strategy.shards_weights else bool
        self._policy.eval()
        with strategy.autocast():
            sampled = sample(self._policy, ids, self._options, self._end_ids, generator, should_continue)
            completions = [completion for completion, _ in sampled]
            references = self._reference_log_probs(ids, completions)
        texts = list(map(self._text, ids, completions))
        scores = self._scorer([prompt.record["prompt"] for prompt in prompts], texts)
        source = self._options.reward_model.hf_model_name_or_path or self._session.run.input("reward_model")
        signals.finite_rewards(f"the reward model {source}", scores, texts)
        return [
            Episode(prompt, completion, own, theirs, score, completion[-1] not in self._end_ids)
            for prompt, (completion, own), theirs, score in zip(ids, sampled, references, scores, strict=True)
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

    def _text(self, prompt: list[int], completion: list[int]) -> str:
        """Decodes a completion behind its prompt. By itself it could lose the space that it starts with."""
        words = completion[:-1] if completion[-1] in self._end_ids else completion
        before, whole = self._tokenizer.batch_decode([prompt, prompt + words], skip_special_tokens=True)
        return str(whole[len(before) :])
