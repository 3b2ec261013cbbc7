"""Defines the two kinds of Ray actor in detached PPO. The driver imports this too, so torch is imported late."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from launcher.agent.network import free_port
from launcher.settings.rlhf import PpoSettings
from launcher.workloads.imports import gc_paused, hide_unused_deepspeed
from launcher.workloads.rlhf.ppo.rollouts import Episode, Schedule
from launcher.workloads.stage_run import StageRun, show_stacks_when_hung


@dataclass(frozen=True)
class MakerResult:
    episodes: list[Episode]
    process: str
    """Names the maker's process, so it changes when the maker has been replaced."""


@dataclass(frozen=True)
class Placement:
    address: str
    free_port: int
    gpu: str


def _load_run() -> StageRun[PpoSettings]:
    show_stacks_when_hung()
    run = StageRun.load(PpoSettings)
    hide_unused_deepspeed(run.settings)
    return run


class Maker:
    """Makes experience. Each call brings all that it depends on, so a replacement can be given the same call."""

    def __init__(self) -> None:
        self._version: int | None = None
        self._process = f"process {os.getpid()} on {socket.gethostname()}"

    @cached_property
    def _parts(self) -> tuple[Any, Any, int]:
        run = _load_run()
        with gc_paused():
            from launcher.workloads.rlhf.ppo.remote_maker import build

        parts = build(run)
        print(f"a maker is ready: {self._process}", flush=True)
        return parts

    def count_prompts(self) -> int:
        return self._parts[2]

    def make(self, positions: list[int], version: int, weights: list[Any]) -> MakerResult:
        """Samples episodes. `weights` holds an object reference in a list, so that Ray fetches them only when new."""
        import ray

        maker, policy, _ = self._parts
        if version != self._version:
            from launcher.workloads.rlhf.ppo.remote_maker import take_weights

            take_weights(policy, ray.get(weights[0]))
            self._version = version
        return MakerResult(maker.make(positions, version), self._process)


class Trainer:
    """Trains as one rank. After `locate`, all trainers must call each method together."""

    def locate(self) -> Placement:
        import ray

        return Placement(
            ray.util.get_node_ip_address(), free_port(), os.environ.get("CUDA_VISIBLE_DEVICES", "")
        )

    def join(self, variables: dict[str, str]) -> None:
        os.environ.update(variables)
        run = _load_run()
        with gc_paused():
            from launcher.workloads.training.session import Session

        settings = run.settings
        # To a session, the trainers are the whole job.
        trainer = settings.trainer.model_copy(update={"num_nodes": 1, "devices": settings.ppo.num_trainers})
        self._session = Session.start(replace(run, settings=settings.model_copy(update={"trainer": trainer})))

    def prepare(self, prompts: int) -> Schedule:
        from launcher.workloads.rlhf.feedback_data import load_prompts
        from launcher.workloads.rlhf.policy import find_start
        from launcher.workloads.rlhf.ppo.learner import Learner

        start, tokenizer = find_start(self._session)
        self._learner = Learner(start, tokenizer, prompts)
        self._learner.begin(lambda: load_prompts(start, self._session.run.settings.ppo, holds_out=False)[0])
        return self._learner.schedule

    def weights(self) -> tuple[bytes, None]:
        """Returns the packed weights, which the driver passes on unread, and a receipt that shows any failure."""
        from launcher.workloads.rlhf.ppo.remote_maker import pack_weights

        return pack_weights(self._session, self._learner.actor.model, self._learner.makers_dtype), None

    def learn(self, step: int, episodes: Sequence[Episode], figures: dict[str, float]) -> bool:
        """Takes one step, and returns whether the trainers have agreed to pause."""
        self._learner.step(step, episodes, **figures)
        return self._session.is_pausing

    def finish(self) -> None:
        self._learner.finish()
