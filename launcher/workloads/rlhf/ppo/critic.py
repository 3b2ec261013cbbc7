"""Builds the critic: a classifier's body and head, read at every token of a completion."""

import copy
from contextlib import nullcontext
from typing import Any, cast

import torch
import transformers

from launcher.settings.rlhf import PpoOptions
from launcher.workloads import models
from launcher.workloads.models import scratch
from launcher.workloads.rlhf.policy import load_like
from launcher.workloads.rlhf.ppo.sequences import Batch, model_inputs
from launcher.workloads.rlhf.scorer import load_reward_model, with_one_output
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.training import adapters
from launcher.workloads.training.starting_model import StartingModel


class Critic(torch.nn.Module):
    def __init__(self, body: Any, head: Any) -> None:
        super().__init__()
        self.body, self.head = body, head.float().requires_grad_()
        if hasattr(body, "peft_config"):
            # So that checkpoints leave out the frozen weights.
            self.peft_config = body.peft_config

    def forward(self, batch: Batch) -> torch.Tensor:
        """Returns the value of the state in which each token of the completions was chosen."""
        inputs = model_inputs(self.body, batch.ids, batch.attended, batch.length)
        states = self.body(**inputs, use_cache=False).last_hidden_state[:, -batch.length :]
        return self.head(states)[..., 0].to(torch.float32, copy=True)


def build_critic(start: StartingModel, tokenizer: Any) -> Critic:
    """Builds the critic, adapted and sharded as the policy is. All ranks must call it."""
    strategy = start.session.strategy
    dtype = strategy.load_options()["dtype"]
    # Loading checks a reward model's outputs, for which it needs all of its weights.
    with scratch.in_folder(start.session.run.folder) if strategy.shards_weights else nullcontext():
        classifier = _reward_model(start, tokenizer, dtype)
    return cast(Critic, strategy.build(lambda: _critic(start, tokenizer, classifier, dtype)))


def _critic(start: StartingModel, tokenizer: Any, classifier: Any | None, dtype: torch.dtype | str) -> Critic:
    if classifier is None:
        config = with_one_output(copy.deepcopy(start.config), tokenizer)
        classifier = load_like(start, transformers.AutoModelForSequenceClassification, config, dtype=dtype)
        torch.nn.init.zeros_(classifier.score.weight)
    body = classifier.base_model.requires_grad_()
    checkpoint = start.session.resume_from
    adapted = adapters.attach(body, start.settings.peft, "", "", "FEATURE_EXTRACTION", checkpoint=checkpoint)
    return Critic(adapted, classifier.score)


def _reward_model(start: StartingModel, tokenizer: Any, dtype: torch.dtype | str) -> Any | None:
    run = start.session.run
    options: PpoOptions = run.settings.ppo
    if options.critic_from == "policy":
        return None
    reward: models.Loaded = load_reward_model(run, options.reward_model, dtype)
    if reward.tokenizer.get_vocab() == tokenizer.get_vocab():
        return reward.model
    if options.critic_from == "reward_model":
        raise WorkloadError(
            "ppo.critic_from: the reward model has another tokenizer than the policy. Set it to policy."
        )
    start.session.world.print(
        "the critic starts from the policy, since the reward model has another tokenizer"
    )
    return None
