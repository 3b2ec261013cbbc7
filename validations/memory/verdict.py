"""Compares an estimate with a device's memory, and puts the result into words."""

from dataclasses import dataclass
from typing import Literal

from validations.memory.estimate import Estimate

FITS_UP_TO = 0.9
"""The estimate counts tensors. The rest is for the driver, NCCL and the allocator's gaps."""
NEAR_MISS_UP_TO = 1.1
"""A larger share than this is beyond the error of the estimate."""

Verdict = Literal["fits", "near miss", "overflow", "not checked"]


@dataclass(frozen=True)
class Fit:
    estimate: Estimate | None
    capacity: int | None
    """One process has this many bytes."""
    unit: str
    """Names what a process runs on, such as `GPU`."""
    tokens_per_step: int
    caveat: str = ""
    """Says why there is no estimate, or why it is a rough one."""

    @property
    def fits(self) -> bool | None:
        return self.estimate.total <= self.capacity if self.estimate and self.capacity else None

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.estimate.total, self.capacity) if self.estimate else "not checked"

    @property
    def need(self) -> str:
        """Returns text such as `30.5 GiB of 40.0 GiB a GPU`."""
        present = f" of {format_bytes(self.capacity)}" if self.capacity else ""
        return f"{format_bytes(self.estimate.total)}{present} a {self.unit}" if self.estimate else "unknown"

    def __str__(self) -> str:
        step = f"{self.tokens_per_step:,} tokens a step"
        if self.estimate is None:
            return f"Memory was not checked: {self.caveat}. Up to {step}."
        rough = f" That is rough: {self.caveat}." if self.caveat else ""
        size = self.estimate.checkpoint_bytes
        checkpoint = f", {format_bytes(size)} a checkpoint" if size else ""
        return (
            f"{format_count(self.estimate.parameters)} parameters, up to {step}{checkpoint}. "
            f"Memory: about {self.need}.{rough}"
        )


def verdict_of(needed: float, capacity: float | None) -> Verdict:
    if not capacity:
        return "not checked"
    share = needed / capacity
    return "fits" if share <= FITS_UP_TO else "near miss" if share <= NEAR_MISS_UP_TO else "overflow"


def format_bytes(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def format_count(count: int) -> str:
    """Returns a count in short, such as `8.03B` or `135M`."""
    scale, letter = next(pair for pair in ((1e9, "B"), (1e6, "M"), (1e3, "K"), (0, "")) if count >= pair[0])
    value = count / (scale or 1)
    return f"{value:.3g}{letter}" if value < 999 else f"{value:,.0f}{letter}"
