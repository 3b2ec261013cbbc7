"""Finds the numbers of nodes, within `trainer.num_nodes=2-4`, on which a stage takes the same steps."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from launcher.settings.base import with_values
from launcher.settings.dotted import get
from launcher.settings.training import NodeRange
from launcher.stages.training.sized import SizedStage
from validations.errors import Fault
from validations.parallelism import counted, divisors, nearest

T = TypeVar("T", bound=SizedStage)

_OF_THE_LAYOUT = (
    *("trainer.num_nodes", "trainer.accumulate_grad_batches"),
    *("model.train_batch_size", "model.strategy", "model.shard_degree"),
)


def smaller_stages(stage: T) -> dict[int, T]:
    """Returns the stage on each smaller number of nodes that passes its checks, with the batch of the most nodes."""
    nodes = stage.settings.trainer.num_nodes
    counts = range(nodes - 1, nodes.fewest - 1, -1) if isinstance(nodes, NodeRange) else ()
    return {count: other for count in counts if not any((other := _on(stage, count)).check())}


def check_range(stage: SizedStage) -> Iterator[Fault]:
    nodes = stage.settings.trainer.num_nodes
    if not isinstance(nodes, NodeRange):
        return
    if stage.obstacle_to_range:
        yield stage.fault("trainer.num_nodes", stage.obstacle_to_range, "Give one number", nodes.text)
    elif fault := next(iter(_on(stage, nodes.fewest).check()), None):
        problem = f"{stage.batch_in_words} cannot run on {counted(nodes.fewest, 'node')}: {fault.key} {fault.problem}"
        cure = (
            f"Start the range at {nearest(nodes.fewest, [*smaller_stages(stage), int(nodes)])}, or mend that"
        )
        yield stage.fault("trainer.num_nodes", problem, cure, nodes.text)


def _on(stage: T, nodes: int) -> T:
    values: dict[str, object] = {"trainer.num_nodes": nodes}
    if stage.rows:
        values |= {"model.tokens_per_step": stage.rows.tokens, "model.fit_tokens_per_step": False}
    else:
        ranks = replace(stage.layout, nodes=nodes).data_parallel
        each_rank = max(1, stage.global_batch // ranks)
        values |= {
            "model.global_batch_size": stage.global_batch,
            "model.train_batch_size": max(size for size in divisors(each_rank) if size <= stage.micro_batch),
            "trainer.accumulate_grad_batches": None,
        }
    return replace(stage, settings=with_values(stage.settings, values))


def layout_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys of a job's config that follow from the number of nodes."""
    return {key: get(config, key) for key in _OF_THE_LAYOUT}
