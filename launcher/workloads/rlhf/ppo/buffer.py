"""Buffers experience between makers and trainers: it knows what may be made now, and when a rollout is complete."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from launcher.workloads.rlhf.ppo.rollouts import Episode, Schedule


@dataclass
class Request:
    """Asks a maker for one batch. Version `n` of the weights is the one after `n` steps."""

    step: int
    trainer: int
    positions: list[int]
    version: int | None = None
    episodes: list[Episode] | None = None


@dataclass
class Buffer:
    """Requests a step's rollout only once weights exist that are recent enough for it.

    That bounds the staleness, and with it the buffer: it never holds over `max_staleness + 1` rollouts.
    """

    schedule: Schedule
    trainers: int
    max_staleness: int
    fixed_lag: bool
    """Selects the oldest weights allowed and not the newest, so that timing cannot change the result."""
    requests: list[Request] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._newest = self._requested = self.schedule.first_step

    def weights_arrived(self, version: int) -> None:
        self._newest = version
        while self._requested < min(version + 1 + self.max_staleness, self.schedule.total_steps):
            self._requested += 1
            self.requests += self._requests_of(self._requested)

    def next_request(self) -> Request | None:
        """Returns the most urgent request that no maker has yet, with its version filled in."""
        request = next((request for request in self.requests if request.version is None), None)
        if request:
            request.version = self.oldest_version(request.step) if self.fixed_lag else self._newest
        return request

    def oldest_version(self, step: int) -> int:
        return max(self.schedule.first_step, step - 1 - self.max_staleness)

    def take(self, step: int) -> tuple[list[list[Episode]], int] | None:
        """Returns each trainer's episodes and their greatest staleness, if all are there."""
        requests = [request for request in self.requests if request.step == step]
        if not requests or any(request.episodes is None for request in requests):
            return None
        self.requests = [request for request in self.requests if request.step != step]
        shares: list[list[Episode]] = [[] for _ in range(self.trainers)]
        for request in requests:
            shares[request.trainer] += request.episodes or ()
        return shares, step - 1 - min(request.version or 0 for request in requests)

    def _requests_of(self, step: int) -> Iterator[Request]:
        for trainer in range(self.trainers):
            for positions in self.schedule.pieces(step, trainer, self.trainers):
                yield Request(step, trainer, positions)
