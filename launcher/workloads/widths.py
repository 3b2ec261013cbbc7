"""Keeps cuDNN from building a graph for each shape of batch.

On Hopper and Blackwell, PyTorch gives attention to cuDNN, which builds a graph for every new shape and never frees
it. Training pads its batches to few widths there. Work whose shapes cannot be chosen takes PyTorch's other kernels.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

_SMALLEST_STEP = 64
_STEPS_TO_DOUBLE = 8


def prefers_cudnn(device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and not torch.version.hip
        and torch.cuda.get_device_capability(device)[0] in (9, 10)
    )


@dataclass(frozen=True)
class Widths:
    are_few: bool = False
    limit: int | None = None
    """A batch within this width is not padded beyond it."""

    @classmethod
    def on(cls, device: torch.device, limit: int | None = None) -> "Widths":
        """Elsewhere padding would only cost time, and could take a batch that needs no mask from the fastest kernel."""
        return cls(prefers_cudnn(device), limit)

    def __call__(self, length: int) -> int:
        """Returns the width for this length: one of 32 up to 4,096, and never beyond the next power of two."""
        if not self.are_few:
            return length
        step = max(_SMALLEST_STEP, (1 << length.bit_length()) // (2 * _STEPS_TO_DOUBLE))
        width = -(-length // step) * step
        return min(width, self.limit) if self.limit and length <= self.limit else width


EXACT = Widths()


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)
