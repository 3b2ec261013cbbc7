"""Runs the stage `grpo`: TRL's trainer, with our prompts, rewards and checkpoints."""

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from datasets import Dataset
from trl import GRPOConfig

from launcher.settings.external import BY_DATA_SOURCE
from launcher.settings.rlhf import GrpoOptions, GrpoSettings, Reward
from launcher.workloads.data.records import Record, text_in
from launcher.workloads.data.shapes import CONTEXT, Dialogue
from launcher.workloads.generation import text_of
from launcher.workloads.rlhf import rewards, signals
from launcher.workloads.rlhf.feedback_data import Prompt, Prompts, load_prompts
from launcher.workloads.rlhf.grpo_rollouts import Rollouts, decoding_of
from launcher.workloads.rlhf.numbers import final_number, same_number
from launcher.workloads.rlhf.policy import find_start, load_reference
from launcher.workloads.rlhf.sampling.sampler import Sampler
from launcher.workloads.rlhf.scorer import Scorer, load_reward_model
from launcher.workloads.rlhf.trl_internals import (
    SAMPLED,
    TOKENS,
    GrpoBase,
    get_callable_name,
    is_async_callable,
)
from launcher.workloads.rlhf.verl_rewards import rule_for
from launcher.workloads.stage_run import StageRun, WorkloadError
from launcher.workloads.training import samples
from launcher.workloads.training.data_order import Cursor, RankBatches
from launcher.workloads.training.divergence import Namer
from launcher.workloads.training.managed_trainer import trainer_arguments
from launcher.workloads.training.ordered_trainer import OrderedTrainer, total_steps
from launcher.workloads.training.session import Session
from launcher.workloads.training.starting_model import StartingModel
from launcher.workloads.widths import without_cudnn_attention


