"""Works out how much of a device's memory a whole copy of the policy may take beside the trainer."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from launcher.agent.free_memory import free_bytes
from launcher.workloads.training.session import Session

WEIGHTS_SHARE = 0.6
"""Of the room, the weights get at most this. The cache of keys and values needs the rest."""
_MOMENT_BYTES = 8


def whole_bytes(session: Session, policy: Any) -> int:
    return session.strategy.parameter_counts(policy)[1] * int(session.strategy.compute_dtype.itemsize)


def free_beside_trainer(session: Session, policy: Any) -> int | None:
    """Returns the least that any rank has to spare between steps, or None if unknown. All ranks must call it."""
    world, settings = session.world, session.run.settings
    if world.device.type == "cuda":
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info(world.device)[0]
    else:
        free = free_bytes(0) // min(world.size, settings.trainer.devices or 1)
    if not (least := min(world.gather(free))):
        return None
    if session.weights_step or not session.trains:
        return int(least)
    # The optimisers' moments are yet to be made. ZeRO shards them, and PPO's critic counts as a second policy.
    session.strategy.reshard(policy)
    learning = (value for value in policy.parameters() if value.requires_grad)
    own = sum((value.to_local() if isinstance(value, DTensor) else value).numel() for value in learning)
    moments = max(world.gather(own)) * _MOMENT_BYTES * (2 if hasattr(settings, "ppo") else 1)
    return int(max(0, least - moments // (world.size if settings.model.uses_deepspeed else 1)))
