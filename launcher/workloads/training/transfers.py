"""Sends tensors to the device without making the host wait for the work that is queued there."""

import torch


def to_device(value: torch.Tensor, device: torch.device) -> torch.Tensor:
    # Only a copy from pinned memory is sure not to wait.
    if device.type == "cuda" and value.device.type == "cpu":
        value = value.pin_memory()
    return value.to(device, non_blocking=True)
