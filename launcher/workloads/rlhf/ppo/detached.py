"""Drives detached PPO: places the actors, and keeps makers and trainers busy at the same time.

Only the driver waits, and on every open call at once, so it learns of any end or failure as it happens.
"""

from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from launcher.settings.rlhf import PpoSettings
from launcher.workloads.rlhf.ppo.actors import Maker, MakerResult, Placement, Trainer
from launcher.workloads.rlhf.ppo.buffer import Buffer, Request
from launcher.workloads.stage_run import StageRun, WorkloadError, run_workload
from validations.errors import LauncherError

_HEAD = "node:__internal_head__"


def group_variables(places: Sequence[Placement], per_node: int) -> list[dict[str, str]]:
    """Returns what torchrun would tell each trainer. The trainers of a node see each other's GPUs, as NCCL needs."""
    variables = []
    for rank in range(len(places)):
        first = rank - rank % per_node
        gpus = ",".join(place.gpu for place in places[first : first + per_node] if place.gpu)
        ranks = {"RANK": rank, "LOCAL_RANK": rank - first, "WORLD_SIZE": len(places)}
        master = {"MASTER_ADDR": places[0].address, "MASTER_PORT": places[0].free_port}
        variables.append({k: str(v) for k, v in {**ranks, **master, "CUDA_VISIBLE_DEVICES": gpus}.items()})
    return variables


def start_actors(settings: PpoSettings) -> tuple[list[Any], list[Any]]:
    """Starts the makers and the trainers. Trainers fill the nodes from the first on, and makers take the rest."""
    ppo, per_node = settings.ppo, settings.trainer.devices or 1
    gpus = int(settings.trainer.accelerator == "gpu")
    usable = [
        node
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("GPU" if gpus else "CPU", 0) >= per_node
    ]
    if len(usable) < settings.trainer.num_nodes:
        raise WorkloadError(
            f"the job was planned for {settings.trainer.num_nodes} nodes with {per_node} devices, "
            f"but Ray has {len(usable)}"
        )
    usable.sort(key=lambda node: (_HEAD not in node["Resources"], node["NodeManagerAddress"]))

    def start(kind: type, name: str, slot: int, restarts: int) -> Any:
        node = NodeAffinitySchedulingStrategy(usable[slot // per_node]["NodeID"], soft=False)
        # A call is repeated for as long as there is an actor, or a replacement, to take it.
        replaced = {"max_restarts": restarts, "max_task_retries": -1 if restarts else 0}
        options = {"name": name, "num_cpus": 1, "num_gpus": gpus, "scheduling_strategy": node, **replaced}
        return ray.remote(kind).options(**options).remote()

    trainers = [start(Trainer, f"trainer-{n}", n, 0) for n in range(ppo.num_trainers)]
    makers = [
        start(Maker, f"maker-{n}", len(trainers) + n, ppo.max_maker_restarts) for n in range(ppo.num_makers)
    ]
    return makers, trainers


class Driver:
    def __init__(self, run: StageRun[PpoSettings]) -> None:
        self._run, settings = run, run.settings
        self._makers, self._trainers = start_actors(settings)
        counts = [maker.count_prompts.remote() for maker in self._makers]
        places = ray.get([trainer.locate.remote() for trainer in self._trainers])
        variables = group_variables(places, settings.trainer.devices or 1)
        joined = [trainer.join.remote(own) for trainer, own in zip(self._trainers, variables, strict=True)]
        prompts = ray.get([*counts, *joined])[0]
        self._schedule = ray.get([trainer.prepare.remote(prompts) for trainer in self._trainers])[0]
        self._buffer = Buffer(
            self._schedule, len(self._trainers), settings.ppo.max_staleness, settings.trainer.deterministic
        )
        self._weights: dict[int, Any] = {}
        self._making: dict[Any, tuple[int, Request]] = {}
        self._processes: dict[int, str] = {}
        self._replaced = 0

    def run(self) -> None:
        is_pausing = False
        for step in self._schedule.steps:
            self._send_weights(step - 1)
            while (rollout := self._buffer.take(step)) is None:
                self._poll([])
            shares, staleness = rollout
            figures = {"staleness": staleness, "makers_replaced": self._replaced}
            calls = [
                t.learn.remote(step, own, figures) for t, own in zip(self._trainers, shares, strict=True)
            ]
            self._wait_for(calls)
            if is_pausing := ray.get(calls[0]):
                break
        for maker in self._makers:
            ray.kill(maker)
        ray.get([trainer.finish.remote() for trainer in self._trainers])
        if is_pausing:
            self._run.mark_paused()

    def _send_weights(self, version: int) -> None:
        answers = [trainer.weights.options(num_returns=2).remote() for trainer in self._trainers]
        self._wait_for([receipt for _, receipt in answers])
        oldest = self._buffer.oldest_version(version + 1) if self._buffer.fixed_lag else version
        self._weights = {number: held for number, held in self._weights.items() if number >= oldest}
        self._weights[version] = answers[0][0]
        self._buffer.weights_arrived(version)

    def _wait_for(self, calls: list[Any]) -> None:
        left = list(calls)
        while left:
            if done := self._poll(left):
                left.remove(done)
                ray.get(done)

    def _poll(self, calls: list[Any]) -> Any | None:
        """Gives idle makers work, then waits for one answer. Returns it if it is one of `calls`."""
        self._assign_requests()
        (done,), _ = ray.wait([*calls, *self._making])
        if done not in self._making:
            return done
        number, request = self._making.pop(done)
        try:
            made: MakerResult = ray.get(done)
        except RayActorError as error:
            limit = self._run.settings.ppo.max_maker_restarts
            raise WorkloadError(
                f"maker-{number} has died, and was not replaced (ppo.max_maker_restarts={limit}). "
                "If it runs out of memory, lower ppo.generation_batch_size."
            ) from error
        if self._processes.setdefault(number, made.process) != made.process:
            print(f"maker-{number} died, and was replaced by {made.process}", flush=True)
            self._processes[number] = made.process
            self._replaced += 1
        request.episodes = made.episodes
        return None

    def _assign_requests(self) -> None:
        busy = {number for number, _ in self._making.values()}
        for number, maker in enumerate(self._makers):
            if number not in busy and (request := self._buffer.next_request()):
                assert request.version is not None
                call = maker.make.remote(request.positions, request.version, [self._weights[request.version]])
                self._making[call] = number, request


def main(run: StageRun[PpoSettings]) -> None:
    ray.init()
    try:
        Driver(run).run()
    except RayTaskError as error:
        if isinstance(error.cause, LauncherError):
            raise error.cause from None
        raise
    except RayActorError as error:
        raise WorkloadError(f"an actor has died: {' '.join(str(error).split())}") from error
    finally:
        ray.shutdown()


if __name__ == "__main__":
    run_workload(PpoSettings, main)
