"""Runs the stage `dpo`: TRL's trainer, with our data and checkpoints."""

import itertools
from contextlib import nullcontext
from typing import Any

import pyarrow.compute as pc
import torch
from transformers import Trainer
from trl import DPOConfig

from launcher.settings.rlhf import DpoOptions, DpoSettings
from launcher.workloads.rlhf import signals
from launcher.workloads.rlhf.feedback_data import load_pairs
from launcher.workloads.rlhf.policy import find_start, load_reference
from launcher.workloads.rlhf.trl_internals import DpoBase
from launcher.workloads.stage_run import StageRun, WorkloadError
from launcher.workloads.tokens.examples import IGNORED
from launcher.workloads.training.managed_trainer import trainer_arguments
from launcher.workloads.training.ordered_trainer import OrderedTrainer, total_steps
from launcher.workloads.training.session import Session
from launcher.workloads.widths import without_cudnn_attention

_NAMES = {"rewards/chosen": "reward", "rewards/margins": "margin", "rewards/accuracies": "accuracy"}


class _ShortNames(Trainer):
    """Renames TRL's figures. It stands after TRL's trainer among the bases, and so sees the logs after it."""

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        for prefix, (theirs, ours) in itertools.product(("", "eval_"), _NAMES.items()):
            if prefix + theirs in logs:
                logs[prefix + ours] = logs.pop(prefix + theirs)
        super().log(logs, start_time)


class Dpo(OrderedTrainer, DpoBase, _ShortNames):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        if "ref" in getattr(self.model, "peft_config", ()):
            # TRL's copy of the adapter would be saved. Ours is new, so turning it off gives the same model.
            self.model.delete_adapter("ref")
        signals.remove_dropout(self.model)
        # An adapter's own dropout is harmless to the reference, which is the model with the adapter turned off.
        for name, module in self.model.named_modules():
            if "lora_dropout" in name.split(".") and isinstance(module, torch.nn.Dropout):
                module.p = self.model.active_peft_config.lora_dropout
        self._is_at_start = self.session.first_step == 0
        if self.session.run.settings.model.strategy == "zero3":
            from deepspeed import zero

            # TRL reads the head's weights without calling the head. After a pass that did call it, as our checks
            # do, ZeRO would be prefetching them at that moment.
            for weight in self.model.get_output_embeddings().parameters():
                zero.register_external_parameter(self.model, weight)

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_at_start and self.model.training:
            self._is_at_start = False
            self._check_start(model, inputs)
        return super().compute_loss(model, inputs, *args, **kwargs)

    @torch.no_grad()
    def _check_start(self, policy: Any, inputs: Any) -> None:
        """Compares policy and reference token by token. The loss is a difference of sums, in which errors cancel."""
        ids, attended = inputs["input_ids"], inputs["attention_mask"]
        is_answer = inputs["completion_mask"] > 0
        labels = ids.masked_fill(~is_answer, IGNORED)

        def log_probs(model: Any) -> Any:
            found = model(
                input_ids=ids, attention_mask=attended, labels=labels, use_cache=False, fused_lm_head=True
            )
            return found.log_probs[:, 1 - ids.shape[1] :][is_answer[:, 1:]]

        own, is_own_reference = log_probs(policy), self.ref_model is None
        with self.model.disable_adapter() if is_own_reference else nullcontext():
            reference = log_probs(self.model if is_own_reference else self.ref_model)
        logit = signals.largest_logit(policy, ids[0][attended[0] > 0])
        signals.require_same_start(self.session, "dpo", own - reference, logit)


def _require_lengths(options: DpoOptions, pairs: Any) -> None:
    for part, limit, columns in (
        ("prompt", options.max_prompt_tokens, ("prompt_ids",)),
        ("completion", options.max_completion_tokens, ("chosen_ids", "rejected_ids")),
    ):
        if limit is None:
            continue
        batches = pairs.with_format("arrow").iter(1024)
        lengths = (pc.list_value_length(batch[column]) for batch in batches for column in columns)
        if (longest := max(pc.max(some).as_py() for some in lengths)) > limit:
            raise WorkloadError(
                f"dpo.max_{part}_tokens = {limit}: the data has a {part} of {longest} tokens. Shorten such "
                "pairs, or set that key to null to let prompt and answers share model.max_context_width."
            )


@without_cudnn_attention()
def train(run: StageRun[DpoSettings]) -> None:
    session, options = Session.start(run), run.settings.dpo
    start, tokenizer = find_start(session)
    examples, held_out = load_pairs(start, options, generates=True)
    _require_lengths(options, examples)
    arguments = trainer_arguments(
        session,
        DPOConfig,
        validates=held_out is not None,
        max_steps=total_steps(session, len(examples)),
        max_length=None,
        beta=options.beta,
        loss_type=options.loss_type,
    )
    Dpo(
        session=session,
        args=arguments,
        model=start.build(tokenizer),
        ref_model=load_reference(start),
        processing_class=tokenizer,
        train_dataset=examples,
        eval_dataset=held_out,
    ).train_to_end()
