"""Checks the arithmetic of parallel degrees and batches. A fault shows the sum and the nearest values that work."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from validations.errors import Fault


@dataclass(frozen=True)
class Layout:
    """Says how a job's processes share the model and the batch."""

    nodes: int
    processes_per_node: int
    unit: str = "process"
    """Messages call a process by this name, such as `GPU`."""
    tensor_degree: int = 1
    context_degree: int = 1

    @property
    def processes(self) -> int:
        return self.nodes * self.processes_per_node

    @property
    def data_parallel(self) -> int:
        """Returns the number of ranks that see different data."""
        return max(1, self.sharding_ranks // self.context_degree)

    @property
    def sharding_ranks(self) -> int:
        """Returns the number of ranks that compute with the same weights, and so can shard them."""
        return self.processes // self.tensor_degree

    @property
    def total(self) -> str:
        return f"{counted(self.nodes, 'node')} x {counted(self.processes_per_node, self.unit)}"

    @property
    def data_parallel_sum(self) -> str:
        split = f" / context-parallel degree {self.context_degree}" if self.context_degree > 1 else ""
        return f"{self.sharding_sum}{split}"

    @property
    def sharding_sum(self) -> str:
        split = f" / tensor-parallel degree {self.tensor_degree}" if self.tensor_degree > 1 else ""
        return f"{self.total}{split}"


def counted(number: int, noun: str) -> str:
    """Returns the number with its noun, such as `1 GPU` or `2 processes`."""
    ending = "es" if noun.endswith("s") else "s"
    return f"{number} {noun}{ending if number > 1 else ''}"


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def nearest(wanted: int, working: Iterable[int]) -> str:
    """Returns the working values on either side of the wanted one, such as `4 or 8`."""
    values = sorted(working)
    below = [value for value in values if value < wanted][-1:]
    above = [value for value in values if value > wanted][:1]
    return " or ".join(map(str, below + above))


def nearest_multiples(wanted: int, step: int) -> str:
    return nearest(wanted, (n * step for n in (wanted // step, wanted // step + 1) if n))


def check_tensor_degree(key: str, layout: Layout, heads: Mapping[str, int]) -> Iterator[Fault]:
    """Checks that the degree divides the processes and `heads`, the known head counts by their config's names."""
    degree = layout.tensor_degree
    wholes = {f"{layout.total} = {layout.processes}": layout.processes}
    wholes |= {f"{name} = {count}": count for name, count in heads.items()}
    if uneven := [text for text, count in wholes.items() if count % degree]:
        working = divisors(math.gcd(*wholes.values()))
        problem = f"{degree} does not divide {', nor '.join(uneven)}"
        yield Fault(key, problem, f"Use {nearest(degree, working)}", degree)


def check_shard_degree(key: str, layout: Layout, degree: int) -> Iterator[Fault]:
    if layout.sharding_ranks % degree:
        problem = f"{degree} does not divide {layout.sharding_sum} = {layout.sharding_ranks}"
        yield Fault(key, problem, f"Use {nearest(degree, divisors(layout.sharding_ranks))}", degree)


def check_expert_degree(
    key: str, degree: int, shard_degree: int, experts: Mapping[str, int]
) -> Iterator[Fault]:
    """Checks that the degree divides the ranks of one copy, and those the `experts`, a count by its config's name."""
    ranks = f"the ranks that share a copy of the model ({shard_degree})"
    if shard_degree % degree:
        yield Fault(
            key, f"{degree} does not divide {ranks}", f"Use {nearest(degree, divisors(shard_degree))}", degree
        )
    for name, count in experts.items():
        if count % shard_degree:
            cure = (
                "Use 1"
                if count % degree
                else f"Use 1, or set model.shard_degree={math.gcd(count, shard_degree)}"
            )
            yield Fault(
                key, f"keeps each expert whole, but {ranks} do not divide {name} = {count}", cure, degree
            )


def check_global_batch(
    key: str, layout: Layout, global_batch: int, micro_batch: int, accumulation: int | None
) -> Iterator[Fault]:
    """Checks that the ranks can make up the batch. `accumulation` is None if it is to follow from the batch."""
    each_pass = layout.data_parallel * micro_batch
    product = f"{layout.data_parallel_sum} x train_batch_size {micro_batch}"
    if accumulation is not None and global_batch != each_pass * accumulation:
        problem = f"is not {product} x accumulate_grad_batches {accumulation} = {each_pass * accumulation}"
        yield Fault(key, problem, f"Use {each_pass * accumulation}, or set only one of the two", global_batch)
    elif global_batch % each_pass:
        cure = f"Use {nearest_multiples(global_batch, each_pass)}"
        if global_batch % layout.data_parallel == 0:
            each_rank = global_batch // layout.data_parallel
            largest = min(each_rank, 2 * micro_batch, 4096)
            fitting = [size for size in range(1, largest + 1) if each_rank % size == 0]
            cure += f", or train_batch_size {nearest(micro_batch, fitting)}"
        yield Fault(key, f"is not a multiple of {product} = {each_pass}", cure, global_batch)
