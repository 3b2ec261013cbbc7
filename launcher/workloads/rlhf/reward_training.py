"""Runs the stage `rlhf_rm`: a model learns to score the chosen side of a pair above the rejected one."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import transformers
from accelerate.utils import send_to_device

from launcher.agent.files import write_json
from launcher.settings.rlhf import RewardModelSettings
from launcher.workloads.rlhf.feedback_data import load_pairs
from launcher.workloads.rlhf.policy import find_start
from launcher.workloads.rlhf.scorer import padded, with_one_output
from launcher.workloads.stage_run import StageRun
from launcher.workloads.training.managed_trainer import trainer_arguments
from launcher.workloads.training.ordered_trainer import OrderedTrainer, total_steps
from launcher.workloads.training.session import Session
from launcher.workloads.widths import Widths


def preference_loss(chosen: torch.Tensor, rejected: torch.Tensor, center_coef: float) -> torch.Tensor:
    """Returns the Bradley-Terry loss, by which the chosen side wins with the probability sigmoid(margin)."""
    losses = -torch.nn.functional.logsigmoid(chosen - rejected) + center_coef * (chosen + rejected) ** 2
    return losses.mean()


class RewardTrainer(OrderedTrainer):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments, compute_metrics=_held_out_figures)
        # The loss is a mean over one batch, so Trainer must divide it when it accumulates.
        self.loss_is_scaled_for_ga = False

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        chosen, rejected = model(**inputs, use_cache=False).logits[:, 0].float().chunk(2)
        loss = preference_loss(chosen, rejected, self.session.run.settings.rm.center_coef)
        return (loss, chosen - rejected) if return_outputs else loss

    @torch.no_grad()
    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        loss, margins = self.compute_loss(
            model, send_to_device(inputs, self.args.device), return_outputs=True
        )
        return loss, margins, torch.ones_like(margins)

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        figures: dict[str, float] = super().evaluate(*args, **kwargs)
        run = self.session.run
        if self.state.global_step >= self.state.max_steps and self.session.world.rank == 0:
            run.require_newest_attempt()
            metrics = {name: figures[f"eval_{name}"] for name in ("accuracy", "margin", "loss")}
            write_json(run.output_dir / "results.json", {"pairs": len(self.eval_dataset), "metrics": metrics})
        return figures


def _held_out_figures(held_out: Any) -> dict[str, float]:
    margins = held_out.predictions
    return {"accuracy": float((margins > 0).mean()), "margin": float(margins.mean())}


def _batch(pairs: Sequence[dict[str, list[int]]], pad: int, widths: Widths) -> dict[str, torch.Tensor]:
    """Returns the chosen sides, then the rejected ones."""
    return padded(
        [pair["prompt_ids"] + pair[side] for side in ("chosen_ids", "rejected_ids") for pair in pairs],
        pad,
        widths,
    )


def train(run: StageRun[RewardModelSettings]) -> None:
    session = Session.start(run)
    start, tokenizer = find_start(session)
    examples, held_out = load_pairs(start, run.settings.rm, generates=False)
    with_one_output(start.config, tokenizer)
    arguments = trainer_arguments(
        session,
        validates=held_out is not None,
        max_steps=total_steps(session, len(examples)),
        remove_unused_columns=False,
    )
    RewardTrainer(
        session=session,
        args=arguments,
        model=start.build(tokenizer, transformers.AutoModelForSequenceClassification, "SEQ_CLS"),
        processing_class=tokenizer,
        train_dataset=examples,
        eval_dataset=held_out,
        data_collator=partial(_batch, pad=tokenizer.pad_token_id, widths=start.widths),
    ).train_to_end()
