"""Updates PPO's policy and critic from a rollout, logs, and takes checkpoints."""

import gc
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from launcher.settings.rlhf import PpoSettings
from launcher.workloads.generation import text_of
from launcher.workloads.rlhf import signals
from launcher.workloads.rlhf.ppo import objectives
from launcher.workloads.rlhf.ppo.critic import build_critic
from launcher.workloads.rlhf.ppo.rollouts import Episode, Schedule
from launcher.workloads.rlhf.ppo.sequences import Batch, log_probs, mask_of, table
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.training import samples
from launcher.workloads.training.data_order import Cursor, Stream
from launcher.workloads.training.model_checks import DivergedError
from launcher.workloads.training.ordered_trainer import cursor_of
from launcher.workloads.training.session import Session
from launcher.workloads.training.starting_model import StartingModel
from launcher.workloads.training.strategies import DTYPES


@dataclass(frozen=True)
class Experience:
    """Holds a rollout's episodes, with the tensors that stay fixed while it is trained on."""

    episodes: Sequence[Episode]
    mask: Tensor
    log_probs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor

    def part(self, rows: Tensor) -> "Experience":
        episodes = [self.episodes[row] for row in rows.tolist()]
        length = max(len(episode.completion) for episode in episodes)
        tables = (self.mask, self.log_probs, self.values, self.advantages, self.returns)
        return Experience(episodes, *(whole[rows.to(whole.device), :length] for whole in tables))


