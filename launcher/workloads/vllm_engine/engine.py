"""Offers vLLM to a trainer's ranks as one `Engine`. All ranks must call each method together.

The first rank of each node owns that node's processes. If vLLM has nodes of its own, rank 0 owns them all.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from launcher.settings.rlhf import VllmOptions
from launcher.workloads import heartbeats
from launcher.workloads.generation import Completion, Engine
from launcher.workloads.generation.decoding import Decoding, truncates
from launcher.workloads.training.collectives import exchange_json
from launcher.workloads.training.session import Session
from launcher.workloads.vllm_engine.messages import Message, VllmError
from launcher.workloads.vllm_engine.own_nodes import OwnNodes
from launcher.workloads.vllm_engine.servers import Servers

Weights = Iterator[tuple[str, torch.Tensor]]


class Vllm(Engine):
    def __init__(self, session: Session, options: VllmOptions) -> None:
        self._run, self._world, self._options = session.run, session.world, options
        world = self._world
        self.ranks_a_node = min(world.size, self._run.settings.trainer.devices or 1)
        self._owner = 0 if options.nodes else world.rank - world.rank % self.ranks_a_node
        self._servers: Servers | OwnNodes | None = None
        if world.rank == self._owner:
            self._servers = OwnNodes(options.nodes) if options.nodes else Servers()
        self._logs_raw = False

    def write_weights(self, weights: Weights, write: Callable[[Weights, Path], object]) -> None:
        """Has each owner `write` the weights that the next `start` or `load` takes."""
        problem = None
        if self._servers:
            try:
                with heartbeats.while_growing(self._run, folder := self._servers.empty_folder()):
                    write(weights, folder)
            except (OSError, SafetensorError) as error:
                problem = f"its weights cannot be written: {error}. env_vars.TMPDIR chooses the disk"
        # The ranks gather each tensor together, so none may leave early.
        for _ in weights:
            pass
        self._fail_together(problem)

    def start(self, engine_options: Message, decoding: Decoding) -> None:
        # Its log-probabilities come either before the temperature, or after top-k and top-p too.
        self._logs_raw = truncates(decoding)
        mode = {"logprobs_mode": "raw_logprobs" if self._logs_raw else "processed_logprobs"}
        gpus = self.ranks_a_node if self._world.device.type == "cuda" else 0
        self._ask("start", options=engine_options | mode, python=self._options.python, gpus=gpus)

    def load(self) -> None:
        self._ask("load")

    def rest(self) -> None:
        self._ask("rest")

    def close(self) -> None:
        servers = self._servers
        self._servers = None
        self._world.run_all(servers.close if servers else lambda: None)

    def scores(self, rows: list[list[int]]) -> list[list[float]]:
        """Returns what each process of this rank's owner makes of the rows: the log-probabilities of their tokens."""
        return self._ask("score", rows=rows)

    def answer(
        self, prompts: Sequence[list[int]], end_ids: Collection[int], decoding: Decoding, seed: int
    ) -> list[Completion]:
        temperature = decoding.get("temperature", 1.0) if decoding.get("do_sample") else 0.0
        sampling = {name: decoding[name] for name in ("top_k", "top_p", "min_p") if name in decoding}
        sampling |= {"temperature": temperature, "max_tokens": decoding["max_new_tokens"]}
        seeds = torch.randint(2**62, (len(prompts),), generator=torch.Generator().manual_seed(seed))
        asked = exchange_json({self._owner: list(zip(prompts, seeds.tolist(), strict=True))})
        requests = [request for own in asked.values() for request in own]
        results = iter(
            self._ask("sample", requests=requests, sampling=sampling | {"stop_token_ids": [*end_ids]})
        )
        answers = exchange_json({rank: [next(results) for _ in own] for rank, own in asked.items()})
        are_exact = temperature == 1 or not self._logs_raw
        return [
            Completion.up_to_end(ids, log_probs if are_exact else [], end_ids)
            for ids, log_probs in answers[self._owner]
        ]

    def _ask(self, what: str, **more: Any) -> list[Any]:
        """Returns the results on an owner, and nothing on the other ranks."""
        question = {"do": what, "patience": self._run.settings.trainer.process_group_timeout, **more}

        def ask() -> tuple[list[Any], str | None]:
            try:
                return self._servers.ask(question, self._run.heartbeat) if self._servers else [], None
            except VllmError as error:
                return [], str(error)

        results, problem = self._world.run_all(ask)
        self._fail_together(problem)
        return results

    def _fail_together(self, problem: str | None) -> None:
        if self._world.any(problem is not None):
            raise VllmError(next(filter(None, self._world.gather(problem))))
