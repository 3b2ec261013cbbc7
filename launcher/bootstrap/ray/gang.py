"""Reserves all of a stage's Ray nodes at once, and runs an agent on each."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from launcher.agent import contract, go_on, records
from launcher.agent.records import State
from launcher.bootstrap.ray import node_actor

_TICK_SECONDS = 0.5
_ENDING_SECONDS = 45
_NODE_LABEL = "ray.io/node-id"

ray.cloudpickle.register_pickle_by_value(node_actor)
_Actor = ray.remote(node_actor.NodeActor)


class StageError(Exception):
    """The stage failed in a way that no agent could record."""


@dataclass(frozen=True)
class Gang:
    stage_dir: Path
    nodes: int
    bundle: Mapping[str, float]
    """These resources are reserved on each node."""
    python: str | None
    variables: Mapping[str, str]
    """The agents get these environment variables, secrets among them."""
    report: Callable[[State, str], None]
    """This callback is called at every tick, and raises to end the stage."""

    @property
    def _faulty_file(self) -> Path:
        return self.stage_dir / ".faulty-node"

    def run(self, max_restarts: int) -> bool:
        """Returns whether the stage succeeded.

        Agents restart after a crash. A lost node or a hardware fault has the gang placed anew.
        """
        faulty: list[str] = []
        for placement in range(max_restarts + 1):
            if not self._place_and_run(placement, faulty):
                return (records.read_record(self.stage_dir) or {}).get("state") == State.SUCCEEDED
        raise StageError("a node was lost; no restart is left")

    def _actor(self, strategy: object, bundle: Mapping[str, float]) -> Any:
        others = dict(bundle)
        return _Actor.options(
            scheduling_strategy=strategy,
            num_cpus=others.pop("CPU", 0),
            num_gpus=others.pop("GPU", 0),
            memory=others.pop("memory", None),
            resources=others,
        ).remote(self.python, {**self.variables, contract.ECHO_LOG: "0", contract.ENFORCE_TIME_LIMIT: "1"})

    def _avoidable(self, faulty: Sequence[str]) -> Sequence[str]:
        """Returns those of the faulty nodes that the cluster can do without. The latest faults count first."""
        able = [
            node["NodeID"]
            for node in (ray.nodes() if faulty else ())
            if node["Alive"]
            and all(node["Resources"].get(name, 0) >= amount for name, amount in self.bundle.items())
        ]
        spare = max(0, len(able) - self.nodes)
        return [node for node in dict.fromkeys(reversed(faulty)) if node in able][:spare]

    def _reserve(self, avoided: Sequence[str]) -> Any:
        selectors = [{_NODE_LABEL: f"!in({','.join(avoided)})"}] * self.nodes
        only: dict[str, Any] = {"bundle_label_selector": selectors} if avoided else {}
        return ray.util.placement_group([dict(self.bundle)] * self.nodes, strategy="STRICT_SPREAD", **only)

    def _place_and_run(self, placement: int, faulty: list[str]) -> bool:
        """Runs the stage once, and returns whether it must be placed anew. A node that is blamed joins `faulty`."""
        self._faulty_file.unlink(missing_ok=True)
        group = self._reserve(avoided := self._avoidable(faulty))
        wanted = ", ".join(f"{amount:g} {name}" for name, amount in self.bundle.items())
        waiting = f"waiting for {self.nodes} node{'s' if self.nodes > 1 else ''} with {wanted} free"
        if avoided:
            waiting += f", other than the faulty {', '.join(node[:8] for node in avoided)}"
        actors = []
        try:
            while not group.wait(_TICK_SECONDS):
                self.report(State.PENDING, waiting)
            places = (PlacementGroupSchedulingStrategy(group, rank) for rank in range(self.nodes))
            actors += [self._actor(place, self.bundle) for place in places]
            node_ids = ray.util.placement_group_table(group)["bundles_to_node_id"]
            self._start(actors, node_ids[0], placement)
            statuses = self._exit_statuses(actors)
            if (rank := go_on.faulty_node(self._faulty_file)) is None:
                return self._was_lost(statuses)
            faulty.append(node_ids[rank])
            print(f"{self.stage_dir.name}: the node {faulty[-1][:8]} has a hardware fault", flush=True)
            return True
        except ray.exceptions.RayTaskError as error:
            raise StageError(f"an agent could not be started: {error.cause}") from error
        except RayError as error:
            print(f"{self.stage_dir.name} lost a node: {error}", flush=True)
            return not records.is_final(records.read_record(self.stage_dir))
        finally:
            self._end(actors)
            ray.util.remove_placement_group(group)

    def _start(self, actors: Sequence[Any], first: str, placement: int) -> None:
        seen = self._get([actor.probe.remote(str(self.stage_dir)) for actor in actors], State.PENDING)
        if blind := [host for host, _, sees in seen if not sees]:
            raise StageError(
                f"the node {blind[0]} does not see {self.stage_dir.parent}. Set cluster.results_dir to a "
                "folder that all nodes share"
            )
        variables = {
            "NNODES": str(self.nodes),
            "MASTER_ADDR": next(
                node["NodeManagerAddress"] for node in ray.nodes() if node["NodeID"] == first
            ),
            "MASTER_PORT": str(seen[0][1]),
            contract.GROUP: str(placement),
            contract.FAULTY_NODE_FILE: str(self._faulty_file),
        }
        starts = [
            actor.start.remote(str(self.stage_dir), variables, rank) for rank, actor in enumerate(actors)
        ]
        self._get(starts, State.RUNNING)

    def _exit_statuses(self, actors: Sequence[Any]) -> list[int | None]:
        """Agents end together. If one is gone alone, it could not start, and the others would wait long for it."""
        deadline = math.inf
        while True:
            statuses = self._get([actor.exit_status.remote() for actor in actors], State.RUNNING)
            if None not in statuses or time.monotonic() > deadline:
                return statuses
            if any(statuses):
                deadline = min(deadline, time.monotonic() + _ENDING_SECONDS)
            time.sleep(_TICK_SECONDS)

    def _was_lost(self, statuses: Sequence[int | None]) -> bool:
        record = records.read_record(self.stage_dir) or {}
        if records.is_final(record):
            return False
        if {126, 127} & set(statuses):
            raise StageError(f"a node cannot run {self.python}. Check the key `python`")
        killed = any(status and status > 128 for status in statuses)
        return killed or [attempt.get("outcome") for attempt in record.get("attempts", [])][-1:] == ["lost"]

    def _get(self, calls: list[Any], state: State) -> list[Any]:
        while True:
            self.report(state, "")
            with suppress(ray.exceptions.GetTimeoutError):
                return list(ray.get(calls, timeout=_TICK_SECONDS))

    def _end(self, actors: Sequence[Any]) -> None:
        if actors:
            ray.wait(
                [actor.end.remote() for actor in actors], num_returns=len(actors), timeout=_ENDING_SECONDS
            )
        for actor in actors:
            ray.kill(actor)

    def visit(self, node_ids: Sequence[str], run_archive: bytes) -> bool:
        """Runs the stage on each of these nodes by itself, busy or not, and gathers the logs here."""
        archive = ray.put(run_archive)
        actors = [self._actor(NodeAffinitySchedulingStrategy(node, soft=False), {}) for node in node_ids]
        calls = [actor.visit.remote(archive, self.stage_dir.name) for actor in actors]
        failed = []
        for rank, call in enumerate(calls):
            try:
                [(status, log)] = self._get([call], State.RUNNING)
            except RayError as error:
                status, log = 1, f"{error}\n".encode()
            records.log_file(self.stage_dir, rank).write_bytes(log)
            failed += [f"{rank} ({node_ids[rank][:8]})"] if status else []
        if failed:
            raise StageError(f"failed on node {', '.join(failed)}")
        records.write_record(self.stage_dir, {"state": State.SUCCEEDED.value, "attempts": []})
        return True