class TrainState:
    """Holds a model on its devices, with its optimiser and scheduler."""

    def __init__(self, session: Session, model: Any, learning_rate: float, total_steps: int) -> None:
        settings, strategy = session.run.settings, session.strategy
        self._clip = settings.trainer.gradient_clip_val or math.inf
        self.model = self.wrapped = model.to(session.world.device)
        signals.remove_dropout(model)
        if settings.model.activation_checkpointing:
            getattr(model, "body", model).gradient_checkpointing_enable({"use_reentrant": False})
        if session.world.size > 1 and not strategy.owns_gradients:
            # Without the search DDP regroups the gradients after each start, and sums them in another order.
            self.wrapped = DistributedDataParallel(
                model, find_unused_parameters=settings.trainer.deterministic
            )
        strategy.verify(model, self.wrapped)
        optim, trained = settings.model.optim, [value for value in model.parameters() if value.requires_grad]
        groups = [
            {"params": [value for value in trained if value.dim() > 1], "weight_decay": optim.weight_decay},
            {"params": [value for value in trained if value.dim() <= 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, learning_rate, optim.betas)
        self.scheduler = _scheduler(self.optimizer, optim, total_steps)

    def update(
        self, parts: Sequence[Experience], loss_of: Callable[[Experience], Tensor]
    ) -> tuple[float, float]:
        """Takes one optimiser step. Returns this rank's loss, and the norm of the gradient."""
        self.model.train()
        total = 0.0
        for part in parts:
            can_wait = part is not parts[-1] and self.wrapped is not self.model
            with self.wrapped.no_sync() if can_wait else nullcontext():
                loss = loss_of(part)
                loss.backward()
            total += loss.item()
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self._clip)
        norm = float(norm.full_tensor() if isinstance(norm, DTensor) else norm)
        if not math.isfinite(norm):
            raise DivergedError("a gradient is not finite")
        self.optimizer.step()
        self.optimizer.zero_grad()
        return total, norm


class Learner:
    """Trains policy and critic. All ranks must call each method together."""

    def __init__(self, start: StartingModel, tokenizer: Any, prompts: int) -> None:
        session = self.session = start.session
        self._settings: PpoSettings = session.run.settings
        self._tokenizer = tokenizer
        self.schedule = Schedule.of(
            self._settings, prompts, session.first_step, cursor_of(session).done, session.guard.skips
        )
        rate, total = start.settings.optim.lr, self.schedule.total_steps
        self.actor = TrainState(session, start.build(tokenizer), rate, total)
        self.critic = TrainState(
            session, build_critic(start, tokenizer), self._settings.ppo.critic_lr or rate, total
        )
        session.disk_space.before_first_step(self.actor.model, total)
        for name, train_state in (("", self.actor), ("critic", self.critic)):
            session.restore(train_state.model, train_state.optimizer, train_state.scheduler, name)
        session.strategy.announce()

    def begin(self, prompts: Callable[[], Any]) -> None:
        """Call it once all models are loaded. It gets the `prompts` only to name those that a rollback skips."""
        session, model = self.session, self._settings.model
        session.guard.begin(
            self.schedule.total_steps,
            Cursor(self.schedule.first_position),
            lambda positions: Stream(prompts(), model.seed).origins(positions),
        )
        session.begin_training(self.actor.model, model.train_batch_size, "completion")

    def step(self, step: int, episodes: Sequence[Episode], **more_figures: float) -> None:
        """Trains on `episodes`, this rank's share of the rollout. Afterwards, `session.is_pausing` may be set."""
        session, actor, total = self.session, self.actor, self.schedule.total_steps
        session.begin_step(step)
        if step == 1:
            self._check_start(episodes)
        rate = actor.optimizer.param_groups[0]["lr"]
        cursor = Cursor(position := self.schedule.position_after(step))
        with session.guard.blaming(step, cursor):
            figures = self._describe(episodes) | self._learn(self._experience(episodes))
        session.guard.note(step, cursor, *torch.tensor([figures["policy_loss"], figures["reward"]]))
        # The next step could not sample from weights that are not finite.
        with session.guard.blaming(step):
            session.checks.finite_outputs(actor.model, step)
        actor.scheduler.step()
        self.critic.scheduler.step()
        saves = session.end_step(step, total)
        if saves or step in (1, total) or step % self._settings.trainer.log_every_n_steps == 0:
            learned = position - session.guard.skips.between(0, position)
            session.log(
                step, **figures, **more_figures, learning_rate=rate, episodes=learned, total_steps=total
            )
        if samples.is_due(step, total):
            samples.write(session, step, map(self._sample, episodes))
        if saves:
            critic = {"critic": (self.critic.model, self.critic.optimizer)}
            state = (actor.model, self._tokenizer, actor.optimizer, actor.scheduler)
            session.save(step, *state, {"position": position}, companions=critic)

    def _sample(self, episode: Episode) -> dict[str, Any]:
        stop = () if episode.is_cut_short else episode.completion[-1:]
        return {
            "prompt": self._tokenizer.decode(episode.prompt, skip_special_tokens=True),
            "answer": text_of(self._tokenizer, episode.prompt, episode.completion, stop),
            "reward": episode.score,
            "stopped": not episode.is_cut_short,
        }

    def finish(self) -> None:
        # If DDP is the last to let go of a Gloo group, it waits for a thread that waits for the GIL.
        for train_state in (self.actor, self.critic):
            train_state.wrapped = train_state.model
        gc.collect()
        self.session.finish(self.actor.model, self._tokenizer)

    @torch.no_grad()
    def _check_start(self, episodes: Sequence[Episode]) -> None:
        """Checks that the weights that sampled, the reference and the weights that learn are all one model."""
        session, ppo, policy = self.session, self._settings.ppo, self.actor.model
        episodes, device = episodes[: self._settings.model.train_batch_size], session.world.device
        mask = mask_of([e.completion for e in episodes], device)
        sampled = table([e.log_probs for e in episodes], device)
        reference = table([e.reference_log_probs for e in episodes], device)
        policy.train()
        with self.session.strategy.autocast():
            own = log_probs(policy, self._batch(episodes), ppo.temperature)
            logit = signals.largest_logit(policy, torch.tensor(episodes[0].prompt, device=device))
        dtype = max(session.strategy.compute_dtype, self.makers_dtype, key=lambda t: torch.finfo(t).eps)
        for other, theirs in (("its reference", reference), ("the weights that sampled", sampled)):
            signals.require_same_start(session, "ppo", (own - theirs)[mask], logit, other=other, dtype=dtype)

    @property
    def makers_dtype(self) -> torch.dtype:
        if self._settings.mode != "detached":
            return self.session.strategy.compute_dtype
        is_gpu = self.session.world.device.type == "cuda"
        usual = "bf16" if is_gpu and torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
        return DTYPES[self._settings.ppo.maker_precision or usual]

    def _describe(self, episodes: Sequence[Episode]) -> dict[str, float]:
        sums = {
            "reward": sum(episode.score for episode in episodes),
            "kl": sum(sum(episode.log_probs) - sum(episode.reference_log_probs) for episode in episodes),
            "completion_length": sum(len(episode.completion) for episode in episodes),
            "cut_short": sum(episode.is_cut_short for episode in episodes),
        }
        return self._means(sums, len(episodes))

    def _means(self, sums: dict[str, float], count: int) -> dict[str, float]:
        world = self.session.world
        totals = world.sum(*sums.values())
        return {name: total / (count * world.size) for name, total in zip(sums, totals, strict=True)}

    def _batch(self, episodes: Sequence[Episode]) -> Batch:
        prompts, completions = [e.prompt for e in episodes], [e.completion for e in episodes]
        return Batch.of(prompts, completions, self.session.world.device)

    @torch.no_grad()
    def _experience(self, episodes: Sequence[Episode]) -> Experience:
        ppo, world, size = self._settings.ppo, self.session.world, self._settings.model.train_batch_size
        rows: list[list[float]] = []
        self.critic.model.eval()
        for first in range(0, len(episodes), size):
            with self.session.strategy.autocast():
                rows += self.critic.model(self._batch(episodes[first : first + size])).tolist()
        values, mask = table(rows, world.device), mask_of([e.completion for e in episodes], world.device)
        old = table([e.log_probs for e in episodes], world.device)
        log_ratios = old - table([e.reference_log_probs for e in episodes], world.device)
        scores = values.new_tensor([e.score - ppo.missing_eos_penalty * e.is_cut_short for e in episodes])
        rewards = objectives.token_rewards(scores, log_ratios, mask, ppo.kl_coef)
        advantages, returns = objectives.advantages_and_returns(
            rewards, values, mask, ppo.gamma, ppo.gae_lambda
        )
        own = advantages[mask].double()
        count, total, squares = world.sum(own.numel(), own.sum().item(), own.square().sum().item())
        spread = math.sqrt(max(0, squares / count - (total / count) ** 2))
        return Experience(
            episodes, mask, old, values, (advantages - total / count) / (spread + 1e-8), returns
        )

    def _learn(self, experience: Experience) -> dict[str, float]:
        size = self._settings.model.train_batch_size
        batches = self._settings.trainer.accumulate_grad_batches or 1
        updates = []
        for _ in range(self._settings.ppo.epochs):
            for rows in torch.randperm(len(experience.episodes)).split(size * batches):
                updates.append(self._update([experience.part(part) for part in rows.split(size)]))
                self.session.run.heartbeat()
        return self._means(
            {name: sum(update[name] for update in updates) for name in updates[0]}, len(updates)
        )

    def _update(self, parts: Sequence[Experience]) -> dict[str, float]:
        ppo, world = self._settings.ppo, self.session.world
        # The ranks' gradients are averaged, so this makes each loss the mean over all tokens of the update.
        tokens = world.sum(sum(int(part.mask.sum()) for part in parts))[0] / world.size
        clipped = []

        def policy_loss(part: Experience) -> Tensor:
            with self.session.strategy.autocast():
                new = log_probs(self.actor.wrapped, self._batch(part.episodes), ppo.temperature)
            loss, count = objectives.policy_loss(
                new, part.log_probs, part.advantages, part.mask, ppo.clip_range
            )
            clipped.append(int(count))
            return loss / tokens

        def value_loss(part: Experience) -> Tensor:
            with self.session.strategy.autocast():
                new = self.critic.wrapped(self._batch(part.episodes))
            return (
                objectives.value_loss(new, part.values, part.returns, part.mask, ppo.value_clip_range)
                / tokens
            )

        loss, norm = self.actor.update(parts, policy_loss)
        return {
            "policy_loss": loss,
            "value_loss": self.critic.update(parts, value_loss)[0],
            "clipped": sum(clipped) / tokens,
            "grad_norm": norm,
        }


def _scheduler(optimizer: Any, optim: Any, total_steps: int) -> Any:
    name, least = optim.sched.name, optim.sched.min_lr
    try:
        scheduler = transformers.get_scheduler(
            "cosine_with_min_lr" if least else name,
            optimizer,
            optim.sched.warmup_in(total_steps),
            total_steps,
            {"min_lr_rate": least / optim.lr} if least else None,
        )
    except (ValueError, TypeError) as error:
        raise WorkloadError(f"model.optim.sched.name: {error}") from error
    if not isinstance(scheduler, torch.optim.lr_scheduler.LambdaLR):
        raise WorkloadError(f"model.optim.sched.name: {name} needs a validation loss. Use cosine or linear.")
    return scheduler
