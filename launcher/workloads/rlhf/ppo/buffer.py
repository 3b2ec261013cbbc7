"""The experience between makers and trainers: what may be made now, and when a rollout is complete."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from launcher.workloads.rlhf.ppo.rollouts import Episode, Schedule


@dataclass
class Order:
    """One batch for a maker. Version `n` of the weights is the one after `n` steps."""

    step: int
    trainer: int
    positions: range
    version: int | None = None
    episodes: list[Episode] | None = None


@dataclass
class Buffer:
    """A step is ordered only once weights exist that are recent enough for it.

    That bounds the staleness, and with it the buffer: it never holds over `max_staleness + 1` rollouts.
    """

    schedule: Schedule
    trainers: int
    max_staleness: int
    fixed_lag: bool
    """Use the oldest weights allowed and not the newest, so that timing has no say in the result."""
    orders: list[Order] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._newest = self._ordered = self.schedule.first_step

    def weights_arrived(self, version: int) -> None:
        self._newest = version
        while self._ordered < min(version + 1 + self.max_staleness, self.schedule.total_steps):
            self._ordered += 1
            self.orders += self._orders_of(self._ordered)

    def next_order(self) -> Order | None:
        """The most urgent one that no maker has yet, with its version filled in."""
        order = next((order for order in self.orders if order.version is None), None)
        if order:
            order.version = self.oldest_version(order.step) if self.fixed_lag else self._newest
        return order

    def oldest_version(self, step: int) -> int:
        return max(self.schedule.first_step, step - 1 - self.max_staleness)

    def take(self, step: int) -> tuple[list[list[Episode]], int] | None:
        """Each trainer's episodes and their greatest staleness, if all are there."""
        orders = [order for order in self.orders if order.step == step]
        if not orders or any(order.episodes is None for order in orders):
            return None
        self.orders = [order for order in self.orders if order.step != step]
        shares: list[list[Episode]] = [[] for _ in range(self.trainers)]
        for order in orders:
            shares[order.trainer] += order.episodes or ()
        return shares, step - 1 - min(order.version or 0 for order in orders)

    def _orders_of(self, step: int) -> Iterator[Order]:
        for trainer in range(self.trainers):
            for positions in self.schedule.pieces(step, trainer, self.trainers):
                yield Order(step, trainer, positions)
