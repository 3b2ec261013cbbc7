"""Builds an experience maker that has its own copy of the policy, and carries the trainers' weights to it."""

from typing import Any

import safetensors.torch
import torch
import transformers

from launcher.settings.rlhf import PpoSettings
from launcher.workloads.rlhf.feedback_data import load_prompts
from launcher.workloads.rlhf.policy import find_start
from launcher.workloads.rlhf.ppo.experience import ExperienceMaker
from launcher.workloads.rlhf.sampling.weights import trained
from launcher.workloads.stage_run import StageRun
from launcher.workloads.training.saved_model import trained_tensors
from launcher.workloads.training.session import Session
from launcher.workloads.training.strategies import Strategy
from launcher.workloads.training.world import World, set_numerics


class Inference(Strategy):
    def load_options(self) -> dict[str, Any]:
        return {"dtype": self.compute_dtype}


def build(run: StageRun[PpoSettings]) -> tuple[ExperienceMaker, Any, int]:
    """Returns the maker, its policy, and the number of prompts."""
    transformers.logging.disable_progress_bar()
    own = {"num_nodes": 1, "devices": 1, "precision": run.settings.ppo.maker_precision}
    trainer = run.settings.trainer.model_copy(update=own)
    world = World.join(trainer, run.shared_storage)
    strategy = Inference(run.settings.model, world, set_numerics(trainer, world.device, can_scale_loss=False))
    start, tokenizer = find_start(Session.without_checkpoints(run, strategy))
    prompts, _ = load_prompts(start, run.settings.ppo, holds_out=False)
    policy = start.build(tokenizer).to(world.device)
    return ExperienceMaker(start, policy, tokenizer, prompts), policy, len(prompts)


def pack_weights(session: Session, policy: Any, dtype: torch.dtype) -> bytes:
    """Returns what is trained (under LoRA, the adapter) as safetensors on rank 0. All ranks must call it."""
    is_sender = session.world.rank == 0
    frozen = {name for name, value in policy.named_parameters() if not value.requires_grad}
    whole = trained(session.strategy, policy, dtype, leave_out=frozen)
    weights = {name: value.cpu().contiguous() for name, value in whole if is_sender}
    return bytes(safetensors.torch.save(weights)) if is_sender else b""


@torch.no_grad()
def take_weights(policy: Any, packed: bytes) -> None:
    own = trained_tensors(policy)
    for name, value in safetensors.torch.load(packed).items():
        own[name].copy_(value)