@dataclass(frozen=True)
class Groups:
    """Samples batches as TRL wants them: each holds all of a rank's prompts of the step, once for each completion."""

    steps: RankBatches
    """Its positions count completions, not prompts."""
    group_size: int
    batches_per_step: int

    def __len__(self) -> int:
        return len(self.steps) * self.batches_per_step

    def __iter__(self) -> Iterator[list[int]]:
        for completions in self.steps:
            yield from [[number // self.group_size for number in completions]] * self.batches_per_step


class Grpo(OrderedTrainer, GrpoBase):
    batch_unit = "completion"

    def __init__(
        self,
        *,
        start: StartingModel,
        prompts: Prompts,
        reference: Any,
        kl_coef: float,
        reward_names: Sequence[str],
        **arguments: Any,
    ) -> None:
        os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
        # Given a KL term, TRL would load a reference that is not sharded, and not of our config or revision.
        super().__init__(session=start.session, rollout_func=lambda *_: self.roll_out(), **arguments)
        sampler = Sampler(start, self.model, "grpo", decoding_of(self.generation_kwargs), self.eos_token_ids)
        self._rollouts = Rollouts(self.session, sampler, partial(self.completion_log_probs, self.model))
        self.beta = self.args.beta = kl_coef
        if reference is not None:
            self.set_reference(reference.to(self.session.world.device))
        self.data_collator = _unpacked
        signals.remove_dropout(self.model)
        self._is_at_start = self.session.first_step == 0
        self._absent = signals.AbsentRewards(reward_names, is_resumed=not self._is_at_start)
        self._prompts: Any = prompts
        self._reward: torch.Tensor | None = None
        # After a resume with another group size, a group must still start where a batch does.
        self.cursor = Cursor(self.cursor.done + -self.cursor.done % self.num_generations)

    @property
    def namer(self) -> Namer:
        stream = replace(self._stream, examples=self._prompts)
        return lambda positions: stream.origins({position // self.num_generations for position in positions})

    def after_step(self, step: int, loss: torch.Tensor) -> None:
        """Looks at every step, since the next one could not sample from weights that are not finite."""
        self.session.guard.note(step, self.cursor, loss, self._reward)
        with self.session.guard.blaming(step):
            self.session.checks.finite_outputs(self.model, step)

    def roll_out(self) -> dict[str, Any]:
        if self.model.training:
            share = self._rollouts.for_step(self.batch_prompts, self._later_prompts)
        else:
            share = self._rollouts.for_validation(self.batch_prompts)
        self.old_log_probs = share.old_log_probs
        return share.for_trl()

    def _later_prompts(self) -> list[list[list[int]]]:
        """Returns this rank's prompts for the rest of the rollout. Rollouts end at the same steps after a resume."""
        step, updates = self.state.global_step + 1, self.session.run.settings.grpo.updates_per_rollout
        stream, size = self._stream, self.num_generations
        return [
            [row[TOKENS] for row in _unpacked([stream[number // size][0] for number in completions])]
            for completions in self._steps(min(-step % updates, self.state.max_steps - step))
        ]

    def _finish(self) -> None:
        self._rollouts.sampler.close()
        super()._finish()

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_at_start and self.model.training:
            self._is_at_start = False
            self._check_start(model, inputs)
        return super().compute_loss(model, inputs, *args, **kwargs)

    @torch.no_grad()
    def _check_start(self, policy: Any, inputs: Any) -> None:
        ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
        attended = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)
        own = self.completion_log_probs(policy, ids, attended, inputs["completion_ids"].shape[1])
        logit = signals.largest_logit(policy, ids[0][attended[0] > 0])
        others = {"its reference": inputs.get("ref_per_token_logps")}
        if self.generation_kwargs["temperature"] == self.temperature:
            others["the weights that sampled"] = inputs.get(SAMPLED)
        for other, theirs in others.items():
            if theirs is not None:
                log_ratios = (own - theirs)[inputs["completion_mask"] > 0]
                signals.require_same_start(self.session, "grpo", log_ratios, logit, other=other)

    def on_rewards(
        self, rewards: torch.Tensor, prompts: list[list[int]], completions: list[list[int]]
    ) -> None:
        """Fails on a reward that is always absent. Every rank sees all rewards, so the ranks stop together."""
        self._absent.count(rewards, len(rewards) // (self.num_generations if self.model.training else 1))
        if self.model.training:
            self._absent.check(is_last_step=self.state.global_step + 1 >= self.state.max_steps)
            self._keep_samples(rewards, prompts, completions)
            self._reward = (rewards * self.reward_weights.to(rewards.device)).nansum(1).mean()

    def _keep_samples(
        self, rewards: torch.Tensor, prompts: list[list[int]], completions: list[list[int]]
    ) -> None:
        step, tokenizer, ends = self.state.global_step + 1, self.processing_class, self.eos_token_ids
        if samples.is_due(step, self.state.max_steps):
            sums = (rewards.cpu() * self.reward_weights).nansum(1).tolist()
            found = (
                {
                    "prompt": tokenizer.decode(prompt, skip_special_tokens=True),
                    "answer": text_of(tokenizer, prompt, completion, ends),
                    "reward": reward,
                    "stopped": completion[-1] in ends,
                }
                for prompt, completion, reward in zip(prompts, completions, sums, strict=False)
            )
            samples.write(self.session, step, found)

    def _epoch_length(self) -> int:
        return len(self.train_dataset) * int(self.num_generations)

    def _batches(self) -> Iterable[list[int]]:
        return Groups(
            self._steps(self.args.max_steps), self.num_generations, self.args.gradient_accumulation_steps
        )

    def _steps(self, count: int) -> RankBatches:
        """Returns this rank's completions for so many steps from the cursor on."""
        world, skips = self.session.world, self.session.guard.skips
        each = self.args.generation_batch_size // world.size
        return RankBatches(self.cursor.done, each, world.rank, world.size, count, skips=skips)


def _packed(prompts: Iterable[Prompt], columns: Sequence[str]) -> Any:
    """Makes a data set of the prompts. The other columns go as JSON, since a table cannot hold one of mixed types."""
    rows = [
        (p.record["prompt"], {TOKENS: p.ids, **{name: p.record.get(name) for name in columns}})
        for p in prompts
    ]
    return Dataset.from_list(
        [{"prompt": text, "columns": json.dumps(rest, default=str)} for text, rest in rows]
    )


def _unpacked(rows: Sequence[Record]) -> list[Record]:
    return [{**json.loads(row["columns"]), "prompt": row["prompt"]} for row in rows]


def _checked(options: GrpoOptions, record: Record) -> Record:
    if str(options.function).endswith(BY_DATA_SOURCE):
        rule_for(record.get("data_source"))
    if not {"exact_match", "number"} & set(options.rewards):
        return record
    answer = text_in(record, "answer")
    if "number" in options.rewards and final_number(answer) is None:
        raise ValueError("the reward number needs a number in 'answer'")
    return record


def _reward(name: Reward, start: StartingModel) -> Callable[..., Any]:
    session = start.session
    run, options = session.run, session.run.settings.grpo
    if name == "function":
        return rewards.users_function(options.function, run.folder / "code")
    if name == "model":
        loaded = load_reward_model(run, options.reward_model, session.strategy.compute_dtype)
        loaded.model.to(session.world.device)
        scorer = Scorer.of(loaded, start, options, run.settings.model.train_batch_size)

    def reward(prompts: list[Dialogue], completions: list[str], **columns: Any) -> list[float]:
        texts = list(map(str, completions))
        if name == "model":
            context = {key: columns[key] for key in CONTEXT if key in columns}
            records = [
                {"prompt": prompt, **{key: cells[row] for key, cells in context.items() if cells[row]}}
                for row, prompt in enumerate(prompts)
            ]
            return list(scorer(records, texts))
        if name == "pattern":
            return [rewards.has_pattern(text, options.pattern) for text in texts]
        rule = same_number if name == "number" else rewards.exact_match
        return list(map(rule, texts, map(str, columns["answer"])))

    reward.__name__ = name
    return reward


def _described(name: Reward, run: StageRun[GrpoSettings]) -> str:
    options = run.settings.grpo
    if name == "model":
        return f"the reward model {options.reward_model.hf_model_name_or_path or run.input('reward_model')}"
    return f"the reward function {options.function}" if name == "function" else f"the reward {name}"


def _for_trl(function: Callable[..., Any], description: str) -> Callable[..., Any]:
    """Wraps a reward function, so that it gets its completions as text and its results are checked."""

    def reward(completions: list[Dialogue], **columns: Any) -> list[float | None]:
        given = function(completions=list(map(rewards.as_text, completions)), **columns)
        return signals.finite_rewards(description, given, completions)

    async def awaited_reward(completions: list[Dialogue], **columns: Any) -> list[float | None]:
        given = await function(completions=list(map(rewards.as_text, completions)), **columns)
        return signals.finite_rewards(description, given, completions)

    wrapper = awaited_reward if is_async_callable(function) else reward
    wrapper.__name__ = get_callable_name(function)
    return wrapper


@without_cudnn_attention()
def train(run: StageRun[GrpoSettings]) -> None:
    session, options = Session.start(run), run.settings.grpo
    start, tokenizer = find_start(session)
    examples, held_out = load_prompts(
        start,
        options,
        holds_out=True,
        check=partial(_checked, options),
        reads_all_columns="function" in options.rewards,
    )
    forms = {(type(p.record["prompt"]), tuple(p.record)) for prompts in (examples, held_out) for p in prompts}
    if len({kind for kind, _ in forms}) > 1:
        raise WorkloadError("some prompts are text and some are chats. Set grpo.apply_chat_template=true.")
    columns = sorted({name for _, names in forms for name in names} - {"prompt"})
    arguments = trainer_arguments(
        session,
        GRPOConfig,
        validates=bool(held_out),
        max_steps=total_steps(session, len(examples) * options.num_generations),
        num_generations=options.num_generations,
        num_generations_eval=1,
        max_completion_length=options.max_new_tokens,
        temperature=options.temperature,
        top_k=options.top_k,
        top_p=options.top_p,
        epsilon=options.clip_range,
        beta=0.0,
        reward_weights=list(options.reward_weights) or None,
        disable_dropout=True,
        vllm_importance_sampling_mode="token_truncate",
        # Between 1 and the next number, no token is weighted, and the sampler's gap is still logged.
        vllm_importance_sampling_clip_min=None if options.importance_cap else 1.0,
        vllm_importance_sampling_clip_max=options.importance_cap or math.nextafter(1, 2),
    )
    names = [_described(name, run) for name in options.rewards]
    functions = [_for_trl(_reward(name, start), _described(name, run)) for name in options.rewards]
    Grpo(
        start=start,
        args=arguments,
        model=start.build(tokenizer),
        prompts=examples,
        reference=load_reference(start) if options.kl_coef else None,
        kl_coef=options.kl_coef,
        reward_funcs=functions,
        reward_names=names,
        processing_class=tokenizer,
        train_dataset=_packed(examples, columns),
        eval_dataset=_packed(held_out, columns) if held_out else None,
    ).train_to_end()
